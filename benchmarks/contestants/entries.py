"""The same delayed jobs on each library: stored by this process, and run by another.

Every commit is synced. Each contestant gives `one(due, count)` and `many(dues, count)`.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

POLL_SECONDS = 0.01
FAR_SECONDS = 86400
late = []


def job(due, count):
    """The last of `count` reports how late each began."""
    late.append(time.time() - due)
    if len(late) == count:
        Path("draft").write_text(json.dumps(late))
        late.clear()
        os.rename("draft", "late")


def moment(due):
    return datetime.fromtimestamp(due, UTC)


@contextmanager
def process(*command):
    with subprocess.Popen([sys.executable, *command]) as child:
        try:
            time.sleep(2.5)
            yield
        finally:
            child.kill()


def consumer(function, *args):
    return process("-c", f"import {__name__} as m; m.{function.__name__}(*{args!r})")


@contextmanager
def nexrun(url, copies=100):
    from nexrun import Client

    Path("app.py").write_text(
        f"from nexrun import App\nfrom {__name__} import job\napp = App(max_runs={copies} + 900)\n"
        f"app.schedule(lambda s: s.call(job).name('job').on_demand().max_copies({copies}))"
    )
    client = Client()
    with process("-m", "nexrun", "serve", "--log-level", "warning", "--ledger", url or "sqlite"):
        yield (
            lambda due, count: client.schedule("job", args=[due, count], at=moment(due)),
            lambda dues, count: client.schedule_many(
                "job", [{"args": [due, count], "at": moment(due)} for due in dues]
            ),
        )


def nexrun_wide(url):
    return nexrun(url, 3000)


def _apscheduler():
    from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
    from apscheduler.schedulers.background import BackgroundScheduler
    from sqlalchemy import create_engine, event

    engine = create_engine("sqlite:///jobs.db")
    synced = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"
    event.listen(engine, "connect", lambda made, _: made.executescript(synced))
    scheduler = BackgroundScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
    scheduler.add_jobstore(SQLAlchemyJobStore(engine=engine))
    return scheduler


def run_apscheduler():
    (scheduler := _apscheduler()).start()
    while True:
        time.sleep(POLL_SECONDS)
        scheduler.wakeup()


@contextmanager
def apscheduler(_):
    (scheduler := _apscheduler()).start(paused=True)

    def one(due, count):
        scheduler.add_job(job, "date", [due, count], run_date=moment(due))

    with consumer(run_apscheduler):
        yield one, lambda dues, count: [one(due, count) for due in dues]


def _huey():
    from huey import SqliteHuey

    huey = SqliteHuey(filename="huey.db", fsync=True, results=False)
    return huey, huey.task()(job)


def run_huey():
    from huey import consumer

    class Scheduler(consumer.Scheduler):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.interval = POLL_SECONDS  # it allows no less than a second

    consumer.Consumer.scheduler_class = Scheduler
    delays = {"initial_delay": POLL_SECONDS, "max_delay": POLL_SECONDS}
    _huey()[0].create_consumer(periodic=False, **delays).run()


@contextmanager
def huey(_):
    task = _huey()[1]

    def one(due, count):
        task.schedule((due, count), eta=moment(due))

    with consumer(run_huey):
        yield one, lambda dues, count: [one(due, count) for due in dues]


async def _queries(url):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries

    return Queries(AsyncpgDriver(await asyncpg.connect(url)))


def run_pgqueuer(url):
    import uvloop
    from pgqueuer import QueueManager

    async def main():
        manager = QueueManager(await _queries(url))

        @manager.entrypoint("job")
        async def run(queued):
            job(*json.loads(queued.payload))

        await manager.run(batch_size=1000)

    uvloop.run(main())


@contextmanager
def pgqueuer(url):
    import uvloop

    wait = (loop := uvloop.new_event_loop()).run_until_complete
    asyncio.set_event_loop(loop)
    wait((queries := wait(_queries(url))).install())

    def many(dues, count):
        payloads = [json.dumps([due, count]).encode() for due in dues]
        now = time.time()
        delays = [timedelta(seconds=due - now) for due in dues]
        wait(queries.enqueue(["job"] * len(dues), payloads, [0] * len(dues), delays))

    with consumer(run_pgqueuer, url):
        yield lambda due, count: many([due], count), many


def _lateness():
    give_up = time.monotonic() + 30
    while not os.path.exists("late"):
        assert time.monotonic() < give_up, "some jobs never ran"
        time.sleep(0.2)
    found = json.loads(Path("late").read_text())
    os.remove("late")
    return found


def measure(name, url, folder, batch):
    os.chdir(folder)
    chance = random.Random(1)
    with globals()[name](url) as (one, many):
        lone = 12
        for _ in range(lone):
            one(due := time.time() + chance.uniform(0.05, 1), lone)
            time.sleep(due + 0.1 - time.time())
        late = _lateness()

        many([time.time() + (3 if batch > 3000 else 6)] * 3000, 3000)
        burst = max(_lateness())
        time.sleep(1)

        calls = []
        for _ in range(1000):
            began = time.perf_counter()
            one(time.time() + FAR_SECONDS, 0)
            calls.append(time.perf_counter() - began)
        time.sleep(1)

        began = time.perf_counter()
        many([time.time() + FAR_SECONDS + n for n in range(batch)], 0)
        rate = batch / (time.perf_counter() - began)
    return {
        "call": median(calls) * 1e6,
        "batch": rate,
        "late": median(late) * 1000,
        "early": sum(one < 0 for one in late),
        "burst": 3000 / burst,
    }
