"""The JSON API. Runs and tasks look as they do in the command line's `--json`."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from flask import g, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest

from nexrun.client.client import entry_as_json
from nexrun.errors import NotFound
from nexrun.ledger.models import EVERY_TASK
from nexrun.operations import timeline
from nexrun.operations.dashboard import Dashboard, TaskPage, TaskView
from nexrun.operations.ledger_api import Json, row_as_json, run_as_json
from nexrun.operations.timeline import Mark, Window
from nexrun.output import beyond
from nexrun.tasks.entry import KEYWORDS
from nexrun.text import join_words, quoted
from nexrun.triggers.durations import parse_duration
from nexrun.triggers.times import iso
from nexrun.web import params


class Api:
    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard, self._operations = dashboard, dashboard.operations
        self.get_routes: dict[str, Callable[..., Any]] = {
            "/api/tasks": self.tasks,
            "/api/task": self.task,
            "/api/timeline": self.timeline,
            "/api/runs": self.runs,
            "/api/runs/<int:id>": self.run,
            "/api/entries": self.entries,
            "/api/entry": self.entry,
            "/api/backfills": self.backfills,
            "/api/preview": self.preview,
        }
        self.post_routes: dict[str, Callable[..., Any]] = {
            "/api/run": self.start,
            "/api/pause": self.pause,
            "/api/resume": self.resume,
            "/api/kill": self.kill,
            "/api/entries/add": self.add_entry,
            "/api/entries/cancel": self.cancel_entry,
        }

    def tasks(self) -> Json:
        task_page = self._dashboard.task_page(params.task_search())
        if self._dashboard.health_problem() == "ledger down":  # which alone knows these
            task_page.counts.update(trouble=None, waiting=None)
        return _paged(task_page, list(map(_task_json, self._operations.yielding(task_page.views))))

    def task(self) -> Json:
        name = params.text("name")
        view = self._dashboard.task_view(name)
        why = self._dashboard.why(name, params.text("at"))
        return (_task_json(view) if view else {"name": name, "state": "removed"}) | {"why": why}

    def timeline(self) -> Json:
        dashboard, window = self._dashboard, params.window(self._dashboard.now())
        task_page = dashboard.task_page(params.task_search(), timeline.ROWS)
        marks, outages = dashboard.marks(task_page.views, window)

        def as_json(span: Mark | Window) -> Json:
            ends = {"start": iso(span.start, dashboard.zone), "end": iso(span.end, dashboard.zone)}
            return span._asdict() | ends

        tasks = [
            {"name": view.task.name, "marks": list(map(as_json, its_marks))}
            for view, its_marks in self._operations.yielding(
                zip(task_page.views, marks, strict=True)
            )
        ]
        return _paged(task_page, tasks) | {"outages": list(map(as_json, outages))}

    def runs(self) -> list[Json]:
        rows, _ = self._dashboard.runs(params.run_search(), to_the_limit=True)
        return list(map(row_as_json, self._operations.yielding(rows)))

    def run(self, id: int) -> Json:
        start, run = params.number("position", 0, 2**62), self._dashboard.run(id)
        found = _for_caller(run_as_json(run.row, run.details, run.arguments))
        output, position = beyond(run.details.output, start)
        steps = [step._asdict() for step in run.steps]
        return found | {"output": output, "position": position, "steps": steps}

    def backfills(self) -> list[Json]:
        return self._dashboard.backfills(params.text("task") or None)

    def preview(self) -> Json:
        action, target = params.choice("action", ("run", "kill")), params.text("target")
        return {"text": " ".join(self._dashboard.preview(action, target, params.text("for")))}

    def start(self) -> ResponseReturnValue:
        body = _text_fields("task", "for", "key")
        name = self._task(body)
        run = self._operations.start(name, body.get("for"), body.get("key"))
        return {"id": run.id, "task": name}, 202

    def pause(self) -> Json:
        body = _text_fields("task", "for", "until", "reason")
        try:
            seconds = parse_duration(body["for"]) if "for" in body else None
        except ValueError as error:
            raise BadRequest(str(error)) from None
        task, reason = self._task_or_all(body), body.get("reason", "")
        return {"message": self._operations.pause(task, seconds, reason, body.get("until"))}

    def resume(self) -> Json:
        task = (body := _text_fields("task")).get("task", "")
        is_paused = task != EVERY_TASK and self._dashboard.own_pause(task)  # though it may be gone
        return {"message": self._operations.resume(task if is_paused else self._task_or_all(body))}

    def kill(self) -> Json:
        body = _text_fields("task", "run")
        if len(body) != 1 or not (run := body.get("run", "0")).isascii() or not run.isdigit():
            raise BadRequest('give either "task", a name, or "run", an id')
        return {"runs": self._operations.kill(body.get("run") or self._task(body))}

    def entries(self) -> Json:
        found, after = self._operations.entries.page(*params.entry_search())
        entries = [_for_caller(entry_as_json(one)) for one in self._operations.yielding(found)]
        return {"entries": entries, "after": after}

    def entry(self) -> Json:
        task, key, entries = params.text("task"), params.text("key"), self._operations.entries
        if (found := entries.call(entries.client.get, task, key)) is None:
            raise NotFound(f"{quoted(task)} has no entry {quoted(key)}")
        return _for_caller(entry_as_json(found))

    def add_entry(self) -> ResponseReturnValue:
        body, entries = _json_object("task", *KEYWORDS), self._operations.entries
        task, given = body.pop("task", None), {k: v for k, v in body.items() if v is not None}
        key = entries.call(partial(entries.client.schedule, task, **given))
        return {"task": task, "key": key}, 201

    def cancel_entry(self) -> Json:
        body, entries = _json_object("task", "key"), self._operations.entries
        return {"cancelled": entries.call(entries.client.cancel, body.get("task"), body.get("key"))}

    def _task(self, body: dict[str, str]) -> str:
        if "task" not in body:
            raise BadRequest('"task" is missing')
        return self._dashboard.defined(body["task"]).name

    def _task_or_all(self, body: dict[str, str]) -> str | None:
        """Every task has to be asked for: a forgotten field must not stop the whole schedule."""
        return None if body.get("task") == EVERY_TASK else self._task(body)


def _for_caller(found: Json) -> Json:
    """Exact arguments may hold secrets, so they take the token, and not just a browser's cookie."""
    return found if g.has_token else {k: v for k, v in found.items() if k not in ("args", "kwargs")}


def _json_object(*known: str) -> Json:
    try:
        body = json.loads(request.get_data())
    except ValueError, RecursionError:
        body = None
    if not isinstance(body, dict):
        raise BadRequest("the body must be a JSON object")
    for name in body.keys() - known:
        raise BadRequest(f"there is no field {quoted(name)}, only {join_words(known)}")
    return body


def _text_fields(*known: str) -> dict[str, str]:
    """The fields of the body that are not empty, as text."""
    body = _json_object(*known)
    for name, value in body.items():
        if isinstance(value, bool | list | dict):
            raise BadRequest(f"{name} cannot be {quoted(value)}")
    return {name: str(value) for name, value in body.items() if value not in (None, "")}


def _task_json(view: TaskView) -> Json:
    recent = [{"id": row.id, "outcome": row.outcome, "waiting": row.waiting} for row in view.recent]
    pause = view.pause and {
        "until": iso(view.pause.until, view.task.zone),
        "reason": view.pause.reason,
    }
    return view.row | {
        "trouble": view.trouble and view.trouble.kind,
        "cause": view.trouble and view.trouble.as_json(),
        "running": view.running,
        "waiting": view.waiting,
        "next_entry": iso(view.next_entry, view.task.zone),
        "queued_steps": view.queued_steps,
        "pause": pause,
        "recent": recent,
    }


def _paged(task_page: TaskPage, tasks: list[Json]) -> Json:
    return {
        "page": task_page.page,
        "pages": task_page.pages,
        "counts": task_page.counts,
        "tasks": tasks,
    }
