"""`nexrun schedule:list`."""

import gc
import time
from contextlib import suppress

import click

from nexrun.cli.context import CliContext, NoLedger
from nexrun.cli.display import echo, echo_err, json_option, plain_time, show_json, table
from nexrun.cli.parameters import crontab_options, moment
from nexrun.errors import NexrunError, NotRunning, Unavailable
from nexrun.system import ipc
from nexrun.system.ipc import ask
from nexrun.text import plural, shorten


@click.command("schedule:list")
@click.option("--from", "start", metavar="TIME", help="Show the slots after this time.")
@click.option("--count", type=click.IntRange(1, 1000), default=1, help="How many slots to show.")
@crontab_options
@json_option
@click.pass_obj
def schedule_list(
    context: CliContext,
    start: str | None,
    count: int,
    crontabs: list[tuple[str, bool]],
    as_json: bool,
) -> None:
    """List the tasks, with their next slots and their state."""
    gc.disable()
    app = context.app(crontabs, optional=context.state.has(ipc.CONTROL))
    from nexrun.operations import listing
    from nexrun.tasks.task import next_slots
    from nexrun.triggers.zones import machine_zone

    now = int(time.time() * 1000)
    after = (
        moment("--from", start, app.timezone or machine_zone(), now, past=False) if start else now
    )
    for task in app.tasks.values():
        if task.timing.business is not None:
            next_slots(task, after, count)  # which raises beyond its calendar
    statuses, live = listing.TaskStatuses(now), []
    try:
        with suppress(NoLedger), context.ledger() as ledger:
            statuses = listing.statuses(ledger)
    except NexrunError as error:
        echo_err(f"Warning: the tasks' state is not shown, since {error}.")
    try:
        if not crontabs:
            live = ask(
                context.state, "added_tasks", known=list(app.tasks), after=after, count=count
            )
    except Unavailable as error:
        echo_err(f"Warning: {error}.")
    except NotRunning as error:
        if not as_json:
            echo_err(f"Note: {error}.")
    added = [row for row in live if "absent" not in row]
    if absent := [row["absent"] for row in live if "absent" in row]:
        echo_err(
            f"Note: the running daemon lacks {plural(len(absent), 'task')} of this code, until "
            f"`nexrun reload`: {shorten(', '.join(absent), 300)}"
        )
    rows = [*listing.rows(app.tasks.values(), app.tasks, statuses, after, count), *added]
    if as_json:
        show_json(rows)
    elif not rows:
        echo("There are no tasks.")
    else:
        cells = []
        for row in rows:
            first, *later = map(plain_time, row["next"] or [None])
            last = row["last"] or {"outcome": ""}
            cells.append(
                (
                    row["name"],
                    row["schedule"],
                    first,
                    row["timezone"],
                    row["state"],
                    last["outcome"],
                )
            )
            cells += [("", "", slot, "", "", "") for slot in later]
        table(("Task", "Schedule", "Next", "Zone", "State", "Last"), cells)
