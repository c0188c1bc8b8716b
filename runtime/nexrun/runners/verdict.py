"""What an exception means for the run that raised it."""

from typing import NamedTuple

import click

from nexrun.runners.guard import Cancelled, Deadline
from nexrun.runners.isolated import RemoteError, kind_name
from nexrun.runners.process import ProcessFailed
from nexrun.system.tracebacks import full_text, summary
from nexrun.text import shorten


class Verdict(NamedTuple):
    outcome: str
    reason: str | None = None
    traceback: str = ""


def verdict_on(error: BaseException) -> Verdict:
    try:
        return _verdict_on(error)
    except Exception:  # reading an exception runs its author's code
        return Verdict("failed", summary(error), full_text(error))


def _verdict_on(error: BaseException) -> Verdict:
    if isinstance(error, Deadline | Cancelled):
        outcome = "timed_out" if isinstance(error, Deadline) else "cancelled"
        return Verdict(outcome, str(error), full_text(error, users_only=True))
    if isinstance(error, SystemExit):
        if not error.code:
            return Verdict("succeeded")
        code = error.code
        return Verdict("failed", f"exit code {code}" if isinstance(code, int) else summary(error))
    if isinstance(error, RemoteError):
        return Verdict("failed", str(error), error.traceback)
    if isinstance(error, ProcessFailed):
        return Verdict("failed", str(error))
    if isinstance(error, click.ClickException):
        return Verdict("failed", shorten(str(error.format_message()), 500))
    return Verdict("failed", summary(error), full_text(error))


def is_one_of(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    if isinstance(error, RemoteError):
        return any(kind_name(kind) in error.kinds for kind in kinds)
    return isinstance(error, kinds)


def exit_code(outcome: str, error: BaseException | None) -> int:
    """For a terminal that waited for the run."""
    code = error.code if isinstance(error, SystemExit | ProcessFailed | RemoteError) else None
    return 0 if outcome == "succeeded" else code if isinstance(code, int) and 0 < code < 256 else 1
