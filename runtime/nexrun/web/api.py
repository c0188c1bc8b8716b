"""The JSON API. Runs and tasks look as they do in the command line's `--json`."""

import json
from collections.abc import Callable
from typing import Any

from flask import request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest

from nexrun.ledger.values import EVERY_TASK
from nexrun.operations import timeline
from nexrun.operations.reports import Json, line_as_json
from nexrun.operations.views import Board, Entry, Views
from nexrun.runners.output import beyond
from nexrun.schedule.durations import parse_duration
from nexrun.schedule.times import iso
from nexrun.text import listed, quoted
from nexrun.web import asking


class Api:
    def __init__(self, views: Views) -> None:
        self._views, self._operations = views, views.operations
        self.questions: dict[str, Callable[..., Any]] = {
            "/api/tasks": self.tasks,
            "/api/task": self.task,
            "/api/timeline": self.timeline,
            "/api/runs": self.runs,
            "/api/runs/<int:id>": self.run,
        }
        self.orders: dict[str, Callable[..., Any]] = {
            "/api/run": self.start,
            "/api/pause": self.pause,
            "/api/resume": self.resume,
            "/api/kill": self.kill,
        }

    def tasks(self) -> Json:
        board = self._views.board(asking.task_search())
        return _paged(board, list(map(_entry, self._operations.gently(board.entries))))

    def task(self) -> Json:
        name = asking.text("name")
        entry = self._views.entry(name)
        why = self._views.why(name, asking.text("at"))
        return (_entry(entry) if entry else {"name": name, "state": "removed"}) | {"why": why}

    def timeline(self) -> Json:
        board, zone = self._views.board(asking.task_search(), timeline.ROWS), self._views.zone
        tasks = [
            {
                "name": entry.task.name,
                "marks": [
                    mark._asdict() | {"start": iso(mark.start, zone), "end": iso(mark.end, zone)}
                    for mark in marks
                ],
            }
            for entry, marks in self._operations.gently(timeline.tracks(self._views, board))
        ]
        return _paged(board, tasks)

    def runs(self) -> list[Json]:
        lines = self._views.runs(asking.run_search())
        return list(map(line_as_json, self._operations.gently(lines)))

    def run(self, id: int) -> Json:
        start = asking.number("position", 0, 2**62)
        line, details = self._views.run(id)
        output, position = beyond(details.output, start)
        return line_as_json(line) | details._asdict() | {"output": output, "position": position}

    def start(self) -> ResponseReturnValue:
        order = _order("task", "for")
        name = self._task(order)
        if not self._operations.engine.scheduling:
            return {"error": "the daemon is stopping, and starts nothing more"}, 503
        run = self._operations.start(name, order.get("for"))
        return {"id": run.id, "task": run.task}, 202

    def pause(self) -> Json:
        order = _order("task", "for", "reason")
        try:
            seconds = parse_duration(order["for"]) if "for" in order else None
        except ValueError as error:
            raise BadRequest(str(error)) from None
        reason = order.get("reason", "")
        return {"message": self._operations.pause(self._task_or_all(order), seconds, reason)}

    def resume(self) -> Json:
        return {"message": self._operations.resume(self._task_or_all(_order("task")))}

    def kill(self) -> Json:
        order = _order("task", "run")
        if len(order) != 1 or not (run := order.get("run", "0")).isascii() or not run.isdigit():
            raise BadRequest('give either "task", a name, or "run", an id')
        return {"runs": self._operations.kill(order.get("run") or self._task(order))}

    def _task(self, order: dict[str, str]) -> str:
        if "task" not in order:
            raise BadRequest('"task" is missing')
        return self._views.defined(order["task"]).name

    def _task_or_all(self, order: dict[str, str]) -> str | None:
        """Every task has to be asked for: a forgotten field must not stop the whole schedule."""
        return None if order.get("task") == EVERY_TASK else self._task(order)


def _order(*known: str) -> dict[str, str]:
    """The fields of the body that are not empty, as text."""
    try:
        body = json.loads(request.get_data())
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise BadRequest("the body must be a JSON object")
    for name, value in body.items():
        if name not in known:
            raise BadRequest(f"there is no field {quoted(name)}, only {listed(known)}")
        if isinstance(value, bool | list | dict):
            raise BadRequest(f"{name} cannot be {quoted(value)}")
    return {name: str(value) for name, value in body.items() if value not in (None, "")}


def _entry(entry: Entry) -> Json:
    recent = [{"id": line.id, "outcome": line.outcome} for line in entry.recent]
    pause = entry.pause and {
        "until": iso(entry.pause.until, entry.task.zone),
        "reason": entry.pause.reason,
    }
    return entry.row | {
        "trouble": entry.trouble,
        "running": entry.running,
        "pause": pause,
        "recent": recent,
    }


def _paged(board: Board, tasks: list[Json]) -> Json:
    return {"page": board.page, "pages": board.pages, "counts": board.counts, "tasks": tasks}
