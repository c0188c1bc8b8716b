"""Attempts of shell and isolated tasks. The scheduler starts, times and ends them itself."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from math import inf

from nexrun.output import RunOutput
from nexrun.protocol.channel import BufferedConnection
from nexrun.protocol.messages import (
    SUCCEEDED,
    Environment,
    Printed,
    Result,
    RunIsolated,
    StepDone,
    Write,
    deadline_passed,
)
from nexrun.scheduler.processes import CannotStart, ChildProcess
from nexrun.scheduler.run import Coroutine, Run
from nexrun.system.logs import log
from nexrun.system.spawn import exit_text, socket_pair, worker_command
from nexrun.tasks.spec import Isolated
from nexrun.tasks.work import Shell
from nexrun.timers.clock import Clock

_EXCEPTION = ("builtins.Exception", "builtins.BaseException")


class ProcessRuns:
    def __init__(
        self, clock: Clock, app: str | None, state_dir: str, wake: Callable[[Run], object]
    ) -> None:
        self._clock = clock
        self._app, self._state_dir = app, state_dir
        self._wake = wake

    def attempt(
        self, run: Run, environment: Environment, output: Callable[[], RunOutput]
    ) -> Coroutine[Result]:
        clock, program, timeout = self._clock, run.spec.program, run.spec.policy.timeout
        deadline = clock.monotonic() + (timeout or inf)
        info = run.info()
        variables = info.variables()
        exit_codes: list[int] = []
        reported: list[Result] = []  # by an isolated run itself

        def on_exit(code: int) -> None:
            exit_codes.append(code)
            self._wake(run)

        def on_message(message: object) -> None:
            if isinstance(message, Write):
                log.write_line(message.data)
            elif isinstance(message, Printed):
                output().extend(message.stream, message.text)
            elif isinstance(message, StepDone) and message.result is not None:
                reported.append(message.result)

        def on_output(text: str) -> None:
            output().printed("stdout", text)

        with ExitStack() as stack:
            try:
                if isinstance(program, Isolated):
                    ours, theirs = socket_pair()
                    stack.callback((connection := BufferedConnection(ours)).close)
                    try:
                        command = Shell(
                            (*worker_command("isolated"), str(theirs)), env=info.variables()
                        )
                        child = ChildProcess(command, environment, on_output, on_exit, [theirs])
                    finally:
                        os.close(theirs)
                    connection.listen(on_message)
                    stack.callback(connection.drain)
                    connection.send(self._request(run, program, environment, deadline))
                else:
                    assert program is not None
                    command = info.told_to(program)
                    child = ChildProcess(command, environment, on_output, on_exit)
            except CannotStart as error:
                return Result("failed", str(error), "", _EXCEPTION, 127)
            except OSError as error:  # no descriptors left
                return Result(
                    "failed", f"it could not start: {error.strerror}", "", _EXCEPTION, 127
                )
            while not exit_codes and not run.cancel_reason and clock.monotonic() < deadline:
                yield deadline - clock.monotonic()
            cut, cancel_reason = not exit_codes, run.cancel_reason
            child.terminate()
            while not exit_codes:
                yield inf
        if cut:
            ending = (
                Result("cancelled", cancel_reason) if cancel_reason else deadline_passed(timeout)
            )
            return ending._replace(traceback=reported[0].traceback if reported else "")
        if reported:
            return reported[0]
        if not (code := exit_codes[0]):
            return SUCCEEDED
        reason = f"{'its process ended: ' * isinstance(program, Isolated)}{exit_text(code)}"
        return Result("failed", reason, "", _EXCEPTION, code if code > 0 else 128 - code)

    def _request(
        self, run: Run, program: Isolated, environment: Environment, deadline: float
    ) -> RunIsolated:
        return RunIsolated(
            self._app,
            self._state_dir,
            environment.path,
            program.pickled_work,
            run.info(),
            run.spec.policy.timeout,
            deadline,
            log.settings,
        )
