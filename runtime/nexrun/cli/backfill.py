"""`nexrun schedule:backfill`."""

import sys
import time
from collections import Counter
from contextlib import suppress
from shutil import get_terminal_size

import click

from nexrun.cli.context import CliContext, NoLedger
from nexrun.cli.display import echo, echo_err, json_option, plain_time, show_json, table
from nexrun.cli.parameters import crontab_options
from nexrun.errors import NexrunError, NotRunning, Unavailable
from nexrun.ledger.database import LedgerError
from nexrun.operations import backfill as operations
from nexrun.operations.backfill import Range, SlotPlan
from nexrun.operations.ledger_api import Json, pick
from nexrun.system.ipc import ask
from nexrun.text import join_words, plural, quoted, shorten
from nexrun.triggers.times import iso
from nexrun.triggers.zones import stored_zone

_POLL_SECONDS = 0.1
_LOG_EVERY_SECONDS = 5.0


@click.command("schedule:backfill")
@click.argument("task")
@click.option(
    "--from", "start", metavar="TIME", required=True, help="The first slot, or before it."
)
@click.option("--to", "end", metavar="TIME", required=True, help="A plain date includes its day.")
@click.option("--all", "everything", is_flag=True, help="Also run steps that have succeeded.")
@click.option("--dry-run", is_flag=True, help="List the slots and their steps, and run nothing.")
@crontab_options
@json_option
@click.pass_obj
def backfill(
    context: CliContext,
    task: str,
    start: str,
    end: str,
    everything: bool,
    dry_run: bool,
    crontabs: list[tuple[str, bool]],
    as_json: bool,
) -> None:
    """Run a task's past slots, oldest first, each with its followers. Exits 1 if a run fails."""
    try:
        wanted = Range(*ask(context.state, "slots", task=task, start=start, end=end)["range"])
    except NotRunning:
        tasks, now = context.app(crontabs).tasks, int(time.time() * 1000)
        wanted = operations.find_slots(tasks[pick(task, tasks, "the app")], start, end, now)
    key, id, plans = None, None, list[SlotPlan]()
    with suppress(NoLedger), context.ledger() as ledger:
        if (key := operations.key_in_ledger(ledger, wanted)) is not None:
            id = None if dry_run else operations.under_way(ledger, key, wanted, everything)
            plans = [] if id else operations.plan(ledger, key, wanted, everything)
    if dry_run:
        return _show_plan(wanted, plans, as_json)
    if key is None:
        raise NexrunError(
            f"no daemon has put this schedule of {quoted(wanted.task)} in force yet; "
            "start or reload one, since the daemon runs the backfill"
        )
    _warn_of_lacking(plans)
    with context.ledger(writing=True) as ledger:
        id = id or operations.under_way(ledger, key, wanted, everything)
        id = id or operations.start(ledger, key, wanted, everything, plans)
    try:
        with suppress(NotRunning, Unavailable):
            ask(context.state, "sync", timeout=3)
        result = _follow(context, id)
    except KeyboardInterrupt:
        echo_err(f"\nThe backfill goes on in the daemon; end it with: nexrun schedule:kill {id}")
        sys.exit(130)
    show_json(result) if as_json else _show_result(result, len(wanted.slots))
    sys.exit(result["outcome"] != "succeeded")


def _show_plan(wanted: Range, plans: list[SlotPlan], as_json: bool) -> None:
    """With no plans, the ledger does not know the task, nor so its followers."""
    zone, unknown = stored_zone(wanted.zone), SlotPlan([wanted.task], [], [])
    rows = list(zip(wanted.slots, plans or [unknown] * len(wanted.slots), strict=True))
    if as_json:
        show_json(
            [
                {"scheduled_for": iso(s, zone), "steps": p.steps, "lacking": p.lacking}
                for s, p in rows
            ]
        )
    else:
        table(("Slot", "Steps"), ((plain_time(iso(s, zone)), _steps_text(p)) for s, p in rows))
        echo(f"{sum(bool(p.steps) for _, p in rows):,} of {plural(len(rows), 'slot')} would run.")
    if not plans:
        echo_err("Note: no daemon has put this schedule in force, so no followers are shown.")


def _steps_text(plan: SlotPlan) -> str:
    lacking = f" (no success of {join_words(plan.lacking)})" if plan.lacking else ""
    return (", ".join(plan.steps) or ("none" if lacking else "none: all have succeeded")) + lacking


def _warn_of_lacking(plans: list[SlotPlan]) -> None:
    for name, count in Counter(name for plan in plans for name in plan.lacking).items():
        echo_err(
            f"Warning: {quoted(name)} has no success for {plural(count, 'slot')}, so its followers "
            "do not run for those; backfill it too, or the task that starts its pipeline."
        )


def _follow(context: CliContext, id: int) -> Json:
    """On a terminal one line is kept up to date. Elsewhere a line comes every few seconds."""
    on_terminal, shown, next_line_at = sys.stderr.isatty(), "", 0.0
    while True:
        try:
            with context.ledger() as ledger:
                state = operations.progress(ledger, id)
            if state["outcome"] != "running":
                click.echo("\r\x1b[K" * on_terminal, err=True, nl=False)
                return state
            line = _progress_text(state)
        except LedgerError as error:
            line = f"Backfill {id}: waiting, since {error}"
        if line != shown and on_terminal:
            click.echo("\r\x1b[K", err=True, nl=False)
            echo_err(shorten(shown := line, get_terminal_size().columns - 1), newline=False)
        elif line != shown and time.monotonic() >= next_line_at:
            echo_err(shown := line)
            next_line_at = time.monotonic() + _LOG_EVERY_SECONDS
        time.sleep(_POLL_SECONDS)


def _progress_text(state: Json) -> str:
    parts = [operations.counts(state)]
    if state["waiting"]:
        parts.append(f"waiting, since {state['waiting']}")
    elif state["slot"]:
        parts.append(f"now at {plain_time(state['slot'])}")
    return f"Backfill {state['id']}: {', '.join(parts)}"


def _show_result(state: Json, asked: int) -> None:
    for run in state["failures"]:
        what = f"{run['task']} for {plain_time(run['scheduled_for'])}"
        echo(f"Run {run['id']} of {what} {run['outcome']}: {run['reason']}")
    idle = f", {asked - state['slots']:,} had nothing to run" if asked > state["slots"] else ""
    echo(f"B{operations.describe(state)[1:]}{idle}.")
