"""Errors in using the fluent API, put in the user's terms rather than Python's."""

import inspect
import re
from annotationlib import Format
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from traceback import walk_tb
from typing import Any

from nexrun.errors import ScheduleError
from nexrun.tasks.signatures import signature_error
from nexrun.tasks.task import SourceLocation
from nexrun.text import did_you_mean, quoted

_WITH_ARGUMENTS = {
    "daily": 'for a time of day write .daily_at("02:00")',
    "hourly": "for a minute write .hourly_at(15)",
    "weekly": 'for a day write .weekly_on("monday", "02:00")',
    "monthly": 'for a day write .monthly_on(15, "02:00")',
    "quarterly": 'for a day write .quarterly_on(15, "02:00")',
    "yearly": 'for a day write .yearly_on(6, 15, "02:00")',
}
_LARAVEL = {
    "on_one_server": "That is the default on a shared ledger, so leave it out.",
    "run_in_background": "That is the default, so leave it out.",
    "days_of_month": 'Write .cron("0 0 1,10,20 * *"), with your days.',
    "twice_daily_at": 'Write .twice_daily("1:15", "13:15"), with your times.',
    "exec": "Write .shell().",
    "then": "Write .after().",
}
_SPELLED = (
    *("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
    *("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"),
)
_NUMBERS = dict(zip(_SPELLED, (*range(1, 20), *range(20, 100, 10)), strict=True))


def checked_definer(define: Any, origin: SourceLocation) -> Callable[[object], None]:
    """What `@app.schedule` was given at `origin`, refused if it cannot define tasks."""

    def error(problem: str) -> ScheduleError:
        return ScheduleError(f"{origin}: @app.schedule {problem}")

    if not callable(define):
        given = "" if define is None else f", not {quoted(define)}"
        raise error(f"takes a function{given}; write it above the def, without parentheses")
    if problem := signature_error(define, 1):
        name = getattr(define, "__name__", "")
        raise error(
            f"calls its function with 1 argument ({problem}); give it that one parameter, "
            f"as in def {name if name.isidentifier() else 'tasks'}(schedule):"
        )

    def call(schedule: object) -> None:
        # The result tells, even where a decorator hides what kind of function it is.
        result = define(schedule)
        if isinstance(result, Coroutine):
            result.close()
            raise error("cannot await an async def; drop the async (the jobs may keep theirs)")
        if isinstance(result, Generator | AsyncGenerator):
            raise error("does not run a generator; use a plain def, and remove its yield")

    return call


def nearest_method(name: str, owner: type) -> str:
    """A sentence after a space, or nothing. The nearest spelling may be another frequency."""
    if hint := _LARAVEL.get(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
        return f" {hint}"
    if found := re.fullmatch(r"every_(\w{1,40})_(second|minute|hour|day)s?", name):
        parts = [int(p) if p.isdecimal() else _NUMBERS.get(p, 0) for p in found[1].split("_")]
        if all(parts):
            return f' Write .every("{sum(parts)}{found[2][0]}").'
    return did_you_mean(name, (name for name in dir(owner) if not name.startswith("_")))


class WrongArguments(TypeError):
    """A method of the fluent API was called with arguments that it does not take."""


def explain_wrong_arguments[T](cls: type[T]) -> type[T]:
    """A class decorator: its public methods raise `WrongArguments` where Python would refuse."""

    def wrap(method: Callable[..., object]) -> Callable[..., object]:
        @wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            try:
                return method(*args, **kwargs)
            except TypeError:
                if problem := signature_error(method, len(args), kwargs):
                    raise WrongArguments(_wrong_arguments(method, problem)) from None
                raise

        return call

    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, wrap(method))
    return cls


def explain(error: Exception, schedule: type, group: type, builder: type) -> str | None:
    """Say what was wrong, if `error` comes of misusing one of these classes."""
    if not isinstance(error, AttributeError):
        return str(error) if isinstance(error, WrongArguments) else None
    name, owner = error.name or "", type(error.obj)
    if inspect.isfunction(method := error.obj) and any(
        getattr(cls, method.__name__, None) is method for cls in (schedule, group, builder)
    ):
        return f".{method.__name__} lacks its parentheses; write {_usage(method)}.{name}(...)"
    if owner not in (schedule, group):
        return None
    if hasattr(builder, name):
        return f".{name}() comes after what the task does; write schedule.call(fn).{name}(...)"
    return f"there is no .{name}().{nearest_method(name, owner)}"


def place_of(error: Exception) -> SourceLocation:
    """The last line outside this file."""
    places = [SourceLocation(f.f_code.co_filename, n) for f, n in walk_tb(error.__traceback__)]
    return next(place for place in reversed(places) if place.file != __file__)


def _wrong_arguments(method: Callable[..., object], problem: str) -> str:
    name, usage = method.__name__, _usage(method)
    if usage == f".{name}()":
        return f"{usage} takes no arguments; {_WITH_ARGUMENTS.get(name, 'drop them')}"
    return f".{name}(): {problem}; write {usage}"


def _usage(fn: Callable[..., object]) -> str:
    _, *parameters = inspect.signature(fn, annotation_format=Format.STRING).parameters.values()
    return f".{fn.__name__}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"
