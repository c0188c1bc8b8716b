"""The same timer workloads on each library."""

import random
import time

from benchmarks.contestants import percentile, resident_bytes

COUNT = 100_000


def library(name):
    """Its `set(delay, fn, *args)`, `clear(handle)` and `run(seconds)`, and its unit of delay."""
    if name in ("asyncio", "uvloop"):
        import asyncio

        loop = __import__(name).new_event_loop()
        handle = type(loop.call_later(9, int))
        return (
            loop.call_later,
            handle.cancel,
            lambda s: loop.run_until_complete(asyncio.sleep(s)),
            0.001,
        )
    from gevent import monkey

    monkey.patch_all()
    import gevent

    if name == "nexrun":
        from nexrun import after, clear

        return after, clear, gevent.sleep, 1
    if name == "gevent":
        return gevent.spawn_later, lambda job: job.kill(block=False), gevent.sleep, 0.001
    from datetime import UTC, datetime, timedelta

    from apscheduler.schedulers.gevent import GeventScheduler

    scheduler = GeventScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
    scheduler.start()

    def add(seconds, fn, *args):
        return scheduler.add_job(
            fn, "date", args, run_date=datetime.now(UTC) + timedelta(0, seconds)
        )

    return add, lambda job: job.remove(), gevent.sleep, 0.001


def precision(name):
    add, _, run, unit = library(name)
    rng, errors = random.Random(1), []

    def arm(due=None):
        if due is not None:
            errors.append((time.monotonic() - due) * 1e6)
        ms = rng.randint(5, 50)
        add(ms * unit, arm, time.monotonic() + ms / 1000)

    for _ in range(20):
        arm()
    cpu = time.process_time()
    run(4)
    return {
        "p99": float(percentile([abs(error) for error in errors], 99)),
        "early": sum(error < 0 for error in errors),
        "cpu": (time.process_time() - cpu) / 4 * 100,
    }


def _delays(low, high, unit, name):
    rng = random.Random(2)
    return [
        rng.randint(low, high) * unit for _ in range(COUNT // (10 if name == "APScheduler" else 1))
    ]


def set_and_clear(name):
    add, clear, run, unit = library(name)
    delays = _delays(10_000, 600_000, unit, name)
    cpu = time.process_time()
    for handle in [add(delay, int) for delay in delays]:
        clear(handle)
    run(0.001)
    return {"us": (time.process_time() - cpu) / len(delays) * 1e6}


def set_and_fire(name):
    add, _, run, unit = library(name)
    delays, fired = _delays(1, 1000, unit, name), 0

    def fire():
        nonlocal fired
        fired += 1

    cpu = time.process_time()
    for delay in delays:
        add(delay, fire)
    while fired < len(delays):
        run(0.1)
    return {"us": (time.process_time() - cpu) / len(delays) * 1e6}


def pending(name):
    add, _, _, unit = library(name)
    count = {"APScheduler": 20_000, "gevent": 100_000}.get(name, 1_000_000)
    rng, before = random.Random(3), resident_bytes()
    for _ in range(count):
        add(rng.randint(60_000, 86_400_000) * unit, int)
    return {"bytes": (resident_bytes() - before) / count}


def endless():
    add, clear, _, _ = library("nexrun")
    add(86_400_000, int)
    sizes = []
    for _ in range(10):
        for number in range(1_000_000):
            clear(add(1000 + number * 50, int))
        sizes.append(resident_bytes())
    return (sizes[-1] - sizes[0]) // 1024


def drift():
    _, _, run, _ = library("nexrun")
    from nexrun import tick

    start, offsets = time.monotonic(), []
    tick(10, lambda: offsets.append((time.monotonic() - start) % 0.01 * 1e6))
    run(10.005)
    return [len(offsets), percentile(offsets[:100], 50), percentile(offsets[-100:], 50)]
