"""How promptly isolated runs begin, what a forked one costs, and whether they use both cores."""

import time
from datetime import datetime
from functools import partial
from statistics import median

from benchmarks.contestants.processes import figures
from benchmarks.measure import in_process, in_turn, table, temporary_site

SLOW_IMPORT = "stop = time.process_time() + 1\nwhile time.process_time() < stop: pass"
GAP_SECONDS, COUNT = 0.05, 100


def lateness(setup, period, options=""):
    with temporary_site() as site:
        site.write(f"""{setup}
def job():
    note((time.time() - current_run().scheduled_for.timestamp()) * 1000)

app.schedule(lambda s: s.call(job).every({period}).isolated({options}))
""")
        site.serve()
        time.sleep(period * 22)
        return figures([float(ms) for ms in site.wait_for_notes(22)[2:]]).values()


def preloaded(ahead):
    """From the slot, or from the request, until the run is recorded as finished."""
    with temporary_site() as site:
        every = f"every({GAP_SECONDS})" if ahead else "yearly()"
        site.write(
            f"app.schedule(lambda s: s.call(int).name('job').{every}.isolated(preload=True))"
        )
        daemon = site.serve()
        time.sleep(GAP_SECONDS * (COUNT + 5) * ahead)
        for _ in range(0 if ahead else 35):
            site.run("schedule:run", "job")
        daemon.stop()
        runs = [run for run in site.history()[5:] if run["outcome"] == "succeeded"]
        at = datetime.fromisoformat
        spans = [at(run["finished_at"]) - at(run["scheduled_for"]) for run in runs]
        return figures([span.total_seconds() * 1000 for span in spans])


def computing(count):
    with temporary_site() as site:
        site.write(f"""
            @app.schedule
            def tasks(s):
                for n in range({count}):
                    s.call(sum, range(10**8)).name(f"sum-{{n}}").every(6).isolated()
        """)
        daemon = site.serve()
        daemon.wait_for_log("run finished", 3 * count)
        return median(line["duration_ms"] for line in daemon.log("run finished"))


table(
    ["An isolated job begins, after its slot", "Median, ms", "Worst of 20, ms"],
    [
        ("A small app", *lateness("", 1)),
        ("An app that computes for 1 s as it is imported", *lateness(SLOW_IMPORT, 2)),
        ("The same, with `preload=True`", *lateness(SLOW_IMPORT, 1, "preload=True")),
    ],
)
peer = partial(in_process, "processes")
found = in_turn(
    {
        "nexrun, `preload=True`, for a slot": partial(preloaded, True),
        "nexrun, `preload=True`, by hand": partial(preloaded, False),
        "`multiprocessing`'s forkserver": partial(peer, "forkserver", COUNT, GAP_SECONDS),
        "pebble, with a new process for each task": partial(peer, "pebble", COUNT, GAP_SECONDS),
    },
    rounds=3,
)
table(
    ["An empty job in a process of its own", "Median, ms", "p99, ms"],
    [(name, *ms.values()) for name, ms in found.items()],
)
one, two = computing(1), computing(2)
print(f"A computing run took {one:,.0f} ms alone, and {two:,.0f} ms beside another.")
