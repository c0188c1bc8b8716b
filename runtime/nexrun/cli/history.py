"""Commands that read the ledger. None needs the daemon."""

import sys
import time
from contextlib import suppress

import click

from nexrun.cli.context import CliContext, NoLedger
from nexrun.cli.display import echo, echo_err, json_option, plain_time, show_json, table
from nexrun.cli.live_output import sanitize
from nexrun.cli.parameters import moment
from nexrun.errors import NotFound
from nexrun.ledger.queries import RunRow
from nexrun.operations import why as explanation
from nexrun.operations.ledger_api import Json, row_as_json
from nexrun.output import beyond
from nexrun.text import printable, quoted
from nexrun.triggers.durations import format_duration
from nexrun.triggers.zones import machine_zone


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
    context: CliContext,
    task: str | None,
    limit: int,
    failed: bool,
    since: str | None,
    as_json: bool,
) -> None:
    """List runs, newest first."""
    rows: list[RunRow] = []
    with suppress(NoLedger), context.ledger() as ledger:
        name = task and ledger.task(task)
        start = (
            moment("--since", since, ledger.zone(name), ledger.now, past=True) if since else None
        )
        rows = ledger.history(name, limit, failed, start)
    if as_json:
        show_json([row_as_json(row) for row in rows])
    elif not rows:
        echo(f"No such runs are recorded in {context.state}.")
    else:
        headings = ["Run", "Task", "Key", "Scheduled for", "Outcome", "Took", "Host", "Reason"]
        if all(row.key is None for row in rows):
            headings.remove("Key")
        if len({row.host for row in rows if row.host}) < 2:
            headings.remove("Host")
        table(headings, ([cells[name] for name in headings] for cells in map(_cells, rows)))


def _cells(row: RunRow) -> dict[str, object]:
    took = (
        format_duration((row.finished - row.started) / 1000) if row.started and row.finished else ""
    )
    slots = f"{row.count:,} slots" if row.count > 1 else ""
    attempt = f"attempt {row.attempt}" if row.attempt > 1 and not row.waiting else ""
    return {
        "Run": row.id,
        "Task": row.task,
        "Key": row.key,
        "Scheduled for": plain_time(row_as_json(row)["scheduled_for"]),
        "Outcome": row.state,
        "Took": took,
        "Host": row.host,
        "Reason": ": ".join(filter(None, (slots, attempt, row.waiting or row.reason))),
    }


@click.command("schedule:logs")
@click.argument("target", metavar="TASK | RUN_ID")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends.")
@json_option
@click.pass_obj
def logs(context: CliContext, target: str, follow: bool, as_json: bool) -> None:
    """Show a run's output and traceback; of a task, its latest run's."""
    with context.ledger() as ledger:
        run = ledger.logs(target)
    position, as_text = 0, not as_json
    if as_text:
        entry = "" if run["key"] is None else f" (entry {quoted(run['key'])})"
        echo_err(f"Run {run['id']} of {run['task']}{entry}, for {plain_time(run['scheduled_for'])}")
    with suppress(KeyboardInterrupt, NotFound):
        while True:
            new, position = beyond(run["output"], position)
            if as_text:
                click.echo(sanitize(new), nl=False)
            if not follow or run["outcome"] != "running":
                break
            time.sleep(0.2)
            with context.ledger() as ledger:
                run = ledger.logs(str(run["id"]))
    if as_text:
        _show_end(run)
    else:
        show_json(run)


def _show_end(run: Json) -> None:
    if run["output"] and not run["output"].endswith("\n"):
        click.echo()
    if run["traceback"]:
        echo(run["traceback"])
    sys.stdout.flush()
    for past in run["attempts"]:
        when = f", at {plain_time(past['finished_at'])}" if past["finished_at"] else ""
        echo_err(f"Attempt {past['attempt']} {past['outcome']}{when}: {past['reason']}")
        if past["traceback"] not in ("", run["traceback"]):
            echo_err(past["traceback"])
    state, reason = (
        ("waiting", run["waiting"]) if run["waiting"] else (run["outcome"], run["reason"])
    )
    echo_err(f"Outcome: {state}" + (f" ({reason})" if reason else ""))


@click.command("schedule:why")
@click.argument("task")
@click.option("--at", metavar="TIME", help="The slot at this time.")
@json_option
@click.pass_obj
def why(context: CliContext, task: str, at: str | None, as_json: bool) -> None:
    """Say what happened to a task's recent slots."""
    with context.ledger() as ledger:
        name = ledger.task(task)
        instant = moment("--at", at, ledger.zone(name), ledger.now, past=True) if at else None
        answer = explanation.why(ledger, name, instant)
    if as_json:
        show_json(answer)
        return
    zone = "" if answer["timezone"] == str(machine_zone()) else f" (times in {answer['timezone']})"
    for text in (
        f"{name}{zone}:",
        *answer["notes"],
        *(f"  {slot['text']}" for slot in answer["slots"]),
    ):
        click.echo(printable(text))
