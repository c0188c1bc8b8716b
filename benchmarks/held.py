"""What still works, and how promptly, while a job keeps the GIL and a core for 30 seconds."""

import time
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks.contestants import percentile
from benchmarks.measure import table, temporary_site
from tests.harness import wait_for
from tests.web.served import Served

SECONDS = 30
SHELL = """
@app.schedule
def tasks(s):
    s.call(sum, range(10**18)).name("holder").yearly()
    s.shell(["date", "+%s.%N"]).name("shell").every("100ms")
"""
OTHERS = """
    s.call(lambda: print(time.time())).name("isolated").every(3).isolated()
    s.shell("sleep 99").name("shell, cut").every(3).timeout(1)
    s.call(time.sleep, 99).name("isolated, cut").every(6).timeout(1).isolated()
"""


@contextmanager
def after_a_hold(app):
    """The daemon, the run that still holds its worker, and the log's lines of that time."""
    with temporary_site() as site:
        site.write(app)
        with Served(site) as web:
            run = web.act("run", task="holder")["id"]
            wait_for(lambda: web.ask("/api/status")["held"])
            before = len(web.daemon.log())
            time.sleep(SECONDS)
            yield web, run, web.daemon.log()[before:]


def lateness(log, task, period):
    printed = [line["event"] for line in log if line.get("task") == task and "stream" in line]
    assert len(printed) >= SECONDS / period - 1
    return [float(at) % period * 1000 for at in printed]


def overrun(log, task):
    cut = [line for line in log if (line.get("task"), line.get("outcome")) == (task, "timed_out")]
    return [line["duration_ms"] - 1000 for line in cut]


def answer_ms(ask, expected):
    began = time.perf_counter()
    assert expected in ask()
    return (time.perf_counter() - began) * 1000


with after_a_hold(SHELL) as (web, run, log):
    found = {"A shell run starts": lateness(log, "shell", 0.1)}
    for name, ask, expected in (
        ("`status`", lambda: web.site.run("status", code=1).stdout, f"run {run} of 'holder'"),
        ("`/`", partial(web.page, "/"), f">run {run}</a> of holder"),
        ("`/healthz`", lambda: web.get("/healthz").text, f'"held_by_runs":[{run}]'),
        ("`/metrics`", partial(web.page, "/metrics"), 'held_seconds{task="holder"}'),
    ):
        ms = median(answer_ms(ask, expected) for _ in range(5))
        print(f"{name} named the holder in {ms:.0f} ms")
with after_a_hold(SHELL + OTHERS) as (_, _, log):
    found["... with those below starting too"] = lateness(log, "shell", 0.1)
    found["An isolated run starts"] = lateness(log, "isolated", 3)
    found["A shell run ends at its deadline"] = overrun(log, "shell, cut")
    found["An isolated run ends at its deadline"] = overrun(log, "isolated, cut")
table(
    ["While the GIL is held", "Runs", "Median lateness, ms", "p99, ms"],
    [(what, len(ms), median(ms), percentile(ms, 99)) for what, ms in found.items()],
)
