"""The web through a reload, a stop, a ledger's outage, and on a fleet."""

import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.harness import wait_for
from tests.postgres import PASSWORD

APP = """
    @app.schedule
    def tasks(schedule):
        schedule.call(wait_until_told).name("long").yearly()
        schedule.call(lambda: None).name("quick").yearly()
        schedule.call(lambda: 1 / 0).name("local").yearly().on_every_server()
"""


@pytest.mark.slow
def test_the_port_and_the_metrics_survive_a_reload(site, serve):
    site.write(APP)
    web = serve(site)
    web.run("quick")
    web.act("pause", task="quick")
    going = web.act("run", task="long")["id"]
    site.write(APP.replace("quick", "newer"))
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(site.run, "reload")
        while not reloading.done():
            assert web.get("/healthz").status_code == 200
        reloading.result()
    assert [task["name"] for task in web.ask("/api/tasks")["tasks"]] == ["long", "newer", "local"]
    assert "Its history is still in the ledger" in web.page("/task", name="quick")
    assert "is paused, but is not in this daemon" in web.page("/")
    assert web.act("resume", task="quick") == {"message": "quick is resumed"}
    assert web.act("kill", run=going)["runs"][0]["outcome"] == "cancelled"
    assert 'nexrun_runs_total{outcome="succeeded"} 1' in web.page("/metrics")


@pytest.mark.slow
def test_a_daemon_that_is_stopping_says_so_and_starts_nothing(site, serve):
    site.write(APP)
    web = serve(site)
    web.act("run", task="long")
    web.daemon.process.send_signal(signal.SIGTERM)
    wait_for(lambda: web.get("/healthz").json() == {"status": "stopping"})
    assert "The daemon is stopping" in web.page("/")
    assert web.post("/api/run", json={"task": "long"}).status_code == 503


@pytest.mark.slow
def test_pages_say_when_the_ledger_is_down_and_runs_can_still_be_killed(site, serve):
    site.write(APP)
    web = serve(site)
    web.run("quick")
    web.page("/metrics")
    going = web.act("run", task="long")["id"]
    with closing(sqlite3.connect(site.state / "ledger.db", timeout=40)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert web.post("/api/pause", json={"task": "quick"}).status_code == 503
        health = web.stranger.get("/healthz")
        assert (health.status_code, health.json()) == (503, {"status": "ledger down"})
        overview = web.page("/")
        assert "The ledger is down" in overview and ">Kill<" in overview
        assert ">unknown<" in overview and ">active<" not in overview
        for path in ("/timeline", "/task?name=long", "/runs", f"/runs/{going}", "/api/runs"):
            answer = web.get(path)
            assert answer.status_code == 503 and "he ledger is down" in answer.text
        metrics = web.page("/metrics")
        assert "nexrun_ledger_up 0" in metrics and 'timestamp_seconds{task="quick"}' in metrics
        assert web.act("kill", task="long")["runs"][0]["outcome"] == "cancelled"
    wait_for(lambda: web.get("/healthz").is_success)
    assert web.ended(going)["outcome"] == "cancelled"
    assert not web.daemon.log("a web request failed")


@pytest.mark.slow
def test_one_host_shows_and_controls_the_fleet(sites, serve, postgres_url):
    def host(name):
        site = sites(name)
        site.write(APP)
        site.env["NEXRUN_HOST"] = name
        return serve(site, "--ledger", postgres_url)

    near, far = host("near"), host("far")
    failures = [near.run("local")["id"], far.run("local")["id"]]
    far.run("quick")
    going = far.act("run", task="long")["id"]
    far.act("pause", task="quick")

    local, long, quick = near.ask("/api/tasks")["tasks"]
    assert [run["id"] for run in local["recent"]] == failures[::-1]
    assert [task["state"] for task in (local, long, quick)] == ["failing", "running", "paused"]
    marks = near.ask("/api/timeline", q="local")["tasks"][0]["marks"]
    assert sum(mark["slots"] for mark in marks if mark["outcome"] == "failed") == 2
    assert 'timestamp_seconds{task="quick"}' in near.page("/metrics")
    for path in ("/", "/runs?show=running", "/task?name=local", f"/runs/{going}"):
        text = near.get(path).raise_for_status().text
        assert ">far" in text and PASSWORD not in text
    assert "No such task" in near.page("/timeline", q="nothing")
    assert near.act("kill", run=going)["runs"][0]["outcome"] == "cancelled"


@pytest.mark.slow
def test_pages_name_hosts_that_disagree_and_alerts_that_do_not_arrive(
    sites, serve, postgres_url, listen
):
    receiver = listen(statuses=[503] * 1000)

    def host(name, source):
        site = sites(name)
        site.write(source)
        site.env |= {"NEXRUN_HOST": name, "NEXRUN_ALERTS": f"json://{receiver.address}/"}
        return serve(site, "--ledger", postgres_url)

    near = host("near", APP)
    host("far", APP.replace('"quick").yearly', '"quick").monthly').replace("long", "other"))
    near.run("local")
    wait_for(lambda: "Alerts are not getting through" in near.page("/runs"))
    overview = near.page("/")
    assert "quick</a> has a schedule that is not in force on near" in overview
    assert "long</a> is not on far" in overview
    assert "not in force on near" in near.page("/task", name="quick")
