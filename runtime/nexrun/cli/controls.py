"""Pausing, resuming and killing. These go through the ledger, so they hold for every daemon."""

import sys

import click

from nexrun.cli.context import CliContext
from nexrun.cli.display import echo, echo_err, json_option, show_json
from nexrun.cli.parameters import DURATION
from nexrun.errors import NotFound, NotRunning, Unavailable
from nexrun.operations.ledger_api import Json, pick
from nexrun.system import ipc
from nexrun.system.ipc import ask


@click.command("schedule:pause")
@click.argument("task", required=False)
@click.option("--for", "seconds", type=DURATION, help="Resume by itself after this long.")
@click.option("--until", "end", metavar="TIME", help="Resume by itself then.")
@click.option("--reason", default="", help="Shown by schedule:why.")
@json_option
@click.pass_obj
def pause(
    context: CliContext,
    task: str | None,
    seconds: float | None,
    end: str | None,
    reason: str,
    as_json: bool,
) -> None:
    """Skip a task's slots, or every task's, until resumed."""
    name = _name(context, task)
    with context.ledger(writing=True) as ledger:
        text = ledger.pause(name, seconds, reason, end)
    _confirm(context, text, as_json)


@click.command("schedule:resume")
@click.argument("task", required=False)
@json_option
@click.pass_obj
def resume(context: CliContext, task: str | None, as_json: bool) -> None:
    """End a task's pause, or the pause of all."""
    name = _name(context, task)
    with context.ledger(writing=True) as ledger:
        text = ledger.resume(name)
    _confirm(context, text, as_json)


def _name(context: CliContext, task: str | None) -> str | None:
    if task is None:
        return None
    try:
        with context.ledger(writing=True) as ledger:
            return task if task in ledger.pauses() else ledger.task(task)
    except NotFound:
        # A task can be paused before it is first deployed.
        if context.target is not None and not context.state.has(ipc.CONTROL):
            return pick(task, context.app().tasks, context.state)
        raise


def _confirm(context: CliContext, text: str, as_json: bool) -> None:
    if as_json:
        show_json({"message": text, "state_dir": str(context.state)})
        return
    echo(f"{text} (in {context.state})")
    try:
        ask(context.state, "sync", timeout=3)
    except (NotRunning, Unavailable) as error:
        echo_err(f"Note: {error}. This holds for it all the same.")


@click.command("schedule:kill")
@click.argument("target", metavar="TASK | RUN_ID")
@json_option
@click.pass_obj
def kill(context: CliContext, target: str, as_json: bool) -> None:
    """Cancel a run or a backfill, or all of a task's."""
    try:
        runs = ask(context.state, "kill", target=target)
    except NotRunning as error:
        echo_err(f"Note: {error}.")
        runs = _kill_from_outside(context, target)
    if as_json:
        show_json(runs)
    for run in () if as_json else runs:
        who = f"{'Backfill' if 'slots' in run else 'Run'} {run['id']} of {run['task']}"
        if run["stack"]:
            echo(f"{who} was at:\n{run['stack']}")
        if run["outcome"] == "running":
            echo(f"{who} has not stopped yet: it may be stuck in C code, or behind a run that is.")
        else:
            echo(f"{who} has stopped: {run['outcome']}.")
    sys.exit(any(run["outcome"] == "running" for run in runs))


def _kill_from_outside(context: CliContext, target: str) -> list[Json]:
    """For a run of `schedule:run`, or of another host."""
    from nexrun.operations import kills

    with context.ledger(writing=True) as ledger:
        ids = kills.kill_from_outside(ledger, target)

    def look() -> list[Json]:
        with context.ledger() as ledger:
            return kills.outcomes(ledger, ids)

    return kills.await_end(look)
