"""`nexrun schedule:run`."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import click

from nexrun.cli.context import CliContext
from nexrun.cli.display import echo_err, json_option, show_json
from nexrun.cli.live_output import Screen
from nexrun.cli.parameters import crontab_options
from nexrun.errors import NexrunError, NotFound, NotRunning
from nexrun.system.ipc import ask, exchange
from nexrun.text import quoted
from nexrun.triggers.durations import format_duration


@click.command("schedule:run")
@click.argument("task")
@click.option("--for", "when", metavar="TIME", help="Run it for this slot, with its followers.")
@click.option("--key", help="With --for: the key of the follower's run that is to be repeated.")
@crontab_options
@json_option
@click.pass_obj
def run(
    context: CliContext,
    task: str,
    when: str | None,
    key: str | None,
    crontabs: list[tuple[str, bool]],
    as_json: bool,
) -> None:
    """Run a task now, show its output, and exit with its result."""
    started: list[str] = []
    screen, leave = Screen(), sys.exit

    def take(stream: str, text: str) -> None:
        if stream == "started":
            started.append(text)
        elif stream == "note":
            echo_err(f"Note: {text}.")
        else:
            screen.show("stderr" if as_json else stream, text)

    options = {"when": when} if key is None else {"when": when, "key": key}
    try:
        result = ask(context.state, "run", timeout=None, take=take, task=task, **options)
    except NotRunning as error:
        echo_err(f"Note: {error}. The task runs in this process.")
        result, threads_left = _run_here(context, crontabs, take, task, options)
        leave = _exit_at_once if threads_left else leave
    except KeyboardInterrupt:
        for id in started:
            echo_err(f"\nRun {id} goes on in the daemon; end it with: nexrun schedule:kill {id}")
        sys.exit(130)
    except NotFound:
        if _is_in_code(context, crontabs, task):
            raise NexrunError(
                f"{quoted(task)} is in the code, but not in the running daemon; "
                "load it with `nexrun reload`"
            ) from None
        raise
    finally:
        screen.finish()
    if as_json:
        show_json(result)
    elif result.get("waiting"):
        echo_err(f"Run {result['id']} is left to the next daemon. Waiting: {result['waiting']}")
    else:
        if result["traceback"]:
            echo_err(result["traceback"])
        took = "" if result["seconds"] is None else f" in {format_duration(result['seconds'])}"
        reason = f": {result['reason']}" if result["reason"] else ""
        echo_err(f"Run {result['id']} of {result['task']} {result['outcome']}{took}{reason}")
    leave(result["exit_code"])


def _exit_at_once(code: Any = None, /) -> NoReturn:
    sys.stdout.flush()
    os._exit(code)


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
    options: dict[str, str | None],
) -> tuple[Any, bool]:
    """Under a scheduler of its own that claims no slot, so that locks and history still hold.

    Also returns whether the run was cut and has left threads, which only an exit can end.
    """
    from nexrun.system.patching import patch

    patch()
    import signal
    import socket

    from nexrun.operations.ledger_api import pick
    from nexrun.protocol.messages import Embed
    from nexrun.system.logs import LEVELS, log
    from nexrun.tasks.pipelines import pipeline_of
    from nexrun.worker.embedded import ChildScheduler
    from nexrun.worker.process_setup import own_the_process
    from nexrun.worker.worker import settings_of

    own_the_process()
    app = context.app(crontabs)
    log.level = LEVELS["critical"]  # the run's output and result are shown as they are
    state, target = context.state, context.target_beside(crontabs)
    name = pick(task, app.tasks, state)
    location, settings = target and str(target), settings_of(app)
    request = Embed(
        "one-off", location, str(state), context.ledger_url, settings, log.settings, False
    )
    ours, theirs = socket.socketpair()
    with theirs:
        scheduler = ChildScheduler(app, request, [theirs.fileno()])
    runner = scheduler.worker.runner
    runner.exits_after_run = True
    scheduler.start(lambda: pipeline_of(app.tasks, name), call_start_hooks=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: scheduler.request_stop(0, "its command was interrupted"))
    try:
        asked = {"op": "run", "task": name, **options}
        return exchange(ours, state, asked, None, take), runner.threads_left
    finally:
        scheduler.stop(0, call_stop_hooks=False)
