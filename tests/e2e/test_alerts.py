"""Alerts, pings and event hooks, against receivers on loopback."""

import json
import socket
import uuid
from base64 import b64encode

import pytest

from nexrun.delivery_queue import finish_deliveries
from nexrun.observers.pings import Pings
from nexrun.scheduler.events import Events
from nexrun.timers.virtual import VirtualClock
from tests.harness import wait_for
from tests.receivers import Smtp, titles

SECRET = "opensesame"  # short and plain, so that no pattern for tokens would hide it


@pytest.mark.slow
def test_a_hundred_failures_and_a_success_send_two_alerts_across_a_restart(site, listen):
    web, smtp = listen(), listen(Smtp)
    site.env["NEXRUN_HOST"] = "web-1"
    site.env["NEXRUN_ALERTS"] = (
        f"json://{web.address}/hook?rto=40 mailto://{smtp.address}?from=n@example.com&to=ops@example.com"
    )
    site.write("""
        def sync():
            if not told("go"):
                raise OSError("cannot reach postgres://me:hunter2@db/main")

        # A slot that load made it miss would be news too.
        app.schedule(lambda s: s.call(sync).every("10ms").catch_up("1h", every=True))
    """)
    daemon = site.serve()
    daemon.finished("sync", 100)
    wait_for(lambda: web.got and smtp.got)
    daemon.stop()
    daemon = site.serve()
    daemon.finished("sync", 10)
    site.tell()
    daemon.wait_for_log("run finished", 10, outcome="succeeded")
    wait_for(lambda: len(web.got) > 1 and len(smtp.got) > 1)
    daemon.stop()

    assert titles(web) == ["sync is failing", "sync has recovered"]
    failing, recovered = (json.loads(request.body) for request in web.got)
    assert (failing["type"], recovered["type"]) == ("failure", "success")
    assert "OSError: cannot reach" in failing["message"] and "hunter2" not in failing["message"]
    assert "nexrun schedule:logs 1" in failing["message"]
    assert [(mail["To"], mail["Subject"]) for mail in smtp.got] == [
        ("ops@example.com", "nexrun on web-1: sync is failing"),
        ("ops@example.com", "nexrun on web-1: sync has recovered"),
    ]


@pytest.mark.slow
def test_an_overdue_task_alerts_once_and_a_refused_alert_is_tried_again(site, listen):
    web = listen(statuses=[503])
    site.write(
        'app.schedule(lambda s: s.call(int).yearly().expect_success_every("100ms").name("rare"))',
        f'App(alerts="json://{web.address}")',
    )
    daemon = site.serve()
    wait_for(lambda: len(web.got) > 1)
    site.run("reload")
    daemon.stop()
    assert titles(web) == ["rare is overdue"] * 2
    assert "no run has succeeded for 100" in web.got[1].body


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "title"), [(1, "job 0 missed a run"), (20, "20 alerts")])
def test_missed_slots_alert_once_and_a_flood_becomes_one_message(site, listen, tasks, title):
    web = listen()
    site.write(
        f"""
        from gevent.monkey import get_original

        def hold_the_loop():
            get_original("time", "sleep")(3)

        @app.schedule
        def tasks(schedule):
            # With no success, there is no recovery between one missed slot and the next.
            group = schedule.group().every("50ms").skip(lambda: True)
            for number in range({tasks}):
                group.call(int).name(f"job {{number}}")
            schedule.call(hold_the_loop).at_start()
        """,
        f'App(alerts=["json://{web.address}"])',
    )
    daemon = site.serve()
    wait_for(lambda: web.got)
    daemon.stop()
    assert titles(web) == [title]
    assert "job 0 missed a run: " in web.got[0].body


def test_pings_speak_the_protocol_of_healthchecks(site, listen):
    web = listen()
    site.write(
        f"""
        URL = "http://{web.address}/key"

        def fail_once():
            assert current_run().attempt > 1

        @app.schedule
        def tasks(schedule):
            group = schedule.group().at_start()
            group.call(fail_once).retry(1, backoff="1ms").ping(f"{{URL}}/good/?create=1")
            group.call(int, "x").ping(f"{{URL}}/bad").name("bad")
            group.call(time.sleep, 600).timeout("10ms").ping(f"{{URL}}/slow").name("slow")
            group.call(int).ping("http://me:p%40ss@{web.address}/key/café").name("private")
            schedule.call(int).every("50ms").skip(lambda: True).ping(f"{{URL}}/no").name("skipped")
        """,
        f'App(heartbeat="http://{web.address}/key/alive")',
    )
    daemon = site.serve()
    wait_for(lambda: len(web.got) >= 9)
    daemon.finished("skipped")
    daemon.stop()

    checks = {}
    for request in web.got:
        checks.setdefault(request.path.split("/")[2], []).append(request)
    assert {check: [request.path for request in got] for check, got in checks.items()} == {
        "alive": ["/key/alive"],
        "good": ["/key/good/start", "/key/good/"],
        "bad": ["/key/bad/start", "/key/bad/fail"],
        "slow": ["/key/slow/start", "/key/slow/fail"],
        "caf%C3%A9": ["/key/caf%C3%A9/start", "/key/caf%C3%A9"],
    }
    assert checks.pop("alive")[0].method == "GET"
    ids = [{uuid.UUID(request.query["rid"][0]) for request in got} for got in checks.values()]
    assert [len(one) for one in ids] == [1] * 4 and len(set.union(*ids)) == 4
    assert checks["good"][0].query["create"] == ["1"]
    assert "failed: ValueError" in checks["bad"][1].body
    assert checks["caf%C3%A9"][0].login == f"Basic {b64encode(b'me:p@ss').decode()}"


def test_a_run_by_hand_delivers_its_pings_before_it_exits(site, listen):
    web = listen()
    site.write(f'app.schedule(lambda s: s.call(int).yearly().ping("http://{web.address}/c"))')
    site.run("schedule:run", "int")
    assert [request.path for request in web.got] == ["/c/start", "/c"]


def test_the_heartbeat_comes_each_minute_in_which_the_daemon_works(listen):
    web, clock, working = listen(), VirtualClock(0), iter([True, False, True, True])
    pings = Pings(clock, Events(), lambda: next(working))
    pings.set_heartbeat(f"http://{web.address}/alive")
    clock.advance(239)
    pings.set_heartbeat(None)
    clock.advance(600)
    finish_deliveries(40)
    assert [request.path for request in web.got] == ["/alive"] * 3


def test_event_hooks_get_events_in_order_whatever_other_hooks_do(site):
    site.write("""
        import asyncio

        app.on_event(lambda event: time.sleep(600))
        app.on_event(lambda event: sys.exit("broken hook"))
        app.on_event(lambda event: note(f"{event.kind} {event.task} {event.run.id}", "plain"))

        @app.on_event
        async def later(event):
            await asyncio.sleep(0.01)
            note(f"{event.kind} {event.task} {event.run.id}", "async")

        def job():
            assert told("go")

        app.schedule(lambda s: s.call(job).at_start())
    """)
    daemon = site.serve()
    site.wait_for_notes(3, "async")
    site.tell()
    site.run("schedule:run", "job")
    for file in ("plain", "async"):
        assert site.wait_for_notes(6, file) == [
            *("run_started job 1", "run_finished job 1", "task_failing job 1"),
            *("run_started job 2", "run_finished job 2", "task_recovered job 2"),
        ]
    assert "broken hook" in daemon.wait_for_log("failed", 6, level="error")["exception"]


@pytest.mark.slow
def test_dead_and_stalled_receivers_hold_up_nothing_and_no_secret_is_logged(site, listen):
    web, refusing = listen(), listen(statuses=[403] * 1000)
    with socket.socket() as dead, socket.create_server(("127.0.0.1", 0), backlog=500) as stalled:
        dead.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (stalled, dead)]
        addresses += [refusing.address, web.address]
        urls = [f"://me:{SECRET}@{address}/{SECRET}" for address in addresses]
        # A stalled receiver never lets go, and the others are given up without a pause.
        site.setup = """
            from nexrun.observers import pings

            pings._TIMEOUT_SECONDS = 600
            pings._PAUSES = pings._FAILURE_PAUSES = ()
        """
        site.write(
            f"""
            @app.schedule
            def tasks(schedule):
                for number in range(120):
                    stalled = f"http{urls[0]}/{{number}}"
                    schedule.call(int).at_start().ping(stalled).name(f"crowd {{number}}")
                task = schedule.call(int, "x").yearly().name("job")
                for url in {urls}:
                    task.ping(f"http{{url}}")
            """,
            f"App(alerts={[f'json{url}?rto=600' for url in urls]})",
        )
        daemon = site.serve("--log-level", "debug")
        daemon.wait_for_log("run finished", 120, outcome="succeeded")
        shown = [site.run("schedule:run", "job", code=1).stderr]
        wait_for(lambda: len(web.got) == 3)
        daemon.wait_for_log("a ping to 127.0.0.1 was not delivered", 4)
        wait_for(lambda: "undelivered to URL number 3" in site.run("status", code=1).stdout)
        daemon.kill()
    errors = {line["error"] for line in daemon.log("a ping to 127.0.0.1 was not delivered")}
    assert {error.split("] ")[-1] for error in errors} == {"HTTP status 403", "Connection refused"}
    shown += [daemon.text(), site.run("schedule:list", "--json").stdout]
    shown += [request.body for request in web.got]
    shown += [file.read_text("latin-1") for file in site.state.glob("ledger.db*")]
    assert SECRET not in "".join(shown)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "answers", "expected"),
    [
        ("/a", ["OK (not found)"] * 2, ["POST /a/start", "POST /a/fail"]),
        ("/a", ["OK (rate limited)"] * 3, ["POST /a/start", *["POST /a/fail"] * 3]),
        ("/a", [404, 404], ["POST /a/start", "POST /a/fail"]),
        ("/api/push/a?status=up&ping=", [], ["GET /api/push/a"]),
    ],
    ids=["unknown check", "rate limit", "one URL", "Uptime Kuma"],
)
def test_what_monitors_really_answer(site, listen, path, answers, expected):
    web = listen(statuses=answers)
    site.setup = "from nexrun.observers import pings; pings._FAILURE_PAUSES = (0, 0, 0)"
    site.write(f"""
        job = lambda: 1 / told("go")
        app.schedule(lambda s: s.call(job).name("job").at_start().ping("http://{web.address}{path}"))
    """)
    daemon = site.serve()
    wait_for(lambda: len(web.got) >= len(expected))
    site.tell()
    site.run("schedule:run", "job")
    wait_for(lambda: len(web.got) > len(expected) and "/start" not in web.got[-1].path)
    got = [f"{request.method} {request.path}" for request in web.got]
    assert got[: len(expected)] == expected and not got[-1].endswith("/fail")
    reported = {line["error"] for line in daemon.log("was not delivered")}
    assert bool(reported) == any(isinstance(answer, str) for answer in answers)
    if "push" in path:
        assert [request.query["status"] for request in web.got] == [["down"], ["up"]]
    elif 404 in answers:
        assert got[2:] == ["POST /a"]


def test_a_filter_that_raises_is_a_failure_like_any_other(site):
    site.write("""
        tell = lambda run: note(repr(run.error))
        app.schedule(lambda s: s.shell("true").at_start().when(lambda: {}[1]).on_failure(tell))
    """)
    assert site.serve().finished("true")["outcome"] == "failed" and site.notes() == ["KeyError(1)"]
    assert "KeyError" in wait_for(lambda: site.json("schedule:logs", "true")["traceback"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("app", "cause"),
    [
        (f'App(alerts=["json://localhost", "nosuch://{SECRET}"])', "alert URL number 2"),
        (f'App(heartbeat="localhost/{SECRET}")', "App(heartbeat=)"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(site, app, cause):
    site.write("", app)
    message = site.refuses("check")
    assert cause in message and SECRET not in message
