"""A fresh process for each piece of work, from the peers' fork servers."""

import multiprocessing
import time
from statistics import median

from benchmarks.contestants import percentile


def figures(ms):
    return {"median": median(ms), "p99": percentile(ms, 99)}


def _timed(one, count, gap):
    ms = []
    for _ in range(count + 5):
        time.sleep(gap)
        began = time.perf_counter()
        one()
        ms.append((time.perf_counter() - began) * 1000)
    return figures(ms[5:])


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "nexrun.app", "pebble"])
    return context


def forkserver(count, gap):
    context = _context()

    def one():
        (process := context.Process(target=int)).start()
        process.join()

    return _timed(one, count, gap)


def pebble(count, gap):
    from pebble import ProcessPool

    pool = ProcessPool(1, max_tasks=1, context=_context())
    found = _timed(lambda: pool.schedule(int, timeout=60).result(), count, gap)
    pool.stop(), pool.join()
    return found
