"""The JSON API and the metrics."""

import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nexrun import Client
from tests.harness import need, wait_for
from tests.web.served import Served

ODD = 'odd "name" \\ {é}/../?&#'
APP = f"""
    def talk():
        print("first")
        wait_until_told()
        print("second")

    @app.schedule
    def tasks(schedule):
        for n in range(60):
            schedule.call(lambda: None).name(f"tenant{{n}}").description("Syncs").yearly()
        schedule.call(lambda: 1 / 0).name("broken").yearly()
        schedule.call(lambda: time.sleep(0.03)).name({ODD!r}).yearly()
        schedule.call(talk).name("talk").yearly()
        schedule.call(lambda: wait_until_told("never")).name("stuck").yearly()
        schedule.call(lambda: print(current_run().scheduled_for)).name("dated").yearly()
        schedule.call(lambda: None).name("drawn").every("1h")
        schedule.call(lambda: None).name("frequent").every("1m")
        schedule.call(lambda: None).name("starter").at_start()
        schedule.call(lambda: None).name("elsewhere").hourly().environments("staging")

    after(80_000_000, print)
"""


def names(answer):
    return [task["name"] for task in answer["tasks"]]


@pytest.mark.slow
def test_tasks_come_in_pages_with_the_failing_first(web):
    failed = web.run("broken")
    first, second = web.ask("/api/tasks"), web.ask("/api/tasks", page=2)
    assert names(first) == ["broken", *(f"tenant{n}" for n in range(49))]
    assert (first["pages"], first["counts"]["all"], len(names(second))) == (2, 69, 19)
    assert first["tasks"][0]["last"]["id"] == failed["id"]
    assert first["tasks"][0]["recent"][0] == {
        "id": failed["id"],
        "outcome": "failed",
        "waiting": None,
    }
    assert names(web.ask("/api/tasks", show="trouble")) == ["broken"]
    assert web.ask("/api/tasks", page=99)["page"] == 2
    assert {run["task"] for run in web.ask("/api/runs", show="failed")} == {"broken"}


def test_search_needs_every_word_in_the_name_or_description(web):
    assert names(web.ask("/api/tasks", q="SYNCS t59")) == ["tenant59"]
    assert names(web.ask("/api/tasks", q="syncs broken")) == []


def test_output_can_be_followed(web):
    id = web.act("run", task="talk")["id"]
    going = wait_for(lambda: (run := web.ask(f"/api/runs/{id}"))["output"] and run)
    assert (going["outcome"], going["output"]) == ("running", "first\n")
    assert [run["id"] for run in web.ask("/api/runs", show="running", task="talk")] == [id]
    assert "talk" in names(web.ask("/api/tasks", show="running"))
    web.site.tell()
    web.ended(id)
    assert web.ask(f"/api/runs/{id}", position=going["position"])["output"] == "second\n"


def test_a_run_can_be_for_another_time(web):
    id = web.act("run", task="dated", **{"for": "2020-02-03T04:05:06+00:00"})["id"]
    assert web.ended(id)["output"] == "2020-02-03 04:05:06+00:00\n"


def test_kill_takes_a_run_or_a_task(web):
    one, other = (web.act("run", task="stuck")["id"] for _ in range(2))
    for target, id in (({"run": one}, one), ({"task": "stuck"}, other)):
        (killed,) = web.act("kill", **target)["runs"]
        assert (killed["id"], killed["outcome"]) == (id, "cancelled")


def test_pause_and_resume(web):
    web.act("pause", task="tenant3", reason="migration", **{"for": "2h"})
    (task,) = web.ask("/api/tasks", show="paused")["tasks"]
    assert (task["name"], task["state"], task["pause"]["reason"]) == (
        "tenant3",
        "paused",
        "migration",
    )
    assert 7000 < datetime.fromisoformat(task["pause"]["until"]).timestamp() - time.time() <= 7200
    assert "migration" in web.ask("/api/task", name="tenant3")["why"]["notes"][0]
    web.act("resume", task="tenant3")
    web.act("pause", task="*")
    assert web.ask("/api/tasks")["counts"]["paused"] == 69
    assert "Every task is paused" in web.page("/runs")
    web.act("resume", task="*")
    assert web.ask("/api/tasks")["counts"]["paused"] == 0


def test_the_next_slot_is_the_first_after_the_longer_of_two_pauses(web):
    web.act("pause", task="tenant4", until="2098-06-01")
    web.act("pause", task="*", **{"for": "1h"})
    paused, other = (web.ask("/api/task", name=name) for name in ("tenant4", "tenant5"))
    web.act("resume", task="*")
    web.act("resume", task="tenant4")
    assert paused["pause"]["until"] == "2098-06-01T00:00:00+00:00"
    assert paused["next"] == ["2099-01-01T00:00:00+00:00"]
    assert other["pause"]["until"] < "2098" and other["next"][0] < "2098"


def test_a_cause_is_in_the_api_and_in_status(web):
    failed = web.run("broken")
    cause = web.ask("/api/task", name="broken")["cause"]
    assert (cause["kind"], cause["run"], cause["last_success"]) == ("failing", failed["id"], None)
    assert cause["cause"] == "ZeroDivisionError: division by zero"
    assert web.ask("/api/status")["causes"] == {"broken": cause}
    assert "ZeroDivisionError" in web.site.run("status", code=None).stdout


def test_the_timeline_holds_the_past_and_the_coming_day(web):
    def slots(task, outcome):
        (track,) = web.ask("/api/timeline", q=task)["tasks"]
        return [mark["slots"] for mark in track["marks"] if mark["outcome"] == outcome]

    web.run("tenant41")
    web.run("tenant41")
    assert sum(slots("tenant41", "succeeded")) == 2
    assert slots("drawn", "due") == [1] * 24
    assert slots("frequent", "due") == [1440]
    assert slots("elsewhere", "due") == []
    web.act("pause", task="drawn", **{"for": "3h"})
    assert sum(slots("drawn", "paused")) in (2, 3)  # 2 if an hour has just begun
    web.act("resume", task="drawn")


def test_the_timeline_marks_what_is_too_much_to_read(web):
    with closing(sqlite3.connect(web.site.state / "ledger.db", timeout=40)) as db, db:
        ((after,),) = db.execute("UPDATE meta SET next_run = next_run + 2000 RETURNING next_run")
        db.executemany(
            """INSERT INTO runs (id, task, kind, slot, last_slot, outcome, daemon, host)
               SELECT :id, id, 0, :slot, :slot, 'skipped', 0, ''
               FROM tasks WHERE name = 'tenant58'""",
            [{"id": after - n, "slot": int(time.time() - n) * 1000} for n in range(1, 2001)],
        )
    older, drawn = web.ask("/api/timeline", q="tenant58")["tasks"][0]["marks"][:2]
    assert (older["outcome"], drawn["outcome"], drawn["slots"]) == ("older", "skipped", 1500)
    assert older["start"] < older["end"] <= drawn["start"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/api/run", b"not json", 400, "JSON object"),
        ("/api/run", b"[" * 8000, 400, "JSON object"),
        ("/api/run", b'{"task": ["talk"]}', 400, "task cannot be"),
        ("/api/run", b'{"task": "tenant"}', 404, "no task 'tenant'"),
        ("/api/run", b'{"task": "elsewhere"}', 409, "environment"),
        ("/api/run", b'{"task": "dated", "for": "whenever"}', 409, "not a date"),
        ("/api/pause", b"{}", 400, '"task" is missing'),
        ("/api/pause", b'{"task": ""}', 400, '"task" is missing'),
        ("/api/pause", b'{"task": "talk", "till": "2h"}', 400, "no field 'till'"),
        ("/api/pause", b'{"task": "talk", "until": "2020-01-01"}', 409, "is past"),
        ("/api/pause", b'{"task": "talk", "for": 0}', 400, "1 millisecond"),
        ("/api/kill", b'{"run": "talk"}', 400, "either"),
        ("/api/kill", b'{"task": "dated"}', 409, "no run of 'dated' is running"),
        ("/api/tasks?page=0", None, 400, "page is a number"),
        ("/api/tasks?show=best", None, 400, "show is all"),
        ("/api/preview?action=run&target=elsewhere", None, 409, "environment"),
        ("/api/preview?action=kill&target=nobody", None, 404, "nobody"),
        ("/api/runs?limit=401", None, 400, "from 1 to 400"),
        ("/api/task?name=%00", None, 400, "NUL"),
        ("/api/task?name=nobody", None, 404, "no task 'nobody'"),
        ("/api/task?name=talk&at=whenever", None, 409, "not a date"),
        (f"/api/runs/{10**40}", None, 404, "no run"),
        ("/api/run", None, 405, "not allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_explained(web, path, body, status, words):
    answer = web.request("GET" if body is None else "POST", path, content=body)
    assert answer.status_code == status and words in answer.json()["error"]


def test_a_page_explains_a_time_that_it_cannot_read(web):
    assert "is not a date and time" in web.page("/task", name="talk", at="whenever")


def test_metrics_count_runs(web):
    def scrape():
        families = text_string_to_metric_families(web.page("/metrics"))
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before, began = scrape(), time.time()
    web.run(ODD)
    web.run("broken")
    web.daemon.wait_for_log("run finished", task="starter", outcome="succeeded")
    after = scrape()
    for counted in (
        ("nexrun_runs_total", "failed"),
        ("nexrun_task_runs_total", "broken", "failed"),
        ("nexrun_task_runs_total", ODD, "succeeded"),
    ):
        assert after[counted] == before[counted] + 1
    assert after["nexrun_task_last_success_timestamp_seconds", ODD] > began
    assert ("nexrun_task_last_success_timestamp_seconds", "broken") not in after
    assert after["nexrun_task_last_duration_seconds", ODD] >= 0.02
    assert after["nexrun_task_trouble", "broken", "failing"] == 1
    durations, delays = "nexrun_run_duration_seconds", "nexrun_run_lateness_seconds"
    assert after[f"{durations}_bucket", "0.005"] < after[f"{durations}_bucket", "+Inf"]
    assert 0 < after[f"{delays}_count",] <= after[f"{durations}_count",] - 2  # none for manual runs
    assert (after["nexrun_timers",], after["nexrun_tasks",]) == (1, 68)
    assert ("nexrun_loop_lag_seconds",) in after


def test_promtool_accepts_the_metrics(web):
    need(shutil.which("promtool"), "promtool")
    web.run(ODD)
    web.run("broken")
    check = ["promtool", "check", "metrics"]
    done = subprocess.run(check, input=web.get("/metrics").content, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")


@pytest.mark.slow
def test_metrics_count_missed_slots_and_interrupted_runs(site):
    site.write("""
        @app.schedule
        def tasks(s):
            s.call(lambda: (note(1), wait_until_told())).name("cut").at_start()
            s.call(int).name("often").every("20ms")
    """)
    first = site.serve()
    site.wait_for_notes()
    first.finished("often")
    first.kill()
    with Served(site) as web:
        web.daemon.wait_for_log("task is failing", task="cut")
        web.daemon.wait_for_log("run finished", task="often")
        lines = dict(line.rsplit(" ", 1) for line in web.page("/metrics").splitlines())
    assert float(lines['nexrun_runs_total{outcome="interrupted"}']) >= 1
    assert float(lines['nexrun_runs_total{outcome="missed"}']) >= 1


def test_entries_are_added_listed_in_pages_and_cancelled(web):
    large = ["é" * 100_000]
    assert web.act("entries/add", task="talk", key="a", args=large, delay="9d")["key"] == "a"
    Client(state_dir=web.site.state).schedule_many("talk", [{"every": "1d"}] * 250)
    first = web.ask("/api/entries", task="talk")
    second = web.ask("/api/entries", after=first["after"])
    assert (len(first["entries"]), len(second["entries"]), second["after"]) == (200, 51, None)
    assert second["entries"][-1] == web.ask("/api/entry", task="talk", key="a")
    assert second["entries"][-1]["args"] == large
    assert "characters in all" in web.page("/entry", task="talk", key="a")
    cookie = web.post("/sign-in").headers["Set-Cookie"].partition(";")[0]
    read = web.stranger.get("/api/entry?task=talk&key=a", headers={"Cookie": cookie}).json()
    assert read["key"] == "a" and "args" not in read
    assert web.act("entries/cancel", task="talk", key="a") == {"cancelled": True}
    assert web.get("/api/entry?task=talk&key=a").status_code == 404
    assert web.get("/api/entries?after=x").status_code == 400
    for body in ({"task": "talk", "cron": "@daily"}, {"key": "k"}, {"task": "talk", "args": 1}):
        assert web.post("/api/entries/add", json=body).status_code == 400
    assert web.stranger.post("/api/entries/add", json={"task": "talk"}).status_code == 401
