"""Tokens, origins, and clients that misbehave."""

import socket
import stat
from contextlib import suppress

import pytest

from tests.harness import wait_for
from tests.web.served import NO_REQUEST_TIMEOUT, bearer, reply

APP = """
    @app.schedule
    def tasks(schedule):
        schedule.call(lambda: None).name("untouched").yearly()
        schedule.call(lambda: None).name("allowed").yearly()
"""
PAGES = ("/", "/timeline", "/runs", "/runs/1", "/task?name=untouched", "/nowhere")
QUESTIONS = ("/api/status", "/api/tasks", "/api/task?name=untouched", "/api/runs", "/api/timeline")
ORDERS = ("/api/run", "/api/pause", "/api/resume", "/api/kill", "/sign-in")


def statuses_of_orders(client, headers):
    body = {"task": "untouched"}
    return {client.post(path, json=body, headers=headers).status_code for path in ORDERS}


def nothing_changed(web):
    task = web.ask("/api/task", name="untouched")
    return (task["state"], task["recent"]) == ("active", [])


@pytest.mark.slow
def test_only_health_needs_no_token(web):
    assert web.stranger.get("/healthz").json() == {"status": "ok"}
    for headers in ({}, bearer("wrong"), bearer(web.token[:-1]), {"Authorization": b"Bearer \xff"}):
        for path in (*PAGES, *QUESTIONS, "/metrics", f"/?token={web.token}"):
            answer = web.stranger.get(path, headers=headers)
            assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
            assert "untouched" not in answer.text
        assert statuses_of_orders(web.stranger, headers) == {401}
    assert nothing_changed(web)


def test_the_metrics_token_opens_only_metrics(web):
    headers = bearer(web.metrics_token)
    assert "nexrun_tasks 2" in web.stranger.get("/metrics", headers=headers).text
    assert {web.get(path, headers=headers).status_code for path in (*PAGES, *QUESTIONS)} == {403}
    assert statuses_of_orders(web, headers) == {403}
    assert nothing_changed(web)


def test_the_cookie_only_reads(web):
    cookie = web.post("/sign-in").headers["Set-Cookie"]
    assert "HttpOnly" in cookie and web.token not in cookie
    pair = cookie.partition(";")[0]
    assert "untouched" in web.stranger.get("/", headers={"Cookie": pair}).text
    assert web.stranger.get("/", headers={"Cookie": f"{pair}0"}).status_code == 401
    assert statuses_of_orders(web.stranger, {"Cookie": pair}) == {401}
    assert statuses_of_orders(web.stranger, bearer(pair.partition("=")[2])) == {401}
    assert nothing_changed(web)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_origins_change_nothing_even_with_the_token(web, headers):
    assert statuses_of_orders(web, headers) == {403}
    assert "Access-Control-Allow-Origin" not in web.options("/api/run", headers=headers).headers
    assert nothing_changed(web)


def test_its_own_origin_is_let_in_behind_a_proxy_too(web):
    proxied = {"Origin": "https://cron.example", "Sec-Fetch-Site": "same-origin"}
    for headers in ({"Origin": web.url}, proxied):
        assert web.post("/api/resume", json={"task": "allowed"}, headers=headers).status_code == 200
    assert "Secure" in web.post("/sign-in", headers=proxied).headers["Set-Cookie"]


def test_every_answer_forbids_foreign_and_inline_content(web):
    for answer in (web.get("/"), web.get("/nowhere"), web.stranger.get("/")):
        policy = answer.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert answer.headers["Cache-Control"] == "no-store"


def test_tokens_are_for_the_owner_alone(web):
    for name in ("http-token", "metrics-token"):
        assert stat.S_IMODE((web.site.state / name).stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ("GET /?token={token}&{long} HTTP/1.1\r\n\r\n", 414),
        ("GET / HTTP/1.1\r\nCookie: {long}{long}{long}{long}\r\n\r\n", 431),
        ("POST /api/run HTTP/1.1\r\nContent-Length: 1048577\r\n\r\n{long}", 413),
        ("POST /api/run HTTP/1.1\r\nContent-Length: 99999999999999\r\n\r\n", 413),
        ("POST /api/run HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 411),
        ("POST /api/run HTTP/1.1\r\nContent-Length: x{token}\r\n\r\n", 400),
        ("GET /?token={token} HTTP/1.1 and more\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\n" + "Authorization: Bearer {token}\r\n" * 150 + "\r\n", 400),
    ],
    ids=["url", "head", "body", "promised body", "chunks", "length", "line", "many headers"],
)
def test_oversized_and_broken_requests_are_refused_and_not_logged(web, sent, status):
    connection = web.connect()
    connection.sendall(sent.format(token=web.token, long="x" * 10_000).encode())
    connection.shutdown(socket.SHUT_WR)
    assert int(reply(connection).split()[1]) == status
    count = len(web.daemon.log("run finished", task="allowed"))
    web.run("allowed")
    web.daemon.finished("allowed", count + 1)  # so the log has caught up
    assert web.token not in web.daemon.text() and "Traceback" not in web.daemon.text()


@pytest.mark.slow
def test_the_oldest_of_too_many_silent_connections_gives_way(site, serve):
    site.setup = NO_REQUEST_TIMEOUT
    site.write("")
    web = serve(site)
    oldest, *_, newest = (web.connect() for _ in range(140))
    assert reply(oldest) == b""
    newest.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    assert reply(newest).startswith(b"HTTP/1.1 200")
    assert "Traceback" not in web.daemon.text()


@pytest.mark.slow
def test_clients_that_stall_are_dropped_and_lock_nobody_out(web):
    crowd = [web.connect() for _ in range(50)]
    crowd[-1].sendall(b"GET /healthz HTTP/1.1\r\n")
    crowd[-2].sendall(b"POST /api/run HTTP/1.1\r\nContent-Length: 50\r\n\r\n{")
    assert web.run("allowed")["outcome"] == "succeeded"

    def dribbles_in_vain():
        with suppress(OSError):
            return not dribbler.send(b"x")
        return True

    with web.connect() as dribbler:
        wait_for(dribbles_in_vain)
    assert {reply(connection) for connection in crowd} == {b""}
    assert "Traceback" not in web.daemon.text()
