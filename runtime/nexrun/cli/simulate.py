"""`nexrun schedule:simulate`."""

import time
from collections import Counter
from typing import Any

import click

from nexrun.cli.display import json_option, plain_time, say, show_json, table
from nexrun.cli.parameters import DURATION, crontab_options, moment
from nexrun.cli.site import Site
from nexrun.errors import NexrunError
from nexrun.schedule.durations import brief
from nexrun.text import plural, shorten

_MOST_SLOTS = 2_000_000


@click.command("schedule:simulate")
@click.option("--from", "start", default="now", metavar="TIME", show_default=True)
@click.option("--for", "seconds", type=DURATION, default="24h", show_default=True)
@crontab_options
@json_option
@click.pass_obj
def simulate(
    site: Site, start: str, seconds: float, crontabs: list[tuple[str, bool]], as_json: bool
) -> None:
    """Show what would run, and where runs bunch up. No job's code runs."""
    app = site.app(crontabs)
    from nexrun import testing
    from nexrun.schedule.times import iso
    from nexrun.schedule.zones import machine_zone, to_datetime

    zone = app.timezone or machine_zone()
    begin = moment("--from", start, zone, int(time.time() * 1000), past=False)
    triggers = Counter(task.trigger for task in app.tasks.values())
    end = begin + round(seconds * 1000)
    if (
        slots := sum(n * trigger.count(begin, end) for trigger, n in triggers.items())
    ) > _MOST_SLOTS:
        raise NexrunError(
            f"that is {slots:,} slots, and the limit is {_MOST_SLOTS:,}; shorten --for"
        )
    with testing.simulate(app, to_datetime(begin, zone)) as simulation:
        simulation.advance(seconds)
        lines = simulation.lines()

    tasks: dict[str, dict[str, Any]] = {
        name: {"name": name, "runs": 0, "skipped": 0, "first": None, "last": None}
        for name in app.tasks
    }
    together: dict[int, list[str]] = {}
    for line in lines:
        row = tasks[line.task]
        row["skipped" if line.started is None else "runs"] += line.count
        if line.started is not None:
            row["first"], row["last"] = row["first"] or line.slot, line.slot
            together.setdefault(line.slot // 1000 * 1000, []).append(line.task)
    for name, row in tasks.items():
        row.update({key: iso(row[key], app.tasks[name].zone) for key in ("first", "last")})
    # One example of each crowd is enough: most come back every hour or day.
    crowds: dict[frozenset[str], dict[str, Any]] = {}
    for second, names in together.items():
        if len(crowd := frozenset(names)) > 1:
            found = crowds.setdefault(
                crowd, {"first": iso(second, zone), "times": 0, "tasks": sorted(crowd)}
            )
            found["times"] += 1
    bunches = sorted(crowds.values(), key=lambda bunch: -len(bunch["tasks"]))[:10]
    report = {
        "from": iso(begin, zone),
        "until": iso(end, zone),
        "tasks": [*tasks.values()],
        "bunches": bunches,
    }
    if as_json:
        show_json(report)
    else:
        _show(report, seconds)


def _show(report: dict[str, Any], seconds: float) -> None:
    total = plural(sum(task["runs"] for task in report["tasks"]), "run")
    say(f"{total} in the {brief(seconds)} from {plain_time(report['from'])}\n")
    table(
        ("Task", "Runs", "Skipped", "First", "Last"),
        (
            (t["name"], t["runs"], t["skipped"], plain_time(t["first"]), plain_time(t["last"]))
            for t in report["tasks"]
        ),
    )
    if report["bunches"]:
        say("\nWhere runs bunch up; .spread() moves them apart:")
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
