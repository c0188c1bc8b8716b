"""`nexrun top`."""

import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from nexrun.cli.context import CliContext
from nexrun.cli.display import COLOURS, json_option, show_json
from nexrun.errors import NotRunning, Unavailable
from nexrun.system.ipc import ask
from nexrun.text import plural, printable
from nexrun.triggers.durations import format_duration


@click.command()
@click.option("--once", is_flag=True, help="Print one view and exit, as when piped.")
@json_option
@click.pass_obj
def top(context: CliContext, once: bool, as_json: bool) -> None:
    """Watch the daemon live. Ctrl-C ends it."""
    found = ask(context.state, "top")
    if as_json:
        show_json(found)
    elif once or not sys.stdout.isatty():
        Console().print(_view(found))
    else:
        with (
            suppress(KeyboardInterrupt),
            Live(_view(found), screen=True, auto_refresh=False) as live,
        ):
            while True:
                live.refresh()
                time.sleep(1)
                try:
                    live.update(_view(ask(context.state, "top")))
                except (NotRunning, Unavailable) as error:
                    live.update(Text(printable(str(error)), "red"))


def _view(found: dict[str, Any]) -> Group:
    now = found["now"]

    def span(start: float | None, end: float | None) -> str:
        return format_duration(max(0, end - start) / 1000) if start and end else ""

    summary = (
        f"  {found['host']}  up {format_duration(found['uptime'])}  "
        f"{plural(found['tasks'], 'task')}  "
        f"{found['running']:,} running  {plural(found['timers'], 'timer')}  "
        f"lag {found['loop_lag_ms']} ms"
    )
    running = (
        (r["task"], r["id"], span(r["started"], now), r["attempt"], r["host"], r.get("waiting"))
        for r in found["going"]
    )
    recent = (
        (r["task"], r["id"], r["outcome"], span(r["started"], r["finished"]), r["reason"])
        for r in found["recent"]
    )
    return Group(
        Text.assemble((found["state"], f"bold {COLOURS[found['state']]}"), printable(summary)),
        *(Text(printable(problem), "red") for problem in found["problems"]),
        *_table(("Running", "Run", "For", "Attempt", "Host", "Waiting"), running),
        *_table(("Next", "In"), ((name, span(now, slot)) for slot, name in found["coming"][:5])),
        *_table(("Recent", "Run", "Outcome", "Took", "Reason"), recent),
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> tuple[str, Table]:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, no_wrap=True, max_width=60)
    for row in rows:
        cells = ("" if cell is None else printable(str(cell)) for cell in row)
        table.add_row(*(Text(cell, COLOURS.get(cell, "")) for cell in cells))
    return "", table
