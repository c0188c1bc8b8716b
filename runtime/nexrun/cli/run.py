"""`nexrun schedule:run`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from nexrun.cli.client import NotRunning, ask
from nexrun.cli.context import CliContext
from nexrun.cli.display import echo_err, json_option, show_json
from nexrun.cli.live_output import Screen
from nexrun.cli.parameters import crontab_options
from nexrun.errors import NexrunError
from nexrun.text import quoted
from nexrun.triggers.durations import format_duration


@click.command("schedule:run")
@click.argument("task")
@click.option("--for", "when", metavar="TIME", help="What the run sees as its scheduled_for.")
@crontab_options
@json_option
@click.pass_obj
def run(
    context: CliContext,
    task: str,
    when: str | None,
    crontabs: list[tuple[str, bool]],
    as_json: bool,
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
        result = ask(context.state, "run", timeout=None, take=take, task=task, when=when)
    except NotRunning as error:
        echo_err(f"Note: {error}. The task runs in this process.")
        result = _run_here(context, crontabs, take, task, when)
    except KeyboardInterrupt:
        for id in started:
            echo_err(f"\nRun {id} goes on in the daemon; end it with: nexrun schedule:kill {id}")
        sys.exit(130)
    except NexrunError as error:
        if str(error).startswith("there is no task") and _is_in_code(context, crontabs, task):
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
            echo_err(result["traceback"])
        took = "" if result["seconds"] is None else f" in {format_duration(result['seconds'])}"
        reason = f": {result['reason']}" if result["reason"] else ""
        echo_err(f"Run {result['id']} of {result['task']} {result['outcome']}{took}{reason}")
    sys.exit(result["exit_code"])


def _is_in_code(context: CliContext, crontabs: list[tuple[str, bool]], task: str) -> bool:
    with suppress(NexrunError):
        tasks = context.app(crontabs).tasks
        from nexrun.operations.ledger_api import pick

        return bool(pick(task, tasks, context.state))
    return False


def _run_here(
    context: CliContext,
    crontabs: list[tuple[str, bool]],
    take: Callable[[str, str], None],
    task: str,
    when: str | None,
) -> Any:
    """As a peer on the ledger that schedules nothing, so that locks and history still hold."""
    app = context.app(crontabs)
    from nexrun.daemon.service import Service
    from nexrun.daemon.tenancy import own_the_process
    from nexrun.system.logs import log

    log.set_level("critical")  # the run's output and result are shown as they are
    own_the_process()
    target = context.target_beside(crontabs)
    service = Service(app, context.state, context.ledger_url, target and str(target), "one-off")
    try:
        tasks = [app.tasks[service.operations.name(task)]]
        service.prepare(tasks)
        service.engine.add(tasks)
        service.on_signals(0, lambda: service.engine.cancel_runs("its command was interrupted"))
        return service.operations.run(take, task, when)
    finally:
        service.stop(0)
