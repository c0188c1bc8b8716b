"""Measuring a real `nexrun serve`, with its ledger on."""

import json
import os
import time

import psutil

from benchmarks.measure import temporary_site
from tests.harness import wait_for

OBSERVED = """
import json
from benchmarks.contestants.schedulers import job, observe, starts
{setup}

@app.schedule
def tasks(s):
    for number in range({count}):
        s.{task}.name(f"task-{{number}}").every({period})

after(1, lambda: note(json.dumps(observe({period}, {bursts}, {warm_up}, [os.getppid()]))))
"""


def runs(count, period, bursts, task="call(job)", setup="", level="warning", warm_up=1):
    with temporary_site() as site, open(os.devnull, "wb") as nowhere:
        site.write(OBSERVED.format(**locals()))
        site.serve("--log-level", level, wait=False, stdout=nowhere, stderr=nowhere)
        time.sleep(period * (bursts + warm_up))
        while not site.notes():
            time.sleep(1)  # looking more often would disturb it
        return json.loads(site.notes()[0])


def at_rest(count, seconds):
    """Time to start, memory, and wake-ups of all threads of both processes."""
    with temporary_site() as site:
        site.write(f"""
            @app.schedule
            def tasks(s):
                for n in range({count}):
                    s.call(int).name(f"task-{{n}}").cron(f"{{n % 60}} {{n // 60 % 24}} 29 2 *")
        """)
        began = time.monotonic()
        daemon = site.serve(wait=False)
        wait_for(lambda: daemon.log("started"))
        took = time.monotonic() - began
        both = [psutil.Process(pid) for pid in (daemon.pid, daemon.worker)]
        time.sleep(3)
        before = _sleeps(both)
        time.sleep(seconds)
        memory = sum(process.memory_info().rss for process in both) / 2**20
        return {
            "start": took,
            "memory": memory,
            "wake-ups": (_sleeps(both) - before) / (seconds or 1),
        }


def _sleeps(processes):
    threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
    return sum(thread.num_ctx_switches().voluntary for thread in threads)
