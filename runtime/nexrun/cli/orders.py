"""Pausing, resuming and killing. Orders go through the ledger, so they hold for every daemon."""

import sys

import click

from nexrun.cli.client import NoAnswer, NotRunning, ask
from nexrun.cli.display import json_option, note, say, show_json
from nexrun.cli.parameters import DURATION
from nexrun.cli.site import Site
from nexrun.ledger.orders import KILLED, order_kill
from nexrun.operations.killing import await_end
from nexrun.operations.reports import Json, NotFound, pick
from nexrun.system import wire


@click.command("schedule:pause")
@click.argument("task", required=False)
@click.option("--for", "seconds", type=DURATION, help="Resume by itself after this long.")
@click.option("--reason", default="", help="Shown by schedule:why.")
@json_option
@click.pass_obj
def pause(site: Site, task: str | None, seconds: float | None, reason: str, as_json: bool) -> None:
    """Skip a task's slots, or every task's, until resumed."""
    name = _name(site, task)
    with site.reports(writing=True) as reports:
        text = reports.pause(name, seconds, reason)
    _confirm(site, text, as_json)


@click.command("schedule:resume")
@click.argument("task", required=False)
@json_option
@click.pass_obj
def resume(site: Site, task: str | None, as_json: bool) -> None:
    """End a task's pause, or the pause of all."""
    name = _name(site, task)
    with site.reports(writing=True) as reports:
        text = reports.resume(name)
    _confirm(site, text, as_json)


def _name(site: Site, task: str | None) -> str | None:
    if task is None:
        return None
    try:
        with site.reports(writing=True) as reports:
            return task if task in reports.pauses() else reports.task(task)
    except NotFound:
        # A task can be paused before it is first deployed.
        if site.target is not None and not site.state.has(wire.CONTROL):
            return pick(task, site.app().tasks, site.state)
        raise


def _confirm(site: Site, text: str, as_json: bool) -> None:
    if as_json:
        show_json({"message": text, "state_dir": str(site.state)})
        return
    say(f"{text} (in {site.state})")
    try:
        ask(site.state, "ping", patience=1)
    except (NotRunning, NoAnswer) as error:
        note(f"Note: {error}. This holds for it all the same.")


@click.command("schedule:kill")
@click.argument("target", metavar="TASK | RUN_ID")
@json_option
@click.pass_obj
def kill(site: Site, target: str, as_json: bool) -> None:
    """Cancel a run, or all of a task's runs."""
    try:
        runs = ask(site.state, "kill", target=target)
    except (NotRunning, NoAnswer) as error:
        note(f"Note: {error}.")
        runs = _kill_from_outside(site, target)
    if as_json:
        show_json(runs)
    for run in () if as_json else runs:
        who = f"Run {run['id']} of {run['task']}"
        if run["stack"]:
            say(f"{who} was at:\n{run['stack']}")
        if run["outcome"] == "running":
            say(f"{who} has not stopped yet: it may be stuck in C code, or behind a run that is.")
        else:
            say(f"{who} has stopped: {run['outcome']}.")
    sys.exit(any(run["outcome"] == "running" for run in runs))


def _kill_from_outside(site: Site, target: str) -> list[Json]:
    with site.reports(writing=True) as reports:
        ids = [line.id for line in reports.targets(target)]
        for id in ids:
            order_kill(reports.db, id, KILLED)

    def look() -> list[Json]:
        with site.reports() as reports:
            return reports.after_kill(ids)

    return await_end(site.state, look)
