"""A run that has ended is gone: its memory, its locks, its processes and its threads."""

import psutil
import pytest

from tests.harness import is_gone, wait_for

HOLDERS = """
import asyncio, sqlite3, traceback, weakref

class Held:
    def __init__(self, cyclic):
        self.me = self if cyclic else None
        weakref.finalize(self, note, current_run().task, "freed")

def fails(cyclic=False, seconds=0):
    held = Held(cyclic)
    time.sleep(seconds)
    sys._getframe().f_locals  # as Sentry does
    raise ValueError

def succeeds(seconds=0):
    held = Held(True)
    time.sleep(seconds)

def wraps_error():
    try: fails()
    except ValueError as error: raise ExceptionGroup("both", [error]) from None

async def fails_async():
    held = Held(True)
    await asyncio.sleep(0.01)
    raise ValueError

async def sleeps_async():
    held = Held(True)
    await asyncio.sleep(600)
"""


@pytest.mark.slow
def test_what_a_run_held_is_freed_when_it_ends(site):
    site.write(f"""{HOLDERS}
app.on_event(lambda event: None)
show = lambda run: note("".join(traceback.format_exception(run.error)).count("in fails"))

@app.schedule
def tasks(s):
    s.call(int).name("busy").every("20ms")
    with s.group().at_start():
        s.call(fails).name("local").on_failure(show)
        s.call(fails, True).name("cycle")
        s.call(fails, True, 0.3).name("old cycle")
        s.call(fails, True).name("waits to retry").retry(1, backoff="1h")
        s.call(fails, True, 600).name("cut").timeout(0.1)
        s.call(succeeds).name("success")
        s.call(succeeds, 0.3).name("old success")
        s.call(wraps_error), s.call(fails_async), s.call(sleeps_async).timeout(0.1)
""")
    site.serve()
    assert len(set(site.wait_for_notes(10, "freed"))) == 10 and site.notes() == ["1"]


def test_a_failed_attempts_write_lock_is_free_for_its_retry_and_its_hooks(site):
    site.write("""
        import sqlite3

        def write(fail=True):
            db = sqlite3.connect("shop.db", timeout=0)
            db.execute("BEGIN IMMEDIATE")
            note(current_run().attempt)
            assert not fail

        app.schedule(
            lambda s: s.call(write).at_start().retry(1, backoff=0).on_failure(lambda: write(False))
        )
    """)
    site.serve().finished("write")
    assert site.notes() == ["1", "2", "2"]


def test_clearing_a_traceback_does_not_close_a_generator_that_is_in_it(site):
    site.write("""
        def errors():
            while True:
                try: 1 / 0
                except ZeroDivisionError as error: yield error

        source = errors()
        def job(): raise next(source)
        app.schedule(lambda s: s.call(job).at_start().retry(2, backoff=0))
    """)
    done = site.serve().finished("job")
    assert (done["attempt"], done["reason"]) == (3, "ZeroDivisionError: division by zero")


@pytest.mark.slow
def test_processes_of_a_cut_attempt_are_killed_and_no_others(site):
    site.write("""
        import asyncio, multiprocessing, signal, subprocess
        from concurrent.futures import ProcessPoolExecutor
        LINE = "sh -c 'trap \\"\\" TERM; echo $$ >>notes; exec sleep 600'"

        def sleeper():
            note(os.getpid())
            time.sleep(600)

        def process(method):
            child = multiprocessing.get_context(method).Process(target=sleeper)
            child.start(), child.join()

        def pool():
            with ProcessPoolExecutor(1) as executor:
                executor.submit(sleeper).result()

        def unclosed_pool():
            multiprocessing.Pool(2).apply(sleeper)

        def cleans_up():
            try: subprocess.run(LINE, shell=True)
            finally: note(subprocess.run(["sleep", "0.1"]).returncode, "clean-up")

        async def awaited():
            await (await asyncio.create_subprocess_shell(LINE)).wait()

        @app.schedule
        def tasks(s):
            s.call(os.system, "sleep 600 & echo $! >>others").name("other").at_start()
            with s.group().at_start().description("cut"):
                s.call(subprocess.run, f"{LINE} | cat", shell=True).name("pipe")
                s.call(lambda: (os.system(f"setsid {LINE} &"), time.sleep(600))).name("detached")
                s.call(process, "fork").name("fork"), s.call(process, "spawn").name("spawn")
                s.call(pool), s.call(awaited), s.call(unclosed_pool), s.call(cleans_up)
    """)
    daemon = site.serve()
    pids, (other,) = site.wait_for_notes(8), site.wait_for_notes(1, "others")
    for task in (
        "pipe",
        "detached",
        "fork",
        "spawn",
        "pool",
        "awaited",
        "unclosed_pool",
        "cleans_up",
    ):
        site.run("schedule:kill", task)
        assert daemon.finished(task)["outcome"] == "cancelled"
    wait_for(lambda: all(map(is_gone, pids)))
    assert not is_gone(other) and not daemon.log("replaced") and site.notes("clean-up") == ["0"]
    helpers = psutil.Process(daemon.worker).children()
    assert all("resource_tracker" in " ".join(one.cmdline()) for one in helpers)
    assert daemon.stop() == 0 and not daemon.log("the worker is killed")


OVERLAP = """
import asyncio, multiprocessing.pool, threading
from concurrent.futures import ThreadPoolExecutor
shared = ThreadPoolExecutor(2)

def work(seconds=600):
    note("+")
    try: time.sleep(seconds)
    finally: note("-")

async def to_thread(): await asyncio.to_thread(work)
def shared_pool(): shared.submit(work).result()
def thread(): threading.Thread(target=work, args=[0.4], daemon=True).start(), time.sleep(600)
def joined(): (one := threading.Thread(target=work, args=[0.4])).start(), one.join()
def dummy_pool(): multiprocessing.pool.ThreadPool(1).map(work, [0.4] * 9, chunksize=1)

def own_pool():
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(work, [600] * 9))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["to_thread", "shared_pool", "own_pool", "thread", "joined", "dummy_pool"]
)
def test_work_in_threads_does_not_outlive_its_runs_locks(site, job):
    site.write(f"""{OVERLAP}
app.schedule(lambda s: s.call({job}).every("50ms").timeout("100ms").without_overlapping())
""")
    daemon = site.serve()
    assert site.wait_for_notes(8)[:8] == ["+", "-"] * 4
    assert not daemon.log("replaced")


@pytest.mark.slow
def test_a_thread_that_never_ends_keeps_the_locks_until_its_worker_is_replaced(site):
    site.write("""
        import threading

        def forever():
            while True:
                note(os.getpid())
                time.sleep(0.05)

        def job():
            threading.Thread(target=forever).start()
            time.sleep(600)

        @app.schedule
        def tasks(s):
            cut = s.call(job).at_start().timeout(0.2).lock("l")
            cut.on_failure(lambda run: note(run.outcome, "hooks"))
            s.call(lambda: note(os.getpid(), "next")).name("next").every(0.2).lock("l").when(
                lambda: told("notes")
            )
            s.call(wait_until_told).at_start()
    """)
    daemon = site.serve()
    first = daemon.worker
    daemon.wait_for_log("the worker is replaced, since threads of run")
    daemon.wait_for_log("the worker was replaced")
    assert site.notes("next") == []
    site.tell()
    assert daemon.finished("wait_until_told")["outcome"] == "succeeded"
    assert daemon.finished("job")["outcome"] == "timed_out" and is_gone(first)
    assert site.wait_for_notes(1, "next")[0] == str(daemon.worker)
    assert site.notes("hooks") == ["timed_out"]


@pytest.mark.slow
@pytest.mark.parametrize("daemon", [True, False])
def test_a_hook_that_leaves_a_thread_does_not_get_its_job_run_again(site, daemon):
    site.write("""
        import threading
        hook = lambda: (threading.Thread(target=time.sleep, args=[600]).start(), time.sleep(600))
        app.schedule(lambda s: s.call(note, 1).name("job").yearly().timeout(1).retry(1).after(hook))
    """)
    daemon and site.serve()
    site.run("schedule:run", "job")
    assert site.notes() == ["1"]


@pytest.mark.slow
def test_abandoned_code_with_a_lock_hangs_no_other_task_for_good(site):
    site.write("""
        import threading
        lock = threading.Lock()

        def stubborn():
            with lock:
                note("", "locked")
                while True:
                    try: time.sleep(600)
                    except BaseException: pass

        def other():
            with lock: pass

        @app.schedule
        def tasks(s):
            s.call(stubborn).at_start().timeout(0.1)
            s.call(other).every(0.2).without_overlapping().when(lambda: told("locked"))
            s.call(lambda: threading.Event().wait(12)).name("innocent").at_start()
    """)
    daemon = site.serve()
    first = daemon.worker
    failed = daemon.wait_for_log("run finished", task="other", outcome="failed")
    assert "a lock that abandoned code may hold" in failed["reason"]
    daemon.wait_for_log("run finished", task="other", outcome="succeeded")
    assert daemon.finished("innocent")["outcome"] == "succeeded"
    wait_for(lambda: is_gone(first))


def test_runs_get_many_files_and_the_programs_they_start_the_original_limit(site):
    site.write("""
        import socket, subprocess
        LINE = "ulimit -Sn >>limits"

        def job():
            pairs = [socket.socketpair() for _ in range(600)]
            subprocess.run(LINE, shell=True), os.system(LINE)

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.call(job), s.shell(LINE), s.call(os.system, LINE).isolated()
    """)
    limit = psutil.RLIMIT_NOFILE
    daemon = site.serve(preexec_fn=lambda: psutil.Process().rlimit(limit, (1024, 4096)))
    assert daemon.finished("job")["outcome"] == "succeeded"
    assert site.wait_for_notes(4, "limits") == ["1024"] * 4
