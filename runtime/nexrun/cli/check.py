"""`nexrun check`."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import click

from nexrun.cli.context import CliContext, NoLedger
from nexrun.cli.display import echo, json_option, show_json
from nexrun.cli.parameters import crontab_options
from nexrun.errors import NexrunError
from nexrun.system.requirements import check_event_loop, check_system, is_linux
from nexrun.text import plural

if TYPE_CHECKING:
    from nexrun.tasks.task import Task


@click.command()
@crontab_options
@json_option
@click.pass_obj
def check(context: CliContext, crontabs: list[tuple[str, bool]], as_json: bool) -> None:
    """Load and validate the app, and say what the next clock change does to it."""
    if is_linux():
        check_system()
    app = context.app(crontabs)
    check_event_loop()
    from nexrun.daemon.options import Options
    from nexrun.daemon.sockets import http_address
    from nexrun.ledger.database import connect, is_postgres
    from nexrun.observers.receivers import receivers
    from nexrun.protocol.codec import encode
    from nexrun.protocol.messages import AddTasks
    from nexrun.tasks.dst_report import next_changes
    from nexrun.tasks.pipelines import parents_of
    from nexrun.tasks.spec import program_of, specs_of
    from nexrun.tasks.validation import check_tasks

    tasks = list(app.tasks.values())
    if http := Options.resolve({}, os.environ).http:
        http_address(http)
    connect(context.ledger_url, context.state)  # which only refuses what could never work
    check_tasks(tasks, is_postgres(context.ledger_url))
    encode(AddTasks(specs_of(tasks, lambda task: program_of(task, True, True))))
    receivers(app.alerts)
    warnings = [*_unmailed(tasks), *_missing_tasks(context, tasks)]
    warnings += _ending_calendars(tasks, now := int(time.time() * 1000))
    if not is_linux():
        warnings.append("`nexrun serve` needs Linux, so it will not start on this machine")
    if not tasks:
        hint = "no crontab line is a job" if crontabs else "@app.schedule may be missing"
        warnings.append(f"there are no tasks: {hint}")
    changes = next_changes(tasks, now)
    if as_json:
        found = [change._asdict() for change in changes]
        show_json({"tasks": len(tasks), "warnings": warnings, "clock_changes": found})
        return
    followers = sum(bool(parents_of(task)) for task in tasks)
    among = f" ({followers:,} of them {'a follower' if followers == 1 else 'followers'})"
    counts = plural(len(tasks), "task") + among * bool(followers)
    echo(f"OK: {counts}, {plural(len(app.commands), 'command')}.")
    for warning in warnings:
        echo(f"Warning: {warning}.")
    for change in changes:
        echo(f"\n{change.text}{':' if change.effects else '. No task is affected.'}")
        for name, effect in islice(change.effects.items(), 30):
            echo(f"  {name}: {effect}")
        if len(change.effects) > 30:
            echo(f"  ... and {len(change.effects) - 30:,} more: see --json")
    if tasks and not changes:
        echo("No clock change is coming in the tasks' time zones.")


def _unmailed(tasks: Iterable[Task]) -> list[str]:
    from nexrun.observers.mail import sendmail

    mails = (getattr(task.work, "mail", None) for task in tasks)
    if any(mail and mail.asked for mail in mails) and sendmail() is None:
        return [
            "MAILTO is set, but this machine has no sendmail; output is only kept in the ledger"
        ]
    return []


def _ending_calendars(tasks: Iterable[Task], now: int) -> list[str]:
    """Those that end within a year. One that has ended is an error."""
    from nexrun.tasks.task import require_calendar
    from nexrun.triggers.timing import beyond_calendar
    from nexrun.triggers.zones import DAY

    problems: dict[str | None, None] = {}
    for task in [task for task in tasks if task.timing.business is not None]:
        require_calendar(task, now, now)
        problems[beyond_calendar(task.trigger, now, now + 366 * DAY)] = None
    return list(filter(None, problems))


def _missing_tasks(context: CliContext, tasks: Iterable[Task]) -> list[str]:
    from nexrun.ledger.database import LedgerAccessError, LedgerFormatError

    try:
        with suppress(NoLedger), context.ledger() as ledger:
            return ledger.missing_tasks(task.name for task in tasks)
    except LedgerAccessError, LedgerFormatError:
        raise  # as `serve` does
    except NexrunError as error:
        return [str(error)]
    return []
