"""`nexrun schedule:simulate`."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import redirect_stdout
from datetime import tzinfo
from typing import TYPE_CHECKING, Any

import click

from nexrun.cli.context import CliContext
from nexrun.cli.display import echo, json_option, plain_time, show_json, table
from nexrun.cli.parameters import DURATION, crontab_options, moment
from nexrun.errors import NexrunError
from nexrun.text import plural, shorten
from nexrun.triggers.durations import format_duration

if TYPE_CHECKING:
    from nexrun.ledger.queries import RunRow
    from nexrun.tasks.task import Task

_MAX_SLOTS = 2_000_000


@click.command("schedule:simulate")
@click.option("--from", "start", default="now", metavar="TIME", show_default=True)
@click.option("--for", "seconds", type=DURATION, default="24h", show_default=True)
@crontab_options
@json_option
@click.pass_obj
def simulate(
    context: CliContext, start: str, seconds: float, crontabs: list[tuple[str, bool]], as_json: bool
) -> None:
    """Show what would run, and where runs bunch up. Filters are called, but no job."""
    app = context.app(crontabs)
    from nexrun import testing
    from nexrun.triggers.times import iso
    from nexrun.triggers.zones import machine_zone, to_datetime

    zone = app.timezone or machine_zone()
    begin = moment("--from", start, zone, int(time.time() * 1000), past=False)
    end = begin + round(seconds * 1000)
    triggers = Counter(task.trigger.effective for task in app.tasks.values())
    slots = sum(tasks * trigger.count(begin, end) for trigger, tasks in triggers.items())
    if slots > _MAX_SLOTS:
        raise NexrunError(
            f"that is {slots:,} slots, and the limit is {_MAX_SLOTS:,}; shorten --for"
        )
    # What a filter prints is no part of the report.
    with redirect_stdout(sys.stderr), testing.simulate(app, to_datetime(begin, zone)) as simulation:
        simulation.advance(seconds)
        rows = simulation.rows()
    report = {
        "from": iso(begin, zone),
        "until": iso(end, zone),
        "tasks": _totals(app.tasks, rows),
        "bunches": _bunches(rows, zone),
    }
    if as_json:
        show_json(report)
    else:
        _show(report, seconds)


def _totals(tasks: Mapping[str, Task], rows: list[RunRow]) -> list[dict[str, Any]]:
    from nexrun.triggers.times import iso

    slots: dict[str, list[int]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for row in rows:
        if row.started is None:
            skipped[row.task] += row.count
        else:
            slots[row.task].append(row.slot)
    return [
        {
            "name": name,
            "runs": len(slots[name]),
            "skipped": skipped[name],
            "first": iso(min(slots[name], default=None), task.zone),
            "last": iso(max(slots[name], default=None), task.zone),
        }
        for name, task in tasks.items()
    ]


def _bunches(rows: list[RunRow], zone: tzinfo) -> list[dict[str, Any]]:
    """The largest sets of tasks that start in one second. Most come back every hour or day.

    Followers are left out: they start when others end, which a simulation cannot know.
    """
    from nexrun.ledger.models import STEP
    from nexrun.triggers.times import iso

    together: dict[int, list[str]] = defaultdict(list)
    for row in rows:
        if row.started is not None and row.kind != STEP:
            together[row.slot // 1000].append(row.task)
    seconds: dict[frozenset[str], list[int]] = defaultdict(list)
    for second, names in together.items():
        if len(bunch := frozenset(names)) > 1:
            seconds[bunch].append(second)
    return [
        {
            "first": iso(min(seconds[bunch]) * 1000, zone),
            "times": len(seconds[bunch]),
            "tasks": sorted(bunch),
        }
        for bunch in sorted(seconds, key=len, reverse=True)[:10]
    ]


def _show(report: dict[str, Any], seconds: float) -> None:
    total = plural(sum(task["runs"] for task in report["tasks"]), "run")
    echo(f"{total} in the {format_duration(seconds)} from {plain_time(report['from'])}\n")
    table(
        ("Task", "Runs", "Skipped", "First", "Last"),
        (
            (t["name"], t["runs"], t["skipped"], plain_time(t["first"]), plain_time(t["last"]))
            for t in report["tasks"]
        ),
    )
    if report["bunches"]:
        echo("\nWhere runs bunch up; .spread() moves them apart:")
        table(
            ("Together", "First at", "Times", "Tasks"),
            (
                (
                    len(b["tasks"]),
                    plain_time(b["first"]),
                    b["times"],
                    shorten(", ".join(b["tasks"]), 100),
                )
                for b in report["bunches"]
            ),
        )
