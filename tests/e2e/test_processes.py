"""Shell and isolated runs."""

import psutil
import pytest

from tests.harness import is_gone, wait_for


@pytest.mark.slow
def test_shell_runs_report_exit_codes_signals_and_output(site):
    site.write(r"""
        env = {"WORD": "hi"}

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.shell("echo $WORD | tr a-z A-Z; pwd >&2", cwd="/usr", env=env).name("ok")
                s.shell(["echo", "$HOME; true"]).name("list")
                s.shell("printf 'a\\377b\\0'; exit 3").name("code")
                s.shell("kill -SEGV $$").name("signal")
                s.shell(["no-such-program"], env={"PATH": "/usr/bin"}).name("absent")
                s.shell("yes | head -c 1000000000").name("flood")
    """)
    daemon = site.serve()
    reasons = {
        name: daemon.finished(name).get("reason")
        for name in ("ok", "list", "code", "signal", "absent", "flood")
    }
    assert reasons == {
        "ok": None,
        "list": None,
        "flood": None,
        "code": "exit code 3",
        "signal": "killed by SIGSEGV (a segfault)",
        "absent": "it could not start: No such file or directory: no-such-program",
    }
    assert site.run("schedule:run", "code", code=3).stdout == "a\ufffdb\0"
    assert site.json("schedule:logs", "ok")["output"] == "HI\n/usr\n"
    assert site.json("schedule:logs", "list")["output"] == "$HOME; true\n"
    assert "999,936,000 characters left out" in site.json("schedule:logs", "flood")["output"]
    assert daemon.log("HI", task="ok")


@pytest.mark.slow
def test_isolated_runs_get_a_process_and_the_whole_of_current_run(site):
    (site.folder / "extra.py").write_text("def late(word): print(word)\n")
    site.write("""
        import ctypes, logging, extra
        tick(5, lambda: note(os.getpid(), "ticks"))

        async def work(word):
            run = current_run()
            app.cache.set("pid", os.getpid())
            print(word, run.id, run.task, run.attempt, run.deadline > run.scheduled_for)
            logging.getLogger("lib").warning("from logging")
            run.log.info("from structlog", level=80)
            time.sleep(0.05)

        class Busy(OSError): pass
        def fail(): raise Busy("try later")

        @app.command("pid")
        def pid(): print(app.cache.get("pid"))

        @app.schedule
        def tasks(s):
            with s.group().at_start().isolated():
                s.call(work, "hello").timeout(99)
                s.call(lambda: ctypes.string_at(0)).name("segfault")
                s.call(fail).retry(1, backoff=0, on=OSError)
                s.command("cache:clear --help").name("command")

        @app.on_start
        def more():
            app.schedule(lambda s: s.call(extra.late, "added").name("late").at_start().isolated())
    """)
    daemon = site.serve()
    done = daemon.finished("work")
    assert done["outcome"] == "succeeded"
    assert daemon.log(f"hello {done['run']} work 1 True")
    assert daemon.log("from logging", level="warning", task="work", run=done["run"])
    assert daemon.log("from structlog", level_=80, task="work")
    assert int(site.run("pid").stdout) != daemon.worker
    assert "SIGSEGV" in daemon.finished("segfault")["reason"]
    failed = daemon.finished("fail")
    assert (failed["attempt"], failed["reason"]) == (2, "Busy: try later")
    assert "in fail" in failed["exception"]
    assert (
        daemon.finished("command")["outcome"] == daemon.finished("late")["outcome"] == "succeeded"
    )
    assert set(site.notes("ticks")) == {str(daemon.worker)}


def test_what_a_child_cannot_rebuild_is_refused(site):
    site.write("""
        @app.on_start
        def more():
            app.schedule(lambda s: s.call(lambda: 1).name("closure").daily().isolated())
    """)
    assert "cannot rebuild" in site.refuses("serve")


FAMILY = """
import signal, subprocess

def parent():
    note(os.getpid())
    note(subprocess.Popen(["sleep", "600"]).pid)
    note(subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sum(range(10**18)) if DEADLINE else time.sleep(600)

@app.schedule
def tasks(s):
    with s.group().at_start().timeout(DEADLINE or 600):
        s.call(parent).isolated()
        s.call(parent).name("forked").isolated(preload=True)
        s.shell("timeout 700 sh -c 'echo $$ >>notes; exec sleep 600'").name("own group")
        s.shell("(setsid env -i sh -c 'echo $$ >>notes; exec sleep 600' &); sleep 600")
        s.shell("trap '' TERM; echo $$ >>notes; sleep 600 & echo $! >>notes; wait").name("shell")
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["deadline", "stop", "kill -9"])
def test_no_child_or_grandchild_is_left(site, end):
    site.write(f"DEADLINE = {5 if end == 'deadline' else 0}\n{FAMILY}")
    daemon = site.serve("--stop-timeout", "0")
    pids = site.wait_for_notes(10)
    if end == "deadline":
        daemon.wait_for_log("run finished", 5, outcome="timed_out")
    elif end == "stop":
        assert daemon.stop() == 0
        assert [run["outcome"] for run in site.history()] == ["interrupted"] * 5
    else:
        daemon.kill()
    wait_for(lambda: all(map(is_gone, pids)))
    if daemon.process.poll() is None:  # and no zombie
        wait_for(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids))


def test_what_a_successful_run_leaves_lives_until_the_daemon_ends(site):
    site.write("""
        @app.schedule
        def tasks(s):
            s.shell("setsid sleep 600 & echo $! >>notes").name("leaves").at_start()
            s.shell("sleep 600").name("cut").every("100ms").timeout("50ms")
    """)
    daemon = site.serve()
    daemon.finished("leaves"), daemon.finished("cut", 3)
    (pid,) = site.wait_for_notes()
    assert not is_gone(pid)
    daemon.kill()
    wait_for(lambda: is_gone(pid))


@pytest.mark.slow
def test_a_process_that_a_job_forks_runs_none_of_the_daemons_work(site):
    site.write("""
        import multiprocessing, subprocess
        tick(5, lambda: note(os.getpid()))

        def sleeper():
            while True:
                note(os.getpid())
                time.sleep(0.005)

        def forks():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(0.3,))
            child.start()
            child.join()
            assert child.exitcode == 0
            assert subprocess.run(["echo", "x"], capture_output=True).stdout == b"x\\n"

        @app.schedule
        def tasks(s):
            s.call(sleeper).at_start()
            s.call(forks).at_start()
            s.call(lambda: note(os.getpid())).name("often").every("20ms")
    """)
    daemon = site.serve()
    assert daemon.finished("forks")["outcome"] == "succeeded"
    site.wait_for_notes(len(site.notes()) + 20)
    assert set(site.notes()) == {str(daemon.worker)}


def test_child_processes_are_limited(site):
    site.write(
        """
        @app.schedule
        def tasks(s):
            for n in range(6):
                s.shell("echo + >>notes; sleep 0.1; echo - >>notes").name(f"t{n}").at_start()
        """,
        app="App(max_processes=2)",
    )
    site.serve()
    notes = site.wait_for_notes(12)
    assert max(notes[:n].count("+") - notes[:n].count("-") for n in range(12)) <= 2


@pytest.mark.slow
def test_shell_and_isolated_runs_are_told_which_run_they_are(site):
    site.write("""
        LINE = "echo $NEXRUN_TASK $NEXRUN_RUN_ID $NEXRUN_ATTEMPT $NEXRUN_SCHEDULED_FOR"
        LINE += "; test $NEXRUN_ATTEMPT = 2"

        @app.schedule
        def tasks(s):
            with s.group().yearly().timezone("Asia/Tokyo").retry(1, backoff=0):
                s.shell(LINE).name("shell")
                s.call(lambda: sys.exit(os.system(LINE))).name("isolated").isolated()
    """)
    site.serve()
    for id, task in enumerate(("shell", "isolated"), 1):
        lines = site.run("schedule:run", task, "--for", "2027-03-01 02:00").stdout.splitlines()
        assert lines == [f"{task} {id} {n} 2027-03-01T02:00:00+09:00" for n in (1, 2)]
