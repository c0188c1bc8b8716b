"""What a request asks for. Pages and the API read it alike."""

from collections.abc import Collection

from flask import request
from werkzeug.exceptions import BadRequest

from nexrun.operations.dashboard import RUN_FILTERS, TASK_FILTERS, RunSearch, TaskSearch
from nexrun.text import join_words, quoted

MAX_RUNS = 400


def task_search() -> TaskSearch:
    return TaskSearch(text("q"), _choice("show", TASK_FILTERS), number("page", 1, 10**6))


def run_search(task: str | None = None) -> RunSearch:
    task = task or text("task") or None
    return RunSearch(task, _choice("show", RUN_FILTERS), number("limit", 25, MAX_RUNS))


def entry_search() -> tuple[str | None, str, str]:
    return text("task") or None, text("prefix"), text("after")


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


def _choice(name: str, choices: Collection[str]) -> str:
    if (given := text(name) or "all") not in choices:
        raise BadRequest(f"{name} is {join_words(choices, 'or')}, not {quoted(given)}")
    return given
