import signal
import subprocess
from datetime import datetime

import pytest

from tests.harness import is_gone, wait_for

APP = """
VERSION = {version}

def long():
    note("began", "long")
    wait_until_told()

@app.on_start
def timers():
    note(f"start {{VERSION}}", "order")
    tick(10, lambda: note(f"tick {{VERSION}}", "order"))

@app.schedule
def tasks(s):
    slot = lambda: round(current_run().scheduled_for.timestamp() * 10)
    fast = s.call(lambda: note(f"{{slot()}} {{VERSION}}")).name("fast")
    fast.every("100ms").catch_up("1m", every=True)
    s.call(long).every("200ms").without_overlapping()
    s.call(note, "once", "once").name("once").at_start()
"""


def test_reloads_double_miss_and_cut_nothing(site):
    site.write(APP.format(version=0))
    daemon = site.serve()
    first = daemon.worker
    site.wait_for_notes(file="long")
    for version in range(1, 5):
        site.write(APP.format(version=version))
        assert "Reloaded 3 tasks" in site.run("reload").stdout
        wait_for(lambda version=version: site.notes()[-1].endswith(f" {version}"))
    assert site.notes("long") == ["began"] and site.notes("once") == ["once"]
    long, *later = site.history("long")
    assert long["outcome"] == "running"
    assert f"run {long['id']} was still running" in {run["reason"] for run in later}
    assert daemon.log("1 timer dropped")

    site.tell()
    wait_for(lambda: is_gone(first))
    assert daemon.stop() == 0
    assert site.history("long")[0]["outcome"] == "succeeded"
    slots = sorted(int(line.split()[0]) for line in site.notes())
    assert slots == list(range(slots[0], slots[-1] + 1))
    recorded = [datetime.fromisoformat(run["scheduled_for"]) for run in site.history("fast")]
    assert sorted(round(moment.timestamp() * 10) for moment in recorded) == slots
    versions = [line.split()[1] for line in site.notes("order")]
    assert versions == sorted(versions)


@pytest.mark.slow
def test_broken_code_changes_nothing(site):
    site.write(APP.format(version=0))
    daemon = site.serve()
    for broken, error in (
        ("1 / 0", "ZeroDivisionError"),
        ("app.on_start(lambda: [][0])", "IndexError"),
    ):
        site.write(broken)
        assert error in site.run("reload", code=1).stderr
        site.wait_for_notes(len(site.notes("order")) + 3, "order")
        assert site.json("status")["worker_pid"] == daemon.worker


@pytest.mark.slow
def test_an_old_workers_run_can_be_killed_and_vanished_tasks_are_reported(site):
    site.write(APP.format(version=0))
    site.serve()
    site.wait_for_notes(file="long")
    site.run("schedule:pause", "fast")
    site.write("")
    warnings = " ".join(site.json("reload")["warnings"])
    assert "running task 'long'" in warnings and "paused task 'fast'" in warnings
    killed = site.run("schedule:kill", "long").stdout
    assert "in wait_until_told" in killed and "has stopped: cancelled" in killed


@pytest.mark.slow
def test_sighup_and_watch_reload(site):
    (site.folder / "word.py").write_text("WORD = 1")
    site.write("import word\napp.on_start(lambda: note(word.WORD))")
    daemon = site.serve("--watch")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_log("reloaded")
    (site.folder / "word.py").write_text("WORD = 2")
    assert site.wait_for_notes(3) == ["1", "1", "2"]


@pytest.mark.slow
def test_a_reload_ends_old_timer_chains_and_lets_commands_finish(site):
    source = """
        def poll():
            time.sleep(0.05)
            note({version})
            after(1, poll)

        def forever():
            try:
                time.sleep(600)
            finally:
                note("finally", "callback")

        after(1, poll), after(1, forever)

        @app.command("slow", in_daemon=True)
        def slow():
            note("began", "command")
            wait_until_told()
            print("version {version}")
    """
    site.write(source.format(version=1))
    first = site.serve().worker
    command = site.popen("slow", stdout=subprocess.PIPE)
    site.wait_for_notes(file="command")
    site.write(source.format(version=2))
    site.run("reload")
    wait_for(lambda: site.notes()[-10:] == ["2"] * 10)
    site.tell()
    assert (command.communicate(timeout=40)[0], command.returncode) == (b"version 1\n", 0)
    wait_for(lambda: is_gone(first))
    assert site.notes("callback") == ["finally"]


@pytest.mark.slow
def test_a_limit_on_copies_holds_across_reloads(site):
    site.write("""
        def long():
            note("began")
            wait_until_told()

        app.schedule(lambda s: s.call(long).every("100ms").max_copies(1))
    """)
    daemon = site.serve()
    for _ in range(4):
        site.run("reload")
        daemon.finished("long", len(daemon.log(task="long")) + 2)
    assert site.notes() == ["began"]


@pytest.mark.slow
def test_a_shell_run_ends_with_the_hooks_that_it_began_with(site):
    source = """
        line = "echo >>began; until [ -e go ]; do sleep 0.05; done"
        app.schedule(lambda s: s.shell(line).name("line").at_start().after(lambda: note({})))
    """
    site.write(source.format(1))
    first = site.serve().worker
    site.wait_for_notes(file="began")
    site.write(source.format(2))
    site.run("reload")
    site.tell()
    assert site.wait_for_notes() == ["1"]
    wait_for(lambda: is_gone(first))


@pytest.mark.slow
def test_an_old_worker_whose_on_stop_hangs_is_killed(site):
    site.setup = "from nexrun.daemon import supervisor; supervisor.STOP_MARGIN_SECONDS = 0.5"
    site.write("app.on_stop(lambda: time.sleep(600))")
    first = site.serve("--stop-timeout", 0).worker
    site.run("reload")
    wait_for(lambda: is_gone(first))


@pytest.mark.slow
def test_a_stop_does_not_keep_the_old_worker_waiting_for_the_new_ones_on_start(site):
    site.write("app.on_stop(lambda: note('old stopped'))")
    daemon = site.serve()
    site.write("app.on_start(lambda: (note('starting'), wait_until_told()))")
    reload = site.popen("reload", stderr=subprocess.PIPE)
    site.wait_for_notes()
    daemon.process.terminate()
    assert b"the daemon is stopping" in reload.communicate(timeout=40)[1]
    assert site.wait_for_notes(2) == ["starting", "old stopped"]
    site.tell()
    assert daemon.process.wait(40) == 0


@pytest.mark.slow
def test_a_reload_names_the_tasks_that_were_added_at_run_time_and_are_gone(site):
    site.write("""
        add = lambda name: app.schedule(lambda s: s.call(note, "").name(name).every(0.05))
        app.on_start(lambda: add("kept"))
        app.schedule(lambda s: s.call(add, "lost").name("add").yearly())
    """)
    daemon = site.serve()
    site.run("schedule:run", "add")
    daemon.finished("lost")
    warning = site.run("reload").stderr
    assert "'lost'" in warning and "'kept'" not in warning
