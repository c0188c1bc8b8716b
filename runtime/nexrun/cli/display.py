"""Printing results. Whatever came from users or their jobs stays text."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click

from nexrun.text import printable, shorten

F = TypeVar("F", bound=Callable[..., Any])

COLOURS = {
    **dict.fromkeys(("succeeded", "healthy"), "green"),
    **dict.fromkeys(("failed", "timed_out", "interrupted", "failing", "unhealthy"), "red"),
    **dict.fromkeys(("cancelled", "skipped", "missed", "paused", "overdue"), "yellow"),
    "running": "cyan",
}
_WIDEST = 100


def json_option(fn: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(fn)


def show_json(value: object) -> None:
    """A list has one item a line: indenting in full is ten times slower."""
    if isinstance(value, list) and value:
        click.echo("[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]")
    else:
        click.echo(json.dumps(value, indent=2))


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text, "\n\t"), err=err)


def note(text: str) -> None:
    say(text, err=True)


def coloured(word: str) -> str:
    colour = COLOURS.get(word.rstrip())
    return click.style(word, fg=colour) if colour else word


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, one line a row, so that grep and less work on it. Only the last is cut."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(headings, *cells, strict=True)]
    paint: Callable[[str], str] = coloured if sys.stdout.isatty() else str
    lines = [click.style("  ".join(map(str.ljust, headings, widths)).rstrip(), bold=True)]
    for *row, last in cells:
        padded = [*map(str.ljust, row, widths), shorten(last, 3 * _WIDEST)]
        lines.append("  ".join(map(paint, padded)).rstrip())
    click.echo("\n".join(lines))


def plain_time(iso: str | None) -> str:
    """An ISO time without its offset."""
    return "" if iso is None else iso[:-6].replace("T", " ")
