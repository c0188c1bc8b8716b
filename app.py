"""The reference app: it keeps an eye on this machine. Run it with `bin/nexrun serve`."""

import os
from collections import deque

from commands.report import report
from jobs.disk import CheckDisk
from nexrun import App, Schedule, current_run, tick

app = App()
loads: deque[float] = deque(maxlen=60)


@app.on_start
def sample_the_load() -> None:
    tick(250, lambda: loads.append(os.getloadavg()[0]))


def summarise_the_load() -> None:
    peak = round(max(loads, default=os.getloadavg()[0]), 2)
    app.cache.set("peak load", peak, ttl="1h")
    current_run().log.info("load", peak=peak, samples=len(loads))


app.command("report")(report(app.cache))


@app.schedule
def tasks(schedule: Schedule) -> None:
    disk = CheckDisk(app.cache, ".")
    schedule.job(disk).name("disk:first").at_start()
    schedule.job(disk).name("disk").every_minute().without_overlapping().timeout("10s").retry(2)
    schedule.call(summarise_the_load).name("load").every_two_seconds()
    schedule.command("report").hourly()
    schedule.command("cache:clear").daily_at("02:00")
