"""`in_daemon=True` commands, which run in the worker for someone else's terminal."""

from collections.abc import Callable, Sequence

import click
import gevent
from gevent.event import Event
from greenlet import getcurrent, greenlet

from nexrun.protocol.messages import Answer, CommandOutput, ToScheduler
from nexrun.registry import Registry
from nexrun.text import quoted
from nexrun.worker import capture
from nexrun.worker.click_command import invoke
from nexrun.worker.deadlines import Cancelled
from nexrun.worker.outcome import result_of

_MAX_UNREAD_LEN = 1024 * 1024


class DaemonCommands:
    def __init__(self, app: Registry, send: Callable[[ToScheduler], object]) -> None:
        self._app, self._send = app, send
        self._running: dict[int, tuple[greenlet, Event]] = {}

    def start(self, request: int, argv: Sequence[str]) -> None:
        if argv and argv[0] in self._app.in_daemon:
            gevent.spawn_raw(self._run, request, argv)
        else:
            error = f"the daemon has no such command: {quoted(argv[:1])}; nexrun reload"
            self._send(Answer(request, None, error))

    def on_more_output(self, request: int) -> None:
        if request in self._running:
            self._running[request][1].set()

    def cancel_all(self, reason: str) -> None:
        for runner, _ in self._running.values():
            gevent.kill(runner, Cancelled(reason))

    def _run(self, request: int, argv: Sequence[str]) -> None:
        caught_up, unread = Event(), 0

        def relay(stream: str, text: str) -> None:
            nonlocal unread
            if request in self._running:  # a greenlet that it started may outlive it
                unread += len(text)
                waits = unread > _MAX_UNREAD_LEN
                self._send(CommandOutput(request, stream, text, waits))
                if waits:
                    caught_up.clear()
                    caught_up.wait()
                    unread = 0

        self._running[request], code = (getcurrent(), caught_up), 1
        capture.relay.set(relay)
        try:
            code = self._exit_code(argv, relay)
        finally:
            del self._running[request]
            self._send(Answer(request, code))

    def _exit_code(self, argv: Sequence[str], relay: Callable[[str, str], None]) -> int:
        try:
            invoke(self._app.commands, argv)
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except click.Abort:
            relay("stderr", "\nAborted: a command in the daemon has no stdin.\n")
            return 1
        except BaseException as error:
            result = result_of(error)
            if result.reason and not (
                isinstance(error, SystemExit) and isinstance(error.code, int)
            ):
                relay("stderr", f"{result.traceback or result.reason}\n")
            return result.exit_code
        return 0
