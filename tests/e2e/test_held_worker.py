"""A job that holds its worker's loop delays that worker's other jobs, and nothing else."""

import signal
import subprocess

import psutil
import pytest

from tests.harness import is_gone, wait_for
from tests.ledger.audit import NOTE_SLOT, audit
from tests.receivers import titles
from tests.web.served import Served

SHORT_LONG_HOLD = "from nexrun.scheduler import dispatcher; dispatcher.LONG_HOLD_SECONDS = 1.5"


@pytest.mark.slow
def test_shell_and_isolated_runs_start_and_meet_their_deadlines(site):
    site.write("""
        @app.schedule
        def tasks(s):
            s.call(hold_the_gil).at_start()
            s.shell("echo >>shell").name("quick").every("100ms")
            with s.group().yearly():
                s.call(note, "", "isolated").name("quick twin").isolated()
                s.shell("sleep 600").name("slow").timeout("300ms")
                s.call(time.sleep, 600).name("slow twin").isolated().timeout("300ms")
    """)
    daemon = site.serve()
    site.wait_for_notes(file="holding")
    site.more_notes("shell", 25)
    site.run("schedule:run", "quick twin")
    for task in ("slow", "slow twin"):
        assert "passed its deadline" in site.run("schedule:run", task, code=1).stderr
    assert not daemon.log(task="hold_the_gil")
    site.tell()
    assert daemon.finished("hold_the_gil")["outcome"] == "succeeded"


@pytest.mark.slow
def test_operators_are_told_who_holds_it_and_can_kill_that_run(site, listen):
    alerts = listen()
    site.write(
        """
        def spin():
            while True:
                pass

        @app.schedule
        def tasks(s):
            s.call(spin).yearly()
            s.call(hold_the_gil).yearly()
            s.shell("false").name("broken").yearly()
        """,
        f'App(alerts="json://{alerts.address}")',
    )
    with Served(site) as web:
        for task in ("spin", "hold_the_gil"):
            run = web.act("run", task=task)["id"]
            wait_for(lambda: web.ask("/api/status")["held"])
            named = f"run {run} of '{task}'"
            assert named in site.run("status", code=1).stdout
            assert f">run {run}</a> of {task}." in web.page("/")
            assert web.stranger.get("/healthz").json()["held_by_runs"] == [run]
            assert f'nexrun_worker_held_seconds{{task="{task}"}}' in web.page("/metrics")
            if task == "spin":
                assert web.act("kill", run=run)["runs"][0]["outcome"] == "cancelled"
        web.run("broken")
        wait_for(lambda: alerts.got)
        assert titles(alerts) == ["broken is failing"] and named in alerts.got[0].body
        site.tell()
        assert web.ended(run)["outcome"] == "succeeded"


def test_shell_runs_that_wait_for_their_last_hooks_keep_no_place(site):
    site.write(
        """
        @app.schedule
        def tasks(s):
            s.call(hold_the_gil).at_start()
            s.shell("echo >>shell").every("50ms").after(lambda: note("hook"))
        """,
        "App(max_processes=3)",
    )
    site.serve()
    site.wait_for_notes(file="holding")
    ran = site.more_notes("shell", 10)
    site.tell()
    site.wait_for_notes(len(ran))


@pytest.mark.slow
def test_killing_a_run_that_is_stuck_in_c_ends_its_worker(site):
    site.setup = (
        f"{SHORT_LONG_HOLD}\nimport nexrun.daemon.supervisor as s; s.PAST_DEADLINE_SECONDS = 1"
    )
    site.write("""
        def waits():
            note("began")
            time.sleep(600)

        @app.schedule
        def tasks(s):
            s.call(waits).every("200ms").without_overlapping()
            s.call(hold_the_gil).yearly()
    """)
    daemon = site.serve()
    site.wait_for_notes()
    by_hand = site.popen("schedule:run", "hold_the_gil", stderr=subprocess.DEVNULL)
    daemon.wait_for_log("the worker was replaced")
    assert "1 run stuck in an earlier worker" in site.run("status", code=1).stdout
    site.run("schedule:kill", "hold_the_gil", code=None)
    assert daemon.finished("hold_the_gil")["outcome"] == "cancelled" and by_hand.wait(40) == 1
    site.wait_for_notes(2)


@pytest.mark.slow
def test_a_hold_is_not_charged_to_other_runs(site):
    site.write("""
        def job():
            note("job")
            wait_until_told()
            time.sleep(0.05)

        def hold():
            while len(open("notes").readlines() if told("notes") else ()) < 2:
                time.sleep(0.01)
            os.system("touch over; sleep 5; touch go")

        @app.schedule
        def tasks(s):
            s.call(hold).at_start()
            with s.group().at_start().timeout("4s").retry(1, backoff=0):
                s.call(job)
                s.shell("echo line >>notes; until [ -e over ]; do sleep 0.05; done").name("line")
    """)
    daemon = site.serve()
    assert [daemon.finished(task)["outcome"] for task in ("job", "line")] == ["succeeded"] * 2
    assert sorted(site.notes()) == ["job", "line"]


@pytest.mark.slow
def test_another_runs_clean_up_is_not_blamed_for_a_hold(site):
    site.setup = "from nexrun.daemon import supervisor; supervisor.PAST_DEADLINE_SECONDS = 2.5"
    site.write("""
        def tidy():
            try:
                time.sleep(600)
            finally:
                gevent.monkey.get_original("time", "sleep")(1)
                note("tidied")

        @app.schedule
        def tasks(s):
            s.call(tidy).at_start().timeout("200ms")
            s.call(os.system, "sleep 4").name("hold").at_start()
    """)
    daemon = site.serve()
    assert daemon.finished("hold")["outcome"] == "succeeded"
    assert daemon.finished("tidy")["outcome"] == "timed_out"
    assert site.notes() == ["tidied"] and not daemon.log("the worker is killed")


@pytest.mark.slow
def test_after_a_long_hold_a_new_worker_takes_the_slots_and_the_holder_finishes(site, listen):
    alerts, site.setup = listen(), SHORT_LONG_HOLD
    site.write(
        NOTE_SLOT
        + """
@app.schedule
def tasks(s):
    s.call(hold_the_gil).every("500ms")
    s.call(note_slot).name("fast").every("100ms")
    s.call(note_slot).name("rare").yearly()
""",
        f'App(alerts="json://{alerts.address}")',
    )
    daemon = site.serve()
    first = daemon.worker
    site.wait_for_notes(file="holding")
    site.run("schedule:run", "rare")  # it waits for the new worker
    site.more_notes("fast")
    wait_for(lambda: "hold_the_gil holds the worker" in titles(alerts))
    [run] = [row["id"] for row in site.history("hold_the_gil") if row["outcome"] == "running"][:1]
    daemon.wait_for_log("run finished", reason=f"run {run} still held a worker")
    assert f"run {run} of 'hold_the_gil'" in site.run("status", code=None).stdout
    assert site.notes("holding") == [str(first)]

    site.tell()
    assert daemon.wait_for_log("run finished", run=run)["outcome"] == "succeeded"
    wait_for(lambda: is_gone(first))
    daemon.stop()
    history = site.history("fast")
    assert not audit(history, site.notes("fast"), 100)["interrupted"]
    assert not [row for row in history if "was down" in (row["reason"] or "")]


@pytest.mark.slow
def test_past_the_limit_of_held_workers_the_oldest_is_killed(site, listen):
    alerts = listen()
    site.setup = f"{SHORT_LONG_HOLD}\nimport nexrun.daemon.supervisor as s; s.MAX_HELD_WORKERS = 1"
    site.write(
        """
        @app.schedule
        def tasks(s):
            s.call(hold_the_gil).name("first").at_start()
            s.call(hold_the_gil).name("second").yearly()
        """,
        f'App(alerts="json://{alerts.address}")',
    )
    daemon = site.serve()
    site.wait_for_notes(file="holding")
    second = site.popen("schedule:run", "second", stderr=subprocess.DEVNULL)
    killed = daemon.finished("first")
    assert killed["outcome"] == "interrupted" and "are held too" in killed["reason"]
    wait_for(lambda: "the worker has failed" in titles(alerts))
    site.tell()
    assert second.wait(40) == 0


@pytest.mark.slow
def test_a_frozen_worker_is_seen_and_relieved(site):
    site.setup = SHORT_LONG_HOLD
    site.write(f'{NOTE_SLOT}app.schedule(lambda s: s.call(note_slot).name("fast").every("100ms"))')
    daemon = site.serve()
    (first := psutil.Process(daemon.worker)).send_signal(signal.SIGSTOP)
    daemon.wait_for_log("the worker was replaced")
    site.more_notes("fast")
    first.send_signal(signal.SIGCONT)
    wait_for(lambda: is_gone(first.pid))
    daemon.stop()
    assert not audit(site.history(), site.notes("fast"), 100)["interrupted"]
