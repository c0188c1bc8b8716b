"""The daemon's side of `.isolated()`: a fresh interpreter that rebuilds the task and runs it."""

import json
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from nexrun.runners import capture
from nexrun.runners.process import Pipe, ProcessFailed, run_program
from nexrun.runners.run import Run
from nexrun.system.logs import LEVELS, log
from nexrun.system.tracebacks import summary
from nexrun.tasks.task import Task
from nexrun.tasks.work import Call, Shell

_LONGEST_MESSAGE = 1024 * 1024


class Request(NamedTuple):
    app: str | None
    state: str
    path: list[str]
    task: str
    work: bytes | None  # none if loading the app defines the task
    zone: str
    id: int
    slot: int
    attempt: int
    seconds_left: float | None
    log_level: int


class RemoteError(Exception):
    """What an isolated run raised. `kinds` names its class and that class's bases."""

    def __init__(self, reason: str, traceback: str, kinds: list[str], code: int) -> None:
        super().__init__(reason)
        self.traceback, self.kinds, self.code = traceback, kinds, code


def kind_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Isolation:
    """`loaded` holds the tasks that loading `app` defines, which a child finds by name."""

    def __init__(self, app: str | None, state: str, loaded: Mapping[str, Task]) -> None:
        self._app, self._state = app, state
        self._loaded = {n: task for n, task in loaded.items() if app and task.policy.isolated}

    def pack(self, task: Task) -> bytes | None:
        """Raises if no child could rebuild the task's work."""
        if self._loaded.get(task.name) is task:
            return None
        try:
            packed = pickle.dumps(task.work)
        except Exception as error:
            problem = summary(error)
        else:
            if b"__main__" not in packed and (self._app or type(task.work) is Call):
                return packed
            problem = "it belongs to the running program"
        raise task.error(
            f"the fresh process of an isolated run cannot rebuild this work ({problem}); "
            "use a function at the top level of a module, with plain arguments"
        )

    def run(self, run: Run) -> None:
        task, clock = run.account.task, run.executor.clock
        left = run.guard.deadline - clock.monotonic() if run.guard and task.policy.timeout else None
        request = Request(
            app=self._app,
            state=self._state,
            path=sys.path,
            task=task.name,
            work=self.pack(task),
            zone=str(task.zone),
            id=run.id,
            slot=run.slot,
            attempt=run.attempt,
            seconds_left=left,
            log_level=log.level,
        )
        results: list[dict[str, Any]] = []
        messages = Pipe(_lines(partial(_heard, run, results)))
        argv = (sys.executable, "-P", "-u", "-m", "nexrun.daemon", "child", str(messages.inlet))
        work = Shell(argv, stdin=pickle.dumps(tuple(request)))
        try:
            run_program(work, Pipe(partial(capture.printed, run, "stdout")), messages)
        except ProcessFailed as error:
            if not results:
                raise ProcessFailed(f"its process ended: {error}", error.code) from None
        except BaseException:
            run.traceback = results[0]["traceback"] if results and results[0] else ""
            raise
        if results and results[0]:
            raise RemoteError(**results[0])


def _lines(take: Callable[[str], object]) -> Callable[[str], None]:
    rest = ""

    def feed(text: str) -> None:
        nonlocal rest
        *lines, rest = (rest[-_LONGEST_MESSAGE:] + text).split("\n")
        for line in lines:
            take(line)

    return feed


def _heard(run: Run, results: list[dict[str, Any]], line: str) -> None:
    """The child sends its log lines, and at the end its result."""
    try:
        fields = json.loads(line)
    except ValueError:
        return
    if (level := fields.pop("level", None)) in LEVELS:
        rest = {k: v for k, v in fields.items() if k not in ("timestamp", "event", "task", "run")}
        capture.logged(run, level, fields["event"], rest)
    else:
        results.append(fields)
