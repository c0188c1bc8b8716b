"""Options that several commands share."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from nexrun.system.releases import through_link
from nexrun.triggers.durations import parse_duration, parse_timeout


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", parse_duration)
DURATION_OR_ZERO = Parsed("duration", parse_timeout)


def moment(option: str, text: str, zone: Any, now: int, *, past: bool) -> int:
    """A time on the command line. It can only be read once its zone is known."""
    from nexrun.triggers.times import parse_relative

    try:
        return parse_relative(text, zone, now, past=past)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None


def crontab_options[F: Callable[..., Any]](fn: F) -> F:
    """Hands `fn` its `crontabs`."""

    @click.option(
        "--crontab",
        multiple=True,
        type=click.Path(),
        envvar="NEXRUN_CRONTAB",
        help="A crontab to run.",
    )
    @click.option(
        "--system-crontab",
        multiple=True,
        type=click.Path(),
        envvar="NEXRUN_SYSTEM_CRONTAB",
        help="A crontab with a user column, or a folder of them.",
    )
    @wraps(fn)
    def command(*args: Any, crontab: list[str], system_crontab: list[str], **rest: Any) -> Any:
        crontabs = [(through_link(os.path.abspath(path)), False) for path in crontab]
        crontabs += [(through_link(os.path.abspath(path)), True) for path in system_crontab]
        return fn(*args, crontabs=crontabs, **rest)

    return command  # type: ignore[return-value]
