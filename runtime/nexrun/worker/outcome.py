"""From an exception to the result that the scheduler gets, and back for the hooks."""

import click

from nexrun.protocol.messages import SUCCEEDED, Result
from nexrun.system.tracebacks import full_text, summary
from nexrun.tasks.task import type_name
from nexrun.text import shorten
from nexrun.worker.deadlines import Cancelled, DeadlineExceeded


class RunFailed(Exception):
    """Stands for what ended a run in another process. `code` is its exit code."""

    def __init__(self, reason: str, traceback: str = "", code: int = 1) -> None:
        super().__init__(reason)
        self.traceback, self.code = traceback, code


def result_of(error: BaseException) -> Result:
    try:
        result = _result_of(error)
    except Exception:  # reading an exception runs its author's code
        result = Result("failed", summary(error), full_text(error))
    if result is SUCCEEDED:
        return result
    return result._replace(error_types=tuple(map(type_name, type(error).__mro__)))


def _result_of(error: BaseException) -> Result:
    if isinstance(error, DeadlineExceeded | Cancelled):
        outcome = "timed_out" if isinstance(error, DeadlineExceeded) else "cancelled"
        return Result(outcome, str(error), full_text(error, users_only=True))
    if isinstance(error, SystemExit):
        if not (code := error.code):
            return SUCCEEDED
        if isinstance(code, int):
            return Result("failed", f"exit code {code}", exit_code=code if 0 < code < 256 else 1)
        return Result("failed", summary(error))
    if isinstance(error, RunFailed):
        return Result("failed", str(error), error.traceback, exit_code=error.code)
    if isinstance(error, click.ClickException):
        return Result("failed", shorten(str(error.format_message()), 500))
    return Result("failed", summary(error), full_text(error))


def error_for(result: Result, timeout: float | None) -> BaseException | None:
    """What `run.error` is where the exception itself is not at hand."""
    if result.outcome == "timed_out":
        return DeadlineExceeded(timeout)
    if result.outcome == "cancelled":
        return Cancelled(result.reason)
    if result.outcome in ("failed", "interrupted"):
        return RunFailed(result.reason or "", result.traceback, result.exit_code)
    return None
