"""Code that worked under cron works in the worker too, or fails at once and says what to do."""

import pytest

from tests.harness import is_gone, wait_for
from tests.receivers import titles


def test_multiprocessing_works_and_lets_other_runs_go_on(site):
    site.write("""
        import multiprocessing, subprocess
        from concurrent.futures import ProcessPoolExecutor

        def job():
            with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(2) as executor:
                assert pool.map(abs, [-1, -2]) == [1, 2]
                assert list(executor.map(bytes, [b"x" * 300_000] * 4)) == [b"x" * 300_000] * 4
                pool.apply(wait_until_told, ["notes"])
            child = multiprocessing.get_context("spawn").Process(target=sys.exit, args=(3,))
            child.start()
            while os.path.exists(f"/proc/{child.pid}"):
                time.sleep(0.02)
            child.join()
            assert child.exitcode == 3

        @app.on_start
        def share():
            global shared
            shared = multiprocessing.Pool(1)

        @app.schedule
        def tasks(s):
            s.call(job).at_start()
            s.call(note, "").every(0.5)
            s.call(lambda: shared.apply(int)).name("shared").at_start()
    """)
    daemon = site.serve()
    assert daemon.finished("job")["outcome"] == "succeeded"
    assert ".isolated()" in daemon.finished("shared")["reason"]
    assert daemon.stop() == 0


@pytest.mark.parametrize("where", ["", ".isolated()"])
@pytest.mark.slow
def test_a_child_that_is_terminated_as_it_starts_takes_the_signal_for_itself(site, where):
    site.write(f"""
        import signal

        def job():
            for _ in range(30):
                if not (pid := os.fork()):
                    time.sleep(600)
                os.kill(pid, signal.SIGTERM)
                assert os.waitpid(pid, 0)[1] == signal.SIGTERM

        app.schedule(lambda s: s.call(job).at_start(){where})
    """)
    daemon = site.serve()
    assert daemon.finished("job")["outcome"] == "succeeded" and not daemon.log("replaced")


@pytest.mark.slow
def test_an_alarm_is_refused_in_the_worker(site):
    site.write("""
        from signal import ITIMER_REAL, alarm, setitimer

        @app.schedule
        def tasks(s):
            s.call(alarm, 5).name("alarm").at_start()
            s.call(setitimer, ITIMER_REAL, 0.1).name("setitimer").at_start()
    """)
    reasons = [site.run("schedule:run", "alarm", code=1).stderr]
    daemon = site.serve()
    reasons += [daemon.finished(task)["reason"] for task in ("alarm", "setitimer")]
    assert all(".timeout()" in reason and ".isolated()" in reason for reason in reasons)


def test_work_in_a_shared_executor_belongs_to_the_run_that_submitted_it(site):
    site.write("""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)

        def job(wait):
            os.chdir("/" if wait else "/usr")
            pool.submit(lambda: print("for", current_run().task, os.getcwd())).result()
            wait and wait_until_told()

        @app.schedule
        def tasks(s):
            s.call(job, True).name("first").at_start()
            s.call(job, False).name("second").yearly()
    """)
    daemon = site.serve()
    daemon.wait_for_log("for first", task="first")
    assert site.run("schedule:run", "second").stdout == "for second /usr\n"


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.slow
def test_redirections_of_stdout_that_overlap_stay_apart(site, kind):
    pause = "await asyncio.sleep(0.01)" if kind == "async def" else "time.sleep(0.01)"
    site.write(f"""
        import asyncio, contextlib, io
        steps = []

        {kind} job(name, enter_at, leave_at):
            while len(steps) != enter_at: {pause}
            with contextlib.redirect_stdout(io.StringIO()) as mine:
                steps.append(name)
                while len(steps) != leave_at: {pause}
                print(name, end="")
            steps.append(name)
            print("after", mine.getvalue())

        @app.schedule
        def tasks(s):
            s.call(job, "a", 0, 2).name("a").at_start()
            s.call(job, "b", 1, 3).name("b").at_start()
            s.call(print, "later").name("later").yearly()
    """)
    daemon = site.serve()
    daemon.wait_for_log("after a", task="a"), daemon.wait_for_log("after b", task="b")
    assert site.run("schedule:run", "later").stdout == "later\n"


@pytest.mark.parametrize("where", ["", ".isolated()"])
@pytest.mark.slow
def test_the_apps_log_handlers_miss_nothing_and_the_console_has_it_once(site, where):
    site.write(f"""
        import logging.config

        class Mail(logging.Handler):
            def emit(self, record):
                note(f"{{record.getMessage()}}: {{record.exc_info[1]!r}}")

        logging.config.dictConfig({{
            "version": 1,
            "handlers": {{
                "console": {{"class": "logging.StreamHandler"}},
                "mail": {{"()": Mail, "level": "ERROR"}},
            }},
            "root": {{"handlers": ["console", "mail"]}},
            "loggers": {{"apart": {{"handlers": ["console"], "propagate": False}}}},
        }})

        def job():
            logging.getLogger("apart").error("first")
            logging.getLogger("usual").warning("second")
            raise KeyError("third")

        after(1, lambda: 1 / 0)
        app.schedule(lambda s: s.call(job).at_start(){where})
    """)
    daemon = site.serve()
    daemon.finished("job")
    output = site.json("schedule:logs", "job")["output"]
    assert output == "[error] first logger='apart'\n[warning] second logger='usual'\n"
    lines = daemon.text().splitlines()
    assert [sum(word in line for line in lines) for word in ("first", "raise Key")] == [1, 1]
    assert sorted(site.wait_for_notes(2)) == [
        "task 'job' failed: KeyError('third')",
        "timer failed: ZeroDivisionError('division by zero')",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["", ".isolated()"])
@pytest.mark.parametrize("force", [False, True])
def test_a_job_may_set_up_logging_itself(site, where, force):
    site.write(f"""
        import logging

        def main():
            logging.basicConfig(filename="job.log", format="%(message)s", force={force})
            logging.warning("hello")

        app.schedule(lambda s: s.call(main).yearly(){where})
    """)
    assert "[warning] hello" in site.run("schedule:run", "main").stderr
    assert site.notes("job.log") == ["hello"]


@pytest.mark.slow
def test_a_coroutine_that_blocks_the_others_is_a_hold(site, listen):
    alerts = listen()
    site.setup = "from nexrun.scheduler import dispatcher; dispatcher.LONG_HOLD_SECONDS = 4"
    site.write(
        """
        import asyncio

        async def blocker():
            await asyncio.sleep(0.01)
            wait_until_told()

        async def innocent():
            await asyncio.sleep(0.05)

        async def often():
            note(os.getpid())

        @app.schedule
        def tasks(s):
            s.call(blocker).at_start(), s.call(innocent).at_start().timeout(2)
            s.call(often).every(0.2), s.call(note, "", "plain").every(0.05)
        """,
        f'App(alerts="json://{alerts.address}")',
    )
    daemon = site.serve()
    first = daemon.worker
    warning = daemon.wait_for_log("the asyncio loop is held", task="blocker")
    assert "app.py:" in warning["at"] and "to_thread" in warning["hint"]
    site.more_notes("plain")
    wait_for(
        lambda: [hold["task"] for hold in site.json("status", code=None)["held"]] == ["blocker"]
    )
    assert wait_for(lambda: titles(alerts)) == ["blocker holds the worker"]
    daemon.wait_for_log("the worker was replaced")
    wait_for(lambda: str(daemon.worker) in site.notes())
    site.tell()
    outcomes = [daemon.finished(task)["outcome"] for task in ("blocker", "innocent")]
    assert outcomes == ["succeeded"] * 2
    wait_for(lambda: is_gone(first))


def test_no_signal_breaks_off_a_system_call_of_a_job_that_is_not_due(site):
    site.write("""
        import ctypes

        @app.schedule
        def tasks(s):
            with s.group().at_start().lock("in turn", wait=99):
                s.call(int).name("with a deadline").timeout(0.2)
                s.call(lambda: note(ctypes.CDLL(None).poll(None, 0, 700))).name("polls")
    """)
    daemon = site.serve()
    assert site.wait_for_notes() == ["0"]
    assert "app.py:" in daemon.wait_for_log("the loop is held", task="polls")["at"]


@pytest.mark.slow
def test_a_load_that_hangs_says_where(site):
    site.write("import threading\nthreading.Event().wait(600)")
    line = len((site.folder / "app.py").read_text().splitlines())
    warning = site.serve(wait=False).wait_for_log("the app is still loading after")
    assert warning["at"].endswith(f"app.py:{line}") and ".wait(600)" in warning["stack"]
