"""Starting, stopping, and being looked after."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness import NEXRUN, ROOT, is_gone, need, wait_for

WAITING = """
def wait():
    note("began")
    try:
        wait_until_told()
    finally:
        note("finally")

app.on_stop(lambda: note("on_stop"))
app.schedule(lambda s: s.call(wait).at_start())
"""


def test_the_reference_app_does_its_work(site):
    before = ("--app", ROOT / "app.py", "--state-dir", site.state)
    daemon = site.serve(before=before)
    assert daemon.finished("load")["outcome"] == "succeeded"
    assert "not measured" not in site.run(*before, "report").stdout
    assert "Cleared 2 entries" in site.run(*before, "cache:clear").stdout
    assert daemon.stop() == 0


@pytest.mark.slow
def test_runs_start_on_their_slots_in_the_worker_and_never_early(site):
    site.write("""
        loaded = time.monotonic()
        after(200, lambda: note(time.monotonic() - loaded, "timer"))
        time.sleep(0.3)

        def mark():
            slot = current_run().scheduled_for.timestamp()
            note(f"{os.getpid()} {round(slot * 1000) % 100} {time.time() >= slot}")

        app.schedule(lambda s: s.call(mark).every("100ms"))
    """)
    site.run("check")
    assert site.notes("timer") == []
    daemon = site.serve()
    assert set(site.wait_for_notes(8)) == {f"{daemon.worker} 0 True"}
    assert float(site.wait_for_notes(file="timer")[0]) >= 0.5
    assert site.state.stat().st_mode & 0o777 == 0o700
    shared = [path.name for path in site.state.iterdir() if path.stat().st_mode & 0o077]
    assert shared == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_stop_waits_for_runs(site, number):
    site.write(WAITING)
    daemon = site.serve()
    site.wait_for_notes()
    daemon.process.send_signal(number)
    daemon.wait_for_log("waiting for 1 run")
    assert "stopping" in site.run("status", code=1).stdout
    site.tell()
    assert daemon.process.wait(40) == 0
    assert site.notes() == ["began", "finally", "on_stop"]
    assert site.history()[0]["outcome"] == "succeeded"
    assert "not running" in site.run("status", code=3).stdout


@pytest.mark.slow
@pytest.mark.parametrize("body", ["wait_until_told()", "while True: pass"])
@pytest.mark.parametrize("how", ["timeout", "second signal"])
def test_what_is_left_is_cut_and_counts_as_a_failure(site, how, body):
    site.write(WAITING.replace("wait_until_told()", body))
    daemon = site.serve("--stop-timeout", "0.2" if how == "timeout" else "1h", wait=False)
    site.wait_for_notes()
    daemon.process.terminate()
    if how == "second signal":
        daemon.wait_for_log("stopping")
        daemon.process.terminate()
    assert daemon.process.wait(40) == 0
    assert site.notes() == ["began", "finally", "on_stop"]
    assert [(r["outcome"], r["reason"]) for r in site.history("--failed")] == [
        ("interrupted", "the daemon stopped")
    ]


@pytest.mark.slow
def test_a_stop_starts_no_run_and_leaves_a_distant_retry_to_the_next_daemon(site):
    site.write("""
        def fail_later():
            note("began")
            wait_until_told()
            raise OSError("no")

        def slowly():
            time.sleep(0.3)
            note("hook")

        def hopeless():
            raise gevent.Timeout

        app.on_stop(hopeless), app.on_stop(lambda: note("on_stop"))

        @app.schedule
        def tasks(s):
            s.call(fail_later).at_start().retry(1, "2h").after(slowly).without_overlapping()
    """)
    daemon = site.serve("--stop-timeout", "1h")
    site.wait_for_notes()
    daemon.process.terminate()
    daemon.wait_for_log("waiting for 1 run")
    assert "the daemon is stopping" in site.refuses("schedule:run", "fail_later")
    site.tell()
    assert daemon.process.wait(40) == 0 and site.notes() == ["began", "on_stop"]
    (row,) = site.history()
    assert row["outcome"] == "running" and row["waiting"].startswith("for attempt 2, due ")
    for command in (["schedule:history"], ["schedule:list"], ["schedule:why", "fail_later"]):
        assert "waiting" in site.run(*command).stdout
    assert "run 1 was still running" in site.run("schedule:run", "fail_later", code=1).stderr
    daemon = site.serve()
    wait_for(lambda: site.json("status")["waiting"] == 1)
    site.run("schedule:kill", "1")
    reason = "killed by an operator; attempt 1 failed: OSError: no"
    assert site.history()[0]["reason"] == reason and site.notes()[2:] == ["hook"]


@pytest.mark.slow
def test_a_daemon_whose_state_folder_is_removed_stops(site):
    site.write("")
    daemon = site.serve()
    site.state.rename(site.folder / "trash")
    second = site.serve()
    assert daemon.process.wait(40) == 1 and "was removed or replaced" in daemon.text()
    assert site.json("status")["worker_pid"] == second.worker


def test_a_stop_during_on_start_schedules_nothing(site):
    site.write(
        WAITING + "tick(999, int)\napp.on_start(lambda: (note('starting'), wait_until_told()))"
    )
    daemon = site.serve(wait=False)
    site.wait_for_notes()
    daemon.process.terminate()
    daemon.wait_for_log("1 timer dropped")
    site.tell()
    assert daemon.process.wait(40) == 0
    assert site.notes() == ["starting", "on_stop"]


def test_a_one_off_commands_own_timers_fire_and_the_apps_do_not(site):
    site.write("""
        after(1, note, "the app's")

        @app.command("wait")
        def wait():
            after(20, note, "its own", "go")
            wait_until_told()
    """)
    site.run("wait")
    assert (site.notes(), site.notes("go")) == ([], ["its own"])


@pytest.mark.slow
def test_mistakes_at_start_give_one_clear_message(site):
    assert "nexrun init" in site.refuses("serve")
    assert "no module 'absent'" in site.refuses("--app", "absent", "serve")
    site.write('app.schedule(lambda s: s.call(int).daily_at("25:00"))')
    assert "app.py:" in (message := site.refuses("serve")) and "'25:00'" in message
    site.write("")
    assert "--state-dir" in site.refuses("--state-dir", "app.py/state", "serve")
    assert "log level" in site.refuses("serve", "--log-level", "loud")
    assert "--http" in site.refuses("serve", "--http", "eighty")
    assert "postgresql://" in site.refuses("serve", "--ledger", "sqlite:typo")
    assert site.history() == [] and "stale" not in site.run("status", code=3).stdout
    first = site.serve()
    assert f"another daemon (PID {first.pid})" in site.refuses("serve")
    assert site.json("status")["state"] == "healthy"


@pytest.mark.parametrize("source", ["helper()", "app.on_start(helper)"])
@pytest.mark.slow
def test_an_exception_in_the_app_shows_only_the_users_frames(site, source):
    site.write(f"def helper():\n    return 1 / 0\n{source}")
    message = site.run("serve", code=1).stderr
    assert "in helper" in message and "ZeroDivisionError" in message
    assert all("app.py" in line for line in message.splitlines() if line.startswith("  File"))


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced_and_its_run_is_named(site):
    site.write("""
        import ctypes
        app.on_start(lambda: note(os.getpid()))

        @app.schedule
        def tasks(s):
            s.call(lambda: (wait_until_told(), ctypes.string_at(0))).name("crash").at_start()
    """)
    daemon = site.serve()
    site.tell()
    assert "of 'crash'" in daemon.wait_for_log("the worker died: killed by SIGSEGV")["during"]
    daemon.wait_for_log("the worker was replaced")
    wait_for(lambda: "SIGSEGV" in site.history()[0]["reason"])
    assert [run["outcome"] for run in site.history()] == ["interrupted"]
    assert len(set(site.notes())) == 2


@pytest.mark.slow
def test_a_worker_past_max_memory_is_replaced(site):
    site.write("""
        hoard = []
        def leak(): hoard.append(b"x" * 200_000_000)
        app.schedule(lambda s: s.call(leak).at_start())
    """)
    daemon = site.serve("--max-memory", "200M")
    first = daemon.worker
    assert daemon.wait_for_log("past --max-memory")["last_run"] == "leak"
    wait_for(lambda: is_gone(first))
    assert site.json("status")["worker_pid"] != first


def test_it_behaves_as_pid_1(site):
    need(os.geteuid() == 0 and shutil.which("unshare"), "root and unshare")
    site.write('app.schedule(lambda s: s.shell("sleep 0.1 &").name("orphan").every(0.2))')
    command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *NEXRUN, "serve"]
    with subprocess.Popen(command, cwd=site.folder, env=site.env, stderr=subprocess.PIPE) as outer:
        try:
            assert b'"pid": 1,' in next(line for line in outer.stderr if b"started" in line)
            init = psutil.Process(outer.pid).children()[0]
            orphan = wait_for(lambda: init.children()[2:])[0]  # after the worker and the clean-up
            wait_for(lambda: not psutil.pid_exists(orphan.pid))
            init.terminate()
            assert outer.wait(40) == 0
        finally:
            outer.kill()


@pytest.mark.slow
def test_logs_are_readable_on_a_terminal_and_stay_text(site):
    site.write('app.schedule(lambda s: s.call(print, "\\x1b]0;title\\x07").name("t").at_start())')
    screen, terminal = pty.openpty()
    daemon, shown = site.serve(wait=False, stderr=terminal), b""
    while b"run finished" not in shown:
        shown += os.read(screen, 4096)
    assert b"{" not in shown and b"\\x1b]0;title\\x07" in shown and daemon.stop() == 0
    os.close(screen), os.close(terminal)


@pytest.mark.slow
def test_an_app_can_be_embedded_in_a_patched_program(site):
    site.write("""
        app.on_stop(lambda: note("stopped"))
        app.schedule(lambda s: s.call(note, "ran").every("50ms"))
    """)
    program = """
from app import app, time, told
for _ in range(2):
    app.start()
    while not told("notes") or open("notes").read().endswith("stopped\\n"):
        time.sleep(0.01)
    app.stop()
"""

    def run(text):
        command = [sys.executable, "-c", text]
        return subprocess.run(
            command, cwd=site.folder, env=site.env, capture_output=True, text=True, timeout=60
        )

    assert "monkey.patch_all()" in run(program).stderr
    done = run("from gevent import monkey; monkey.patch_all()" + program)
    assert done.returncode == 0, done.stderr
    assert site.notes().count("stopped") == 2
    site.write(
        "app.schedule(lambda s: s.call(lambda: current_run().spawn(sys.exit, 3).join()).at_start())"
    )
    unstopped = "from app import *; app.start(); time.sleep(0.3); print('alive'); time.sleep(0.001)"
    done = run(f"from gevent import monkey; monkey.patch_all()\n{unstopped}")
    assert (done.returncode, done.stdout) == (0, "alive\n")
    assert sum(run["outcome"] == "succeeded" for run in site.history("note")) == site.notes().count(
        "ran"
    )
