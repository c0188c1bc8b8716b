import json
import random
import subprocess
import sys
import tracemalloc

import pytest

from nexrun import after, clear, tick, timers
from nexrun.timers.user_timers import Timers
from nexrun.timers.virtual import VirtualClock


@pytest.fixture
def clock():
    clock = VirtualClock(0)
    real = timers.use(Timers(lambda: clock, clock.monotonic))
    yield clock
    timers.use(real)


@pytest.mark.parametrize(
    "ms", [0, -1, 0.5, float("nan"), float("inf"), "5", True, None, 86_400_001]
)
@pytest.mark.parametrize("timer", [after, tick])
def test_a_bad_delay_raises_at_the_call(clock, timer, ms):
    with pytest.raises((TypeError, ValueError), match="from 1 to 86,400,000"):
        timer(ms, print)
    assert timers.ids() == []


def test_messages_name_the_mend(clock):
    with pytest.raises(ValueError, match=r"\.once_at\(\)"):
        after(86_400_001, print)
    with pytest.raises(TypeError, match="not callable"):
        tick(5, "print")


@pytest.mark.parametrize("seed", range(6))
def test_timers_fire_in_order_once_and_never_early(clock, seed):
    rng, due, fired = random.Random(seed), {}, []

    def add():
        ms = rng.choice([rng.randint(1, 20), rng.randint(1, 3000), rng.randint(1, 86_400_000)])
        box = []
        box.append(after(ms, fire, box))
        due[box[0]] = clock.monotonic() + ms * 0.001

    def fire(box):
        fired.append((due.pop(box[0]), box[0]))
        assert 0 <= clock.monotonic() - fired[-1][0] < 0.0011
        if rng.random() < 0.3:
            add()

    for _ in range(40):
        for _ in range(rng.choice([1, 600])):
            add()
        for id in rng.sample(sorted(due), len(due) // 5):
            assert clear(id)
            del due[id]
        clock.advance(rng.choice([0.001, 0.1, 40]))
    clock.advance(30 * 86_400)
    assert fired == sorted(fired) and len(fired) > 1000
    assert not due and timers.stats()["pending"] == 0


def test_ties_fire_in_the_order_set(clock):
    fired = []
    ids = [after(100, fired.append, number) for number in range(5000)]
    clock.advance(1)
    assert fired == list(range(5000)) and ids == sorted(set(ids))


def test_clear_is_false_for_unknown_finished_and_cleared_timers(clock):
    answers = []
    finished = after(1, lambda: answers.append(clear(finished)))
    cleared = after(1, answers.append, "never")
    assert clear(cleared) and not clear(cleared) and not clear(999)
    tick(1, lambda id: answers.append(clear(id)))
    clock.advance(1)
    assert answers == [False, True]


def test_a_callback_can_clear_a_timer_that_is_due_with_it(clock):
    fired = []
    after(5, lambda: fired.append(clear(second)))
    second = after(5, fired.append, "second")
    clock.advance(1)
    assert fired == [True]


def test_tick_passes_its_id_unless_there_are_no_parameters(clock):
    calls = []
    first = tick(10, lambda id, queue: calls.append((id, queue)), "outbox")
    tick(10, lambda: calls.append("bare"))
    clock.advance(0.01)
    assert calls == [(first, "outbox"), "bare"]


def test_a_tick_keeps_its_grid_and_collapses_a_stall(clock):
    times = []
    tick(100, lambda: times.append(clock.wall()))
    clock.advance(0.2)
    clock.stall(0.55)
    clock.advance(0.2)
    assert times == [100, 200, 750, 800, 900]


def test_a_waiting_tick_delays_no_other_and_never_overlaps_itself(clock):
    slow, quick = [], []

    def wait():
        slow.append(clock.wall())
        clock.sleep(0.35 if len(slow) == 1 else 0)

    tick(100, wait)
    tick(100, lambda: quick.append(clock.wall()))
    clock.advance(0.61)
    assert slow == [100, 450, 500, 600]
    assert quick == [100, 200, 300, 400, 500, 600]


def test_a_callback_that_raises_is_logged_and_its_tick_goes_on(clock, capfd):
    id = tick(10, lambda: sys.exit("boom"))
    clock.advance(0.035)
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert [line["timer"] for line in lines] == [id] * 3
    assert "SystemExit: boom" in lines[0]["exception"]


def test_inspection_sees_only_users_timers(clock):
    clock.call_later(5, print)
    once, ticking = after(1500, print), tick(200, lambda: None)
    clock.advance(0.5)
    assert timers.ids() == [once, ticking] and timers.exists(once)
    assert timers.info(once)["due_in_ms"] == 1000 and timers.info(99) is None
    assert (timers.info(ticking)["interval_ms"], timers.info(ticking)["rounds"]) == (200, 2)
    assert timers.stats() == {"pending": 2, "created": 2}
    assert timers.clear_all() == 2 and not timers.exists(once)


def test_frozen_timers_count_from_the_thaw(clock):
    fired = []
    timers.registry.freeze()
    after(100, lambda: fired.append(clock.wall()))
    tick(300, lambda: fired.append(clock.wall()))
    clock.advance(5)
    timers.registry.thaw()
    clock.advance(0.65)
    assert fired == [5100, 5300, 5600]


def test_cleared_timers_are_let_go(clock):
    after(86_400_000, print)
    tracemalloc.start()
    for number in range(150_000):
        clear(after(1000 + number * 100, print))
    kept = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert kept < 20_000


WITHOUT_TIMERFD = "from nexrun.system import libc; libc.LINUX = False"


@pytest.mark.parametrize(
    "patch", ["", "from gevent import monkey; monkey.patch_all()", WITHOUT_TIMERFD]
)
def test_timers_work_in_any_gevent_program_and_let_it_end(patch):
    program = f"""{patch}
import asyncio, time, gevent
from nexrun import after, clear, tick
start = time.monotonic()
async def later():
    await asyncio.sleep(0.001)
    print("async")
    done.set()
def ticked(id):
    print("tick", time.monotonic() - start >= 0.05)
    clear(id)
    clear(far)
far = after(86_400_000, print, "never")
tick(50, ticked)
gevent.wait()
done = gevent.event.Event()
after(1, later)
done.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"tick True\nasync\n", b"")


def test_importing_patches_and_starts_nothing():
    program = """
import os, sys, nexrun
assert "gevent" not in sys.modules
from nexrun import App, after
from gevent import monkey
assert not monkey.is_anything_patched() and len(os.listdir("/proc/self/task")) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_callback_that_is_always_due_again_lets_the_others_resume(clock):
    steps = []

    def poll():
        if len(steps) < 6:
            after(10, poll)
        clock.stall(0.012)
        steps.append("began")
        clock.sleep(0)
        steps.append("resumed")

    after(10, poll)
    clock.advance(1)
    assert "resumed" in steps[:3] and not timers.registry.waiting
