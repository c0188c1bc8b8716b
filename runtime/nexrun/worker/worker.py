"""An app at work: its start and stop, its tasks' specs, and what the scheduler asks of it."""

import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from itertools import islice
from typing import Any

import gevent
from gevent.event import Event

from nexrun import aio, timers
from nexrun.config import changed_variables, own_variables
from nexrun.delivery_queue import finish_deliveries
from nexrun.errors import NexrunError
from nexrun.protocol import messages
from nexrun.protocol.messages import AddTasks, Answer, AppSettings, Ready, RemoveTask, ToScheduler
from nexrun.registry import Registry
from nexrun.system.imports import when_imported
from nexrun.system.logs import log
from nexrun.system.tracebacks import full_text
from nexrun.tasks.spec import Program, TaskSpec, program_of, specs_of
from nexrun.tasks.task import Task
from nexrun.tasks.validation import check_tasks
from nexrun.text import join_words, plural
from nexrun.timers.user_timers import name_of
from nexrun.worker import capture, deadlines, process_state
from nexrun.worker.commands import DaemonCommands
from nexrun.worker.loader import AppError
from nexrun.worker.process_setup import adapt_python
from nexrun.worker.run import running_run
from nexrun.worker.runner import Runner

_MAX_TIMERS_LISTED = 1000
_CALLBACKS_TIMEOUT_SECONDS, _EVENT_HOOKS_TIMEOUT_SECONDS = 2.0, 5.0


class Worker:
    """`has_app`: an isolated run can load the app from disk, and find its tasks there by name."""

    def __init__(
        self, app: Registry, runner: Runner, send: Callable[[ToScheduler], object], has_app: bool
    ) -> None:
        self.app, self.runner = app, runner
        self.exit_requested = Event()
        self._send = send
        self._has_app = has_app
        self._in_code = {name: task for name, task in app.tasks.items() if task.policy.isolated}
        self._commands = DaemonCommands(app, send)
        self._shared_ledger = self._ready = False

    def prepare(self, tasks: Sequence[Task], shared_ledger: bool) -> None:
        """Everything that can fail before any of the app's code has run."""
        self._shared_ledger = shared_ledger
        self.check(tasks)
        capture.route_streams()
        capture.route_logging()
        process_state.separate_runs()
        when_imported("asyncio", aio.adapt_asyncio)
        gevent.Greenlet.add_spawn_callback(_inherit_context)
        if self.runner.watchdog is not None:
            adapt_python()
            log.on_app_error = capture.tell_app
            self.runner.collector.start()
            self.runner.watchdog.start()

    def call_start_hooks(self) -> None:
        self.app.sink, variables = self, own_variables()
        timers.registry.thaw()
        for hook in self.app.start_hooks:
            try:
                aio.call(hook)
            except NexrunError:
                raise
            except (Exception, SystemExit) as error:
                raise AppError(f"the hook {name_of(hook)} failed:\n{full_text(error)}") from None
        if late := changed_variables(variables):
            raise NexrunError(
                f"{join_words(late)} was set in on_start, which is too late to apply; "
                "set it before App() is made"
            )

    def send_ready(self, tasks: Sequence[Task], files: Sequence[str] = ()) -> None:
        self.runner.environment.share_all()
        self._send(Ready(self.specs_of(tasks), bool(self.app.event_hooks), list(files)))
        self._ready = True

    def add(self, tasks: Sequence[Task]) -> None:
        self.check(tasks)
        if self._ready:
            if any(task.policy.isolated for task in tasks):
                self.runner.environment.send()  # with the path from which they are imported
            self._send(AddTasks(self.specs_of(tasks)))

    def remove(self, name: str) -> None:
        if self._ready:
            self._send(RemoveTask(name))

    def specs_of(self, tasks: Sequence[Task]) -> list[TaskSpec]:
        return specs_of(tasks, self._program_of)

    def receive(self, message: messages.ToWorker) -> None:
        """Called in the hub."""
        match message:
            case messages.StartRuns():
                self.runner.on_start_runs(message)
            case messages.Step():
                self.runner.on_step(message)
            case messages.Cancel():
                self.runner.on_cancel(*message)
            case messages.Detach():
                self.runner.on_detach(message.ticket)
            case messages.Notify():
                self.runner.event_hooks.deliver(message)
            case messages.Request(op="command"):
                self._commands.start(message.id, message.argv)
            case messages.Request():
                self._send(Answer(message.id, _answer(message.op)))
            case messages.MoreOutput():
                self._commands.on_more_output(message.request)
            case messages.CancelCommands():
                self._commands.cancel_all(message.reason)
            case messages.Drain():
                drop_timers()
            case messages.Exit():
                self.exit_requested.set()

    def finish(self, call_stop_hooks: bool) -> None:
        """After the last run: end the timer callbacks that have begun, and call `on_stop`."""
        callbacks = timers.registry.waiting
        _wait_until_empty(callbacks, _CALLBACKS_TIMEOUT_SECONDS)
        for callback in callbacks:
            gevent.kill(callback)
        _wait_until_empty(callbacks, 1)
        callbacks.clear()
        timers.use(timers.registry)
        for hook in self.app.stop_hooks if call_stop_hooks else ():
            try:
                aio.call(hook)
            except BaseException as error:
                log.app_error("hook failed", error, hook=name_of(hook))
        self.app.sink = None
        finish_deliveries(_EVENT_HOOKS_TIMEOUT_SECONDS)
        self.close()

    def close(self) -> None:
        if self.runner.watchdog is not None:
            self.runner.watchdog.stop()
            self.runner.collector.stop()
        gevent.Greenlet.remove_spawn_callback(_inherit_context)
        sys.stdout.flush()
        sys.stderr.flush()

    def check(self, tasks: Sequence[Task]) -> None:
        check_tasks(tasks, self._shared_ledger)
        for task in tasks:
            if task.policy.isolated:
                self._program_of(task)

    def _program_of(self, task: Task) -> Program | None:
        in_code = self._in_code.get(task.name) is task
        return program_of(task, in_code, self._has_app, self.app.run_wrappers)


def settings_of(app: Registry) -> AppSettings:
    return AppSettings(app.limits, app.timezone, app.alerts, app.heartbeat, app.name)


def drop_timers() -> None:
    """From now on, no timer fires but a run's own."""
    if dropped := timers.ids():
        names = sorted({info["callback"] for id in dropped[:100] if (info := timers.info(id))})
        log.info(f"{plural(len(dropped), 'timer')} dropped", callbacks=", ".join(names))
        timers.clear_all()
    timers.drop_new_unless(running_run)
    timers.registry.thaw()


def _answer(op: str) -> Any:
    if op == "timers":
        shown = sorted(islice(timers.registry.queue.live, _MAX_TIMERS_LISTED))
        return timers.stats() | {"timers": [timers.info(id) for id in shown]}
    if op == "pause timers":
        timers.registry.freeze()
    elif op == "resume timers":
        timers.registry.thaw()
    return {"timers": timers.stats()["pending"], "abandoned": len(deadlines.abandoned)}


def _inherit_context(child: gevent.Greenlet[..., object]) -> None:
    """A greenlet that a run starts prints and logs as that run."""
    if child.gr_context is None and (running_run() or capture.relay.get()):
        child.gr_context = copy_context()


def _wait_until_empty(greenlets: set[Any], seconds: float) -> None:
    with gevent.Timeout(seconds, False):
        while greenlets:
            gevent.sleep(0.01)
