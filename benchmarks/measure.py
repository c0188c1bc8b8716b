"""Taking measurements in turn, each in a fresh process, and printing them."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from tests.harness import ROOT, Site, wait_for


def in_process(module, function, *args):
    """The result of a function of `benchmarks.contestants`, called in a new interpreter."""
    call = f"from benchmarks.contestants.{module} import {function} as f; r = f(*{args!r})"
    program = f"{call}; import json, os; print(json.dumps(r), flush=True); os._exit(0)"
    return json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT))


def in_turn(contestants, rounds):
    """Each contestant returns a dict of figures. This gives the median of each."""
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            results[name].append(measure())
    return {
        name: {key: median(result[key] for result in found) for key in found[0]}
        for name, found in results.items()
    }


@contextmanager
def temporary_site():
    with tempfile.TemporaryDirectory(prefix="nexrun-bench-") as folder:
        site = Site(Path(folder))
        site.env["PYTHONPATH"] = str(ROOT)
        try:
            yield site
        finally:
            for daemon in site.daemons:
                daemon.kill()


VICTIMS = ("scheduler", "worker", "both")


def kill_9(site, victim):
    """Kill that part of the site's newest daemon. If the scheduler is dead, so must all else be."""
    daemon = site.daemons[-1]
    scheduler = psutil.Process(daemon.pid)
    doomed = [] if victim == "worker" else [scheduler]
    for child in scheduler.children() if victim != "scheduler" else ():
        with suppress(psutil.Error):
            doomed += [child] if {"nexrun.worker", "serve"} <= set(child.cmdline()) else []
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if victim != "worker":
        daemon.process.wait()
        wait_until_none_is_left(site)


def wait_until_none_is_left(site):
    """Whoever its parent is by now, a process of the site's is known by its working folder."""

    def left():
        found = psutil.process_iter(["cwd", "cmdline"])
        return [p.info["cmdline"] for p in found if p.info["cwd"] == str(site.folder)]

    try:
        wait_for(lambda: not left(), 5)
    except AssertionError:
        raise AssertionError(f"left behind: {left()}") from None


def figure(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(figure, row))} |")
    print(flush=True)


def against(ratio, target):
    return f"{ratio:.1f}x" + ("" if ratio >= target else f" (missed: {target}x)")
