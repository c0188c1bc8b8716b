"""Commands that read the ledger. None needs the daemon."""

import sys
import time
from contextlib import suppress

import click

from nexrun.cli.display import json_option, note, plain_time, say, show_json, table
from nexrun.cli.parameters import moment
from nexrun.cli.screen import harmless
from nexrun.cli.site import NoLedger, Site
from nexrun.ledger.queries import Line
from nexrun.operations import why as explanation
from nexrun.operations.reports import Json, NotFound, line_as_json
from nexrun.runners.output import beyond
from nexrun.schedule.durations import brief
from nexrun.text import printable


@click.command("schedule:history")
@click.argument("task", required=False)
@click.option("--limit", type=click.IntRange(1, 10**9), default=20, show_default=True)
@click.option(
    "--failed", is_flag=True, help="Only runs that failed, timed out or were interrupted."
)
@click.option("--since", metavar="TIME", help='A time, or a duration such as "2h".')
@json_option
@click.pass_obj
def history(
    site: Site, task: str | None, limit: int, failed: bool, since: str | None, as_json: bool
) -> None:
    """List runs, newest first."""
    lines: list[Line] = []
    with suppress(NoLedger), site.reports() as reports:
        name = task and reports.task(task)
        start = (
            moment("--since", since, reports.zone(name), reports.now, past=True) if since else None
        )
        lines = reports.history(name, limit, failed, start)
    if as_json:
        show_json([line_as_json(line) for line in lines])
    elif not lines:
        say(f"No such runs are recorded in {site.state}.")
    else:
        headings = ["Run", "Task", "Scheduled for", "Outcome", "Took", "Host", "Reason"]
        if len({line.host for line in lines if line.host}) < 2:
            headings.remove("Host")
        table(headings, ([cells[name] for name in headings] for cells in map(_cells, lines)))


def _cells(line: Line) -> dict[str, object]:
    took = brief((line.finished - line.started) / 1000) if line.started and line.finished else ""
    slots = f"{line.count:,} slots" if line.count > 1 else ""
    attempt = f"attempt {line.attempt}" if line.attempt > 1 else ""
    return {
        "Run": line.id,
        "Task": line.task,
        "Scheduled for": plain_time(line_as_json(line)["scheduled_for"]),
        "Outcome": line.outcome,
        "Took": took,
        "Host": line.host,
        "Reason": ": ".join(filter(None, (slots, attempt, line.reason))),
    }


@click.command("schedule:logs")
@click.argument("target", metavar="TASK | RUN_ID")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends.")
@json_option
@click.pass_obj
def logs(site: Site, target: str, follow: bool, as_json: bool) -> None:
    """Show a run's output and traceback; of a task, its latest run's."""
    with site.reports() as reports:
        run = reports.logs(target)
    position, as_text = 0, not as_json
    if as_text:
        note(f"Run {run['id']} of {run['task']}, for {plain_time(run['scheduled_for'])}")
    with suppress(KeyboardInterrupt, NotFound):
        while True:
            new, position = beyond(run["output"], position)
            if as_text:
                click.echo(harmless(new), nl=False)
            if not follow or run["outcome"] != "running":
                break
            time.sleep(0.2)
            with site.reports() as reports:
                run = reports.logs(str(run["id"]))
    if as_text:
        _show_end(run)
    else:
        show_json(run)


def _show_end(run: Json) -> None:
    if run["output"] and not run["output"].endswith("\n"):
        click.echo()
    if run["traceback"]:
        say(run["traceback"])
    sys.stdout.flush()
    for past in run["attempts"]:
        note("Attempt {attempt} {outcome}: {reason}".format(**past))
    note(f"Outcome: {run['outcome']}" + (f" ({run['reason']})" if run["reason"] else ""))


@click.command("schedule:why")
@click.argument("task")
@click.option("--at", metavar="TIME", help="The slot at this time.")
@json_option
@click.pass_obj
def why(site: Site, task: str, at: str | None, as_json: bool) -> None:
    """Say what happened to a task's recent slots."""
    with site.reports() as reports:
        name = reports.task(task)
        instant = moment("--at", at, reports.zone(name), reports.now, past=True) if at else None
        answer = explanation.why(reports, name, instant)
    if as_json:
        show_json(answer)
        return
    for text in (f"{name}:", *answer["notes"], *(f"  {slot['text']}" for slot in answer["slots"])):
        click.echo(printable(text))
