"""What a deadline guarantees, in a real daemon. benchmarks/deadlines.py times it."""

import re

import pytest

from tests.harness import is_gone, wait_for

RUNAWAYS = """
import asyncio, hashlib, re

def sleeps():
    time.sleep(600)

def spins():
    while True:
        pass

def regex():
    re.match(r"(a+)+$", "a" * 60 + "b")

def disarms_alarms():
    import signal
    signal.alarm(0)
    spins()

def stuck_in_c():
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 3_000_000)

def swallows_once():
    try:
        time.sleep(600)
    except BaseException:
        return "fine"

def child_spins():
    current_run().spawn(spins).join()

async def async_sleeps():
    await asyncio.sleep(600)

async def async_spins():
    await asyncio.sleep(0)
    spins()

async def async_blocks():
    time.sleep(600)

def cleaned_up(fn):
    def work():
        try:
            return fn()
        finally:
            note(fn.__name__)
    async def async_work():
        try:
            await fn()
        finally:
            await asyncio.sleep(0.01)
            note(fn.__name__)
    return async_work if asyncio.iscoroutinefunction(fn) else work
"""


def test_every_kind_of_runaway_is_timed_out_and_runs_its_finally(site):
    kinds = [
        *("sleeps", "spins", "regex", "disarms_alarms", "stuck_in_c", "swallows_once"),
        *("child_spins", "async_sleeps", "async_spins", "async_blocks"),
    ]
    site.write(
        RUNAWAYS
        + f"""
@app.schedule
def tasks(s):
    for kind in {kinds}:
        s.call(cleaned_up(globals()[kind])).name(kind).at_start().timeout(0.3).lock("one", wait=99)
"""
    )
    daemon = site.serve()
    assert {kind: daemon.finished(kind)["outcome"] for kind in kinds} == dict.fromkeys(
        kinds, "timed_out"
    )
    assert sorted(site.notes()) == sorted(kinds)
    assert "in spins" in daemon.finished("spins")["exception"]
    held = daemon.wait_for_log("the loop is held", task="spins")
    assert held["at"].startswith(f"{site.folder}/app.py:") and ".isolated()" in held["hint"]


STUBBORN = """
import asyncio

def hangs_in_finally():
    try: time.sleep(600)
    finally: time.sleep(600)

def spins_in_finally():
    try: time.sleep(600)
    finally:
        while True: pass

def swallows_sleeping():
    while True:
        try: note(1); time.sleep(0.05)
        except BaseException: pass

def swallows_spinning():
    while True:
        try:
            while True: int()
        except BaseException: pass

async def swallows_async():
    while True:
        try: note(1); await asyncio.sleep(0.05)
        except BaseException: pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", re.findall(r"def (\w+)", STUBBORN))
def test_code_that_will_not_end_is_ended_or_abandoned(site, kind):
    site.write(
        f"{STUBBORN}job = {kind}"
        + """
@app.schedule
def tasks(s):
    stubborn = s.call(job).name("job").at_start().timeout(0.3).lock("l")
    stubborn.on_failure(lambda: note("hook", "hooks"))
    s.call(int).name("next").every(0.2).lock("l")
"""
    )
    daemon = site.serve()
    assert daemon.finished("job")["outcome"] == "timed_out"
    assert bool(daemon.log("was abandoned")) == kind.startswith("swallows")
    notes, before = site.notes(), len(daemon.log(task="next", outcome="succeeded"))
    daemon.wait_for_log("run finished", before + 3, task="next", outcome="succeeded")
    assert site.notes() == notes and site.notes("hooks") == ["hook"]
    assert daemon.stop() == 0 and site.notes() == notes


@pytest.mark.slow
def test_a_thousand_kills_leave_no_lock_held(site):
    site.write("""
        import logging, queue, threading
        logger = logging.getLogger("busy")
        logger.propagate = False
        logger.addHandler(handler := logging.FileHandler(os.devnull))
        lock, again, box = threading.Lock(), threading.RLock(), queue.Queue()

        def churn():
            while True:
                logger.warning("round")
                with lock, again:
                    box.put(sum(range(30)))
                box.get()

        def inspect():
            free = [l.acquire(blocking=False) for l in (lock, again, handler.lock, logging._lock)]
            note(f"{current_run().attempt} {all(free)}")

        @app.schedule
        def tasks(s):
            s.call(churn).at_start().timeout("1ms").retry(999, backoff=0).lock("l")
            s.call(inspect).at_start().lock("l", wait=99)
    """)
    daemon = site.serve("--log-level", "error", wait=False)
    ended = daemon.finished("churn")
    assert (ended["outcome"], ended["attempt"]) == ("timed_out", 1000)
    assert site.wait_for_notes() == ["1 True"]


@pytest.mark.slow
def test_a_timer_that_holds_the_loop_is_named_once(site):
    site.write("""
        def hog():
            end = time.monotonic() + 0.4
            while time.monotonic() < end:
                pass
            note(1)
        tick(10, hog)
    """)
    daemon = site.serve()
    site.wait_for_notes(3)
    assert [line["callback"] for line in daemon.log("the loop is held")] == ["hog"]


@pytest.mark.slow
def test_a_worker_stuck_in_c_past_the_deadline_is_replaced(site):
    site.write("""
        @app.schedule
        def tasks(s):
            s.call(sum, range(10**18)).name("stuck").at_start().timeout(0.1)
            s.call(int).name("other").every(0.2)
    """)
    daemon = site.serve()
    first = daemon.worker
    wait_for(lambda: "held" in site.run("status", code=None).stdout)
    assert "of 'stuck'" in site.run("status", code=1).stdout
    assert "of 'stuck' held the loop" in daemon.wait_for_log("the worker is killed")["event"]
    daemon.wait_for_log("the worker was replaced")
    assert is_gone(first)
    (run,) = wait_for(lambda: [r for r in site.history("stuck") if r["outcome"] == "timed_out"])
    assert "past its deadline" in run["reason"]
    wait_for(lambda: site.history("other")[-1]["outcome"] == "succeeded")
