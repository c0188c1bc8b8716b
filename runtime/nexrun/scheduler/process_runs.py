"""Attempts of shell and isolated tasks. The scheduler starts, times and ends them itself."""

from collections.abc import Callable
from functools import partial
from math import inf

from nexrun.errors import NexrunError
from nexrun.output import RunOutput
from nexrun.protocol.messages import SUCCEEDED, Environment, Result, deadline_passed
from nexrun.scheduler.isolated_pool import IsolatedPool
from nexrun.scheduler.processes import CannotStart, ChildProcess, failure
from nexrun.scheduler.run import Coroutine, Run
from nexrun.system.spawn import exit_text
from nexrun.tasks.work import Shell
from nexrun.timers.clock import Clock

Output = Callable[[], RunOutput]


class ProcessRuns:
    """`on_start` is told when an attempt begins, or turns out to be unable to."""

    def __init__(
        self,
        clock: Clock,
        isolated: IsolatedPool,
        wake: Callable[[Run], object],
        on_start: Callable[[Run, float], object],
    ) -> None:
        self._clock = clock
        self._isolated = isolated
        self._wake = wake
        self._on_start = on_start

    def attempt(self, run: Run, environment: Environment, output: Output) -> Coroutine[Result]:
        try:
            if isinstance(program := run.spec.program, Shell):
                return (yield from self._shell(run, program, environment, output))
            return (yield from self._python(run, environment, output))
        except (CannotStart, NexrunError) as error:
            reason = str(error)
        except OSError as error:  # no descriptors left
            reason = f"it could not start: {error.strerror}"
        self._begin(run)
        return failure(reason, 127)

    def _shell(
        self, run: Run, program: Shell, environment: Environment, output: Output
    ) -> Coroutine[Result]:
        deadline = self._begin(run)
        program = run.info().told_to(program)
        child = ChildProcess(
            lambda text: output().printed("stdout", text), partial(self._wake, run)
        )
        child.start(program, environment)
        if cut := (yield from self._await_exit(run, child, deadline)):
            return cut
        return (
            failure(exit_text(child.exit_code), child.exit_code) if child.exit_code else SUCCEEDED
        )

    def _python(self, run: Run, environment: Environment, output: Output) -> Coroutine[Result]:
        process = self._isolated.take(run, environment)
        process.assign(output, partial(self._wake, run))
        while process.loading and run.cancel_reason is None:
            yield inf
        deadline = inf
        if run.cancel_reason is None:
            process.begin(run, environment, deadline := self._begin(run))
        if cut := (yield from self._await_exit(run, process, deadline)):
            return cut._replace(traceback=process.result.traceback if process.result else "")
        if process.result is not None:
            return process.result
        code = process.exit_code
        return failure(f"its process ended: {exit_text(code)}", code) if code else SUCCEEDED

    def _begin(self, run: Run) -> float:
        """Returns the attempt's deadline."""
        self._on_start(run, now := self._clock.monotonic())
        return now + (run.spec.policy.timeout or inf)

    def _await_exit(
        self, run: Run, child: ChildProcess, deadline: float
    ) -> Coroutine[Result | None]:
        """Returns a result if the child had to be ended."""
        clock = self._clock
        while child.exit_code is None and not run.cancel_reason and clock.monotonic() < deadline:
            yield deadline - clock.monotonic()
        if child.exit_code is not None:
            return None
        reason = run.cancel_reason
        child.terminate()
        while child.exit_code is None:
            yield inf
        return Result("cancelled", reason) if reason else deadline_passed(run.spec.policy.timeout)
