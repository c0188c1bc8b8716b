"""What failing runs leave in the worker, and what they cost in an app with a large heap."""

import time

import psutil

from benchmarks.measure import table, temporary_site

APP = """
@app.on_event
def listen(event): pass

def grow():
    global heap
    heap = [[n] for n in range({objects})]

def job():
    local = [b"x" * {size}]
    local.append(local)
    time.sleep({wait})
    raise ValueError

@app.schedule
def tasks(s):
    s.call(grow).yearly()
    s.call(job).every("10ms")
"""


def failing(objects, size, wait):
    """The heap is made by a run, since what loading makes is never visited again."""
    with temporary_site() as site:
        site.write(APP.format(**locals()))
        daemon = site.serve()
        worker = psutil.Process(daemon.worker)
        site.run("schedule:run", "grow")
        time.sleep(3)
        before, cpu = len(daemon.log("run finished")), sum(worker.cpu_times()[:2])
        memory = []
        for _ in range(110):
            memory.append(worker.memory_info().rss / 2**20)
            time.sleep(0.1)
        cpu = sum(worker.cpu_times()[:2]) - cpu
        runs = len(daemon.log("run finished", outcome="failed")) - before
        return runs, max(memory[:10]), max(memory), max(memory[-10:]), cpu / runs * 1000


CASES = {
    "A 10 MB local": (0, 10**7, 0),
    "The same, in runs that overlap": (0, 10**7, 0.025),
    "A small local": (0, 1, 0),
    "The same, beside a heap of 5 million objects": (5 * 10**6, 1, 0),
    "The same, in runs that overlap ": (5 * 10**6, 1, 0.025),
}
table(
    ["Each run fails with", "Runs", "MB at first", "At most", "At last", "Worker's CPU a run, ms"],
    [(name, *failing(*case)) for name, case in CASES.items()],
)
