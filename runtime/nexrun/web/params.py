"""What a request asks for. Pages and the API read it alike."""

from collections.abc import Collection

from flask import request
from werkzeug.exceptions import BadRequest

from nexrun.ledger.run_search import NO_LIMIT, OUTCOME_FILTERS
from nexrun.operations.dashboard import TASK_FILTERS, RunSearch, TaskSearch
from nexrun.operations.timeline import Window
from nexrun.text import join_words, quoted
from nexrun.triggers.zones import DAY, END

MAX_RUNS = 400
SPANS = {"2h": DAY // 12, "12h": DAY // 2, "2d": 2 * DAY, "14d": 14 * DAY}
"""How much time the timeline shows."""


def task_search() -> TaskSearch:
    return TaskSearch(text("q"), choice("show", TASK_FILTERS), number("page", 1, 10**6))


def run_search(task: str | None = None) -> RunSearch:
    task, show = task or text("task") or None, choice("show", OUTCOME_FILTERS)
    times, before = (
        (text("since").strip(), text("until").strip()),
        number("before", NO_LIMIT, NO_LIMIT),
    )
    return RunSearch(task, show, number("limit", 25, MAX_RUNS), *times, before)


def entry_search() -> tuple[str | None, str, str]:
    return text("task") or None, text("prefix"), text("after")


def window(now: int) -> Window:
    half = SPANS[choice("span", SPANS, "2d")] // 2
    middle = max(number("middle", now, END - 30 * DAY), half + DAY)
    return Window(middle - half, middle + half)


def text(name: str) -> str:
    if "\0" in (given := request.args.get(name, "")):
        raise BadRequest(f"{name} cannot hold a NUL character")
    return given


def number(name: str, default: int, most: int) -> int:
    """`default` is allowed too, so 0 is where that is the default."""
    given, least = text(name) or str(default), min(default, 1)
    if not (given.isascii() and given.isdigit() and len(given) < 20) or not (
        least <= int(given) <= most
    ):
        raise BadRequest(f"{name} is a number from {least} to {most:,}, not {quoted(given)}")
    return int(given)


def choice(name: str, choices: Collection[str], default: str = "all") -> str:
    if (given := text(name) or default) not in choices:
        raise BadRequest(f"{name} is {join_words(choices, 'or')}, not {quoted(given)}")
    return given
