"""`nexrun schedule:run`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from nexrun.cli.client import NotRunning, ask
from nexrun.cli.display import json_option, note, show_json
from nexrun.cli.parameters import crontab_options
from nexrun.cli.screen import Screen
from nexrun.cli.site import Site
from nexrun.errors import NexrunError
from nexrun.schedule.durations import brief
from nexrun.text import quoted


@click.command("schedule:run")
@click.argument("task")
@click.option("--for", "when", metavar="TIME", help="What the run sees as its scheduled_for.")
@crontab_options
@json_option
@click.pass_obj
def run(
    site: Site, task: str, when: str | None, crontabs: list[tuple[str, bool]], as_json: bool
) -> None:
    """Run a task now, show its output, and exit with its result."""
    started: list[str] = []
    screen = Screen()

    def take(stream: str, text: str) -> None:
        if stream == "started":
            started.append(text)
        else:
            screen.show("stderr" if as_json else stream, text)

    try:
        result = ask(site.state, "run", patience=None, take=take, task=task, when=when)
    except NotRunning as error:
        note(f"Note: {error}. The task runs in this process.")
        result = _run_here(site, crontabs, take, task, when)
    except KeyboardInterrupt:
        for id in started:
            note(f"\nRun {id} goes on in the daemon; end it with: nexrun schedule:kill {id}")
        sys.exit(130)
    except NexrunError as error:
        if str(error).startswith("there is no task") and _is_in_code(site, crontabs, task):
            raise NexrunError(
                f"{quoted(task)} is in the code, but not in the running daemon; "
                "load it with `nexrun reload`"
            ) from None
        raise
    finally:
        screen.finish()
    if as_json:
        show_json(result)
    else:
        if result["traceback"]:
            note(result["traceback"])
        took = "" if result["seconds"] is None else f" in {brief(result['seconds'])}"
        reason = f": {result['reason']}" if result["reason"] else ""
        note(f"Run {result['id']} of {result['task']} {result['outcome']}{took}{reason}")
    sys.exit(result["exit_code"])


def _is_in_code(site: Site, crontabs: list[tuple[str, bool]], task: str) -> bool:
    with suppress(NexrunError):
        tasks = site.app(crontabs).tasks
        from nexrun.operations.reports import pick

        return bool(pick(task, tasks, site.state))
    return False


def _run_here(
    site: Site,
    crontabs: list[tuple[str, bool]],
    take: Callable[[str, str], None],
    task: str,
    when: str | None,
) -> Any:
    """As a peer on the ledger that schedules nothing, so that locks and history still hold."""
    app = site.app(crontabs)
    from nexrun.daemon.service import Service
    from nexrun.daemon.tenancy import own_the_process
    from nexrun.system.logs import log

    log.set_level("critical")  # the run's output and result are shown as they are
    own_the_process()
    target = site.target_beside(crontabs)
    service = Service(app, site.state, site.ledger_url, target and str(target), "one-off")
    try:
        tasks = [app.tasks[service.operations.name(task)]]
        service.prepare(tasks)
        service.engine.add(tasks)
        service.on_signals(0, lambda: service.engine.cancel_runs("its command was interrupted"))
        return service.operations.run(take, task, when)
    finally:
        service.stop(0)
