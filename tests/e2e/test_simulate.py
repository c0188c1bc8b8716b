"""`nexrun schedule:simulate`, and a simulation beside the real daemon."""

import re
import runpy
from datetime import UTC, datetime, timedelta

import pytest

from nexrun.testing import simulate
from tests.harness import wait_for

WEEK = ("schedule:simulate", "--from", "2027-10-25", "--for", "7d")


def test_it_counts_runs_and_finds_bunches_without_running_a_job(site):
    site.write(
        """
        def on_the_first(run):
            print("asked")
            return run.scheduled_for.day == 25

        @app.schedule
        def tasks(schedule):
            schedule.call(note, "ran").hourly().name("poll")
            schedule.shell("touch notes").daily_at("02:00").name("backup")
            schedule.call(note, "ran").daily_at("02:00").when(on_the_first).name("picky")
            schedule.call(note, "ran").daily_at("02:00").spread("50m").name("apart")
            schedule.call(note, "ran").daily().environments("staging").name("elsewhere")
        """,
        'App(timezone="Europe/Berlin")',
    )
    report = site.json(*WEEK)
    counts = {task["name"]: (task["runs"], task["skipped"]) for task in report["tasks"]}
    assert counts == {
        "poll": (168, 0),
        "backup": (7, 0),
        "picky": (1, 6),
        "apart": (7, 0),
        "elsewhere": (0, 0),
    }
    assert report["tasks"][1]["last"] == "2027-10-31T02:00:00+02:00"
    assert report["bunches"] == [
        {"first": "2027-10-25T02:00:00+02:00", "times": 1, "tasks": ["backup", "picky", "poll"]},
        {"first": "2027-10-26T02:00:00+02:00", "times": 6, "tasks": ["backup", "poll"]},
    ]
    text = site.run(*WEEK).stdout
    assert text.startswith("183 runs") and "backup, picky, poll" in text
    assert site.notes() == [] and not site.state.exists()


@pytest.mark.slow
def test_it_reads_a_crontab_and_refuses_too_much(site):
    (site.folder / "crontab").write_text("0 9 * * mon-fri true\n* * * * * false\n")
    assert site.json(*WEEK, "--crontab", "crontab")["tasks"][0]["runs"] == 5
    message = site.refuses("schedule:simulate", "--for", "2000d", "--crontab", "crontab")
    assert "shorten --for" in message


# Load must not change the story. So each task has one slot, which is caught up however late it
# is, and a run that is to be overlapped starts its rivals itself, and outlasts them.
SCENARIO = """
    from datetime import datetime, timedelta

    ended = set()

    def hold():
        app.schedule(rivals)
        while not {"skipped", "impatient", "beside"} <= ended:
            current_run().sleep(0.01)
        note("holder")

    def fail_twice():
        if current_run().attempt < 3:
            raise OSError("not yet")

    def hang():
        current_run().sleep("1h")

    def at(schedule, ms):
        slot = datetime.fromisoformat(SLOT) + timedelta(milliseconds=ms)
        return schedule.group().once_at(slot).catch_up("1h")

    def rivals(schedule):
        at(schedule, 1).call(hold).without_overlapping().name("holder")
        at(schedule, 2).call(int).lock("disk", wait="20ms").name("impatient")
        at(schedule, 3).call(int).name("beside")
        at(schedule, 4).call(note, "patient").lock("disk", wait="1h").name("patient")

    @app.on_event
    def keep_track(event):
        if event.kind == "run_finished":
            ended.add("skipped" if event.task == "holder" else event.task)

    @app.schedule
    def tasks(schedule):
        once = at(schedule, 0)
        once.call(hold).without_overlapping().lock("disk").name("holder")
        once.call(fail_twice).retry(2, backoff="10ms").name("recovers")
        once.call(fail_twice).retry(1, backoff="10ms").name("gives up")
        once.call(hang).timeout("50ms").retry(1, backoff="10ms").name("hangs")
        once.shell("exit 3").name("shell")
"""


def test_the_simulation_and_the_daemon_write_the_same_ledger(site):
    slot = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=1)
    site.write(f"    SLOT = {slot.isoformat()!r}{SCENARIO}", 'App(timezone="UTC")')
    daemon = site.serve()
    wait_for(lambda: len(daemon.log("run finished")) == 9)
    daemon.stop()
    real = [
        row | {"scheduled_for": datetime.fromisoformat(row["scheduled_for"])}
        for row in site.history()
    ]

    app = runpy.run_path(str(site.folder / "app.py"))["app"]
    with simulate(app, slot + timedelta(minutes=1), execute=True) as sim:
        sim.advance("1m")
    simulated = [run._asdict() for run in sim.runs()]

    assert facts(simulated) == facts(real)
    assert [(task, outcome, attempt) for task, _, outcome, attempt, *_ in facts(real)] == [
        ("beside", "succeeded", 1),
        ("gives up", "failed", 2),
        ("hangs", "timed_out", 2),
        ("holder", "succeeded", 1),
        ("holder", "skipped", 0),
        ("impatient", "skipped", 0),
        ("patient", "succeeded", 1),
        ("recovers", "succeeded", 3),
        ("shell", "failed", 1),
    ]
    assert site.notes() == ["holder", "patient"] * 2


def facts(rows):
    fields = ("task", "scheduled_for", "outcome", "attempt", "count")
    return sorted(
        (*(row[field] for field in fields), re.sub(r"run \d+", "a run", row["reason"] or ""))
        for row in rows
    )
