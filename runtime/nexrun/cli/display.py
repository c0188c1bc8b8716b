"""Printing results. Whatever came from users or their jobs stays text."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click

from nexrun.text import printable, shorten

COLOURS = {
    **dict.fromkeys(("succeeded", "healthy"), "green"),
    **dict.fromkeys(("failed", "timed_out", "interrupted", "failing", "unhealthy"), "red"),
    **dict.fromkeys(("cancelled", "skipped", "missed", "paused", "overdue"), "yellow"),
    **dict.fromkeys(("running", "waiting"), "cyan"),
}
_MAX_WIDTH = 100
_MIN_WIDTH = 8
_FREE_TEXT = ("Task", "Tasks", "Schedule", "Zone", "Host", "Reason", "Callback", "Key", "Arguments")


def json_option[F: Callable[..., Any]](fn: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(fn)


def show_json(value: object) -> None:
    """A list has one item a line: indenting in full is ten times slower."""
    if isinstance(value, list) and value:
        click.echo("[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]")
    else:
        click.echo(json.dumps(value, indent=2))


def echo(text: str) -> None:
    click.echo(printable(text, "\n\t"))


def echo_err(text: str, newline: bool = True) -> None:
    click.echo(printable(text, "\n\t"), err=True, nl=newline)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Moves the descriptor, not `sys.stdout`: a handler made meanwhile keeps the right stream."""
    stdout = sys.__stdout__
    if stdout is None or sys.__stderr__ is None:  # closed by whoever started us
        yield
        return
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        for stream in (sys.stdout, stdout):  # the app may have put in a stream of its own
            with suppress(OSError, ValueError):
                stream.flush()
        os.dup2(kept, 1)
        os.close(kept)


def coloured(text: str) -> str:
    colour = COLOURS.get(text.rstrip())
    return click.style(text, fg=colour) if colour else text


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, one line a row, so that grep and less work on it."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [
        min(_MAX_WIDTH, max(map(len, column))) for column in zip(headings, *cells, strict=True)
    ]
    paint: Callable[[str], str] = str
    if sys.stdout.isatty():
        from shutil import get_terminal_size

        widths[-1] = max(len(row[-1]) for row in (headings, *cells))
        widths, paint = _fitted(headings, widths, get_terminal_size().columns), coloured
        headings, *cells = (
            list(map(shorten, row, widths, strict=True)) for row in (headings, *cells)
        )
    lines = [
        click.style("  ".join(map(str.ljust, headings, widths, strict=True)).rstrip(), bold=True)
    ]
    for *row, last in cells:
        padded = [*map(str.ljust, row, widths, strict=False), last]
        lines.append("  ".join(map(paint, padded)).rstrip())
    click.echo("\n".join(lines))


def _fitted(headings: Sequence[str], widths: Sequence[int], room: int) -> list[int]:
    """Narrow the widest column first, and times and states only when the rest is not enough."""
    fitted = [min(width, room) for width in widths]
    every = range(len(fitted))
    for columns in ([n for n in every if headings[n] in _FREE_TEXT], every):
        while columns and sum(fitted) + 2 * (len(fitted) - 1) > room:
            widest = max(columns, key=fitted.__getitem__)
            if fitted[widest] <= _MIN_WIDTH:
                break
            fitted[widest] -= 1
    return fitted


def plain_time(iso: str | None) -> str:
    """An ISO time without its offset."""
    return "" if iso is None else iso[:-6].replace("T", " ")
