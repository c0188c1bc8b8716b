"""The same scheduling workloads on each scheduler. nexrun's apps call `observe` too."""

import gc
import os
import tempfile
import time
from datetime import UTC, datetime

from benchmarks.contestants import cpu_seconds, percentile, resident_bytes

starts = []


def job():
    starts.append(time.time())


def observe(period, bursts, warm_up=1, other_pids=()):
    """CPU and lateness over whole periods. Each begins a little before its slot.

    CPU and memory are summed over this process and the others.
    """
    pids = (os.getpid(), *other_pids)
    margin = min(period / 4, 2.5)
    slot = (time.time() + margin) // period * period + period * (1 + warm_up)
    time.sleep(slot - margin - time.time())
    starts.clear()
    cpu = sum(map(cpu_seconds, pids))
    time.sleep(slot + bursts * period - margin - time.time())
    cpu, runs = sum(map(cpu_seconds, pids)) - cpu, len(starts)
    late = [((start + margin) % period - margin) * 1000 for start in starts] or [0.0]
    return {
        "runs": runs,
        "cpu": cpu / runs * 1e6,
        "memory": sum(map(resident_bytes, pids)) / 2**20,
        "median": percentile(late, 50),
        "p99": percentile(late, 99),
    }


def _apscheduler(stored=False):
    from gevent import monkey

    monkey.patch_all()
    from apscheduler.schedulers.gevent import GeventScheduler

    scheduler = GeventScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
    if stored:
        from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
        from sqlalchemy import create_engine, event

        engine = create_engine(f"sqlite:///{tempfile.mkdtemp()}/jobs.db")
        quickest = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
        event.listen(engine, "connect", lambda made, _: made.executescript(quickest))
        scheduler.add_jobstore(SQLAlchemyJobStore(engine=engine))
    return scheduler


def apscheduler_runs(count, period, bursts, stored=False, cron=False):
    scheduler = _apscheduler(stored)
    scheduler.start(paused=True)
    epoch = datetime.fromtimestamp(0, UTC)
    when = {"trigger": "interval", "seconds": period, "start_date": epoch}
    when = {"trigger": "cron", "second": f"*/{period}"} if cron else when
    for number in range(count):
        scheduler.add_job(job, id=f"task-{number}", **when)
    first = datetime.fromtimestamp((time.time() + count / 1000) // period * period + period, UTC)
    for added in scheduler.get_jobs() if stored else ():
        added.modify(next_run_time=first)  # adding took long enough to straddle a slot
    scheduler.resume()
    time.sleep(max(0, first.timestamp() - 3 - time.time()) if stored else 0)
    return observe(period, bursts, warm_up=int(not stored))


def _definer(name):
    if name == "nexrun":
        from nexrun import App

        app = App(timezone="UTC")
        return lambda lines: app.schedule(
            lambda s: _each(lines, lambda n, line: s.call(job).name(n).cron(line))
        )
    if name == "APScheduler":
        from apscheduler.triggers.cron import CronTrigger

        scheduler = _apscheduler()
        scheduler.start(paused=True)

        def add(name, line):
            scheduler.add_job(job, CronTrigger.from_crontab(line, UTC), id=name)
    elif name == "Celery beat":
        from celery import Celery
        from celery.beat import Scheduler
        from celery.schedules import crontab

        beat = Scheduler(Celery(broker="memory://"), lazy=True)

        def add(name, line):
            beat.add(name=name, task="job", schedule=crontab.from_string(line))
    else:
        from huey import MemoryHuey, crontab

        huey = MemoryHuey()

        def add(name, line):
            huey.periodic_task(crontab(*line.split()), name=name)(job)

    return lambda lines: _each(lines, add)


def _each(lines, add):
    for number, line in enumerate(lines):
        add(f"task-{number}", line)


def define(name, count, distinct):
    define_all = _definer(name)
    lines = [
        f"{n % 60} {n // 60 % 24} {n // 1440 % 28 + 1} {n // 40320 + 1} *"
        if distinct
        else "30 2 * * *"
        for n in range(count)
    ]
    gc.collect()
    memory, cpu = resident_bytes(), time.process_time()
    define_all(lines)
    cpu = time.process_time() - cpu
    return {"us": cpu / count * 1e6, "bytes": (resident_bytes() - memory) / count}
