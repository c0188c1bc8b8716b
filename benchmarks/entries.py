"""Entries beside APScheduler with a SQLite store, huey and pgqueuer."""

import os
import tempfile
from functools import partial

from benchmarks.measure import in_process, in_turn, table
from tests.harness import ROOT
from tests.postgres import Server

WORK = {
    "call": ("One call, µs", min),
    "batch": ("A batch, entries a second", max),
    "late": ("Median lateness of a lone entry, ms", min),
    "early": ("... of 12, early", None),
    "burst": ("Starting 3,000 that are due together, a second", max),
}


def measure(name, new_url=str, batch=20_000):
    with tempfile.TemporaryDirectory(prefix="nexrun-bench-") as folder:
        return in_process("entries", "measure", name, new_url(), folder, batch)


def compare(ledger, new_url, peers):
    ours = {
        "nexrun": partial(measure, "nexrun", new_url),
        "with `max_copies(3000)`": partial(measure, "nexrun_wide", new_url),
    }
    found, rows = in_turn(ours | peers, rounds=3), []
    for key, (work, best) in WORK.items():
        ratio = best and found["nexrun"][key] / best(found[name][key] for name in peers)
        better = f"{ratio if best is max else 1 / ratio:.1f}x" if best else ""
        rows.append((work, *(figures[key] for figures in found.values()), better))
    table([ledger, *found, "nexrun against the best"], rows)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT)
    one_by_one = partial(measure, batch=2000)  # they have no call for a batch
    peers = {"APScheduler": partial(one_by_one, "apscheduler"), "huey": partial(one_by_one, "huey")}
    compare("On SQLite", str, peers)
    with Server() as server:
        new_url = server.new_database
        compare("On PostgreSQL", new_url, {"pgqueuer": partial(measure, "pgqueuer", new_url)})
