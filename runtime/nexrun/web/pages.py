"""The dashboard's pages. Each is whole HTML; the script only refreshes it and works the buttons."""

from collections.abc import Callable
from typing import Any

from flask import request
from jinja2 import Environment, StrictUndefined

from nexrun.errors import NexrunError
from nexrun.ledger.database import LedgerError
from nexrun.ledger.models import EVERY_TASK, FAILURES, MANUAL, STEP, pause_of
from nexrun.operations import timeline
from nexrun.operations.dashboard import Dashboard
from nexrun.text import redact
from nexrun.version import __version__
from nexrun.web import charts, filters, params

_MAX_PLOTTED = 100
_BAD_OUTCOMES = (*FAILURES, "missed")


class Pages:
    def __init__(self, dashboard: Dashboard, jinja: Environment) -> None:
        self._dashboard, self._operations = dashboard, dashboard.operations
        jinja.trim_blocks = jinja.lstrip_blocks = True
        jinja.finalize, jinja.undefined = filters.as_text, StrictUndefined
        jinja.filters.update(filters.FILTERS)
        jinja.globals.update(link=filters.link, here=filters.here, version=__version__)
        jinja.globals.update(MANUAL=MANUAL, STEP=STEP)
        jinja.globals.update(MAX_RUNS=params.MAX_RUNS, BAD_OUTCOMES=_BAD_OUTCOMES)
        jinja.auto_reload = False
        # Compiled now, since that would hold the loop later.
        self._templates = {name: jinja.get_template(name) for name in jinja.list_templates()}
        self.routes: dict[str, Callable[..., Any]] = {
            "/": self.overview,
            "/timeline": self.timeline,
            "/task": self.task,
            "/runs": self.runs,
            "/runs/<int:id>": self.run,
        }

    def overview(self) -> str:
        task_page = self._dashboard.task_page(search := params.task_search())
        return self._page(
            "overview.html",
            task_page=task_page,
            search=search,
            hosts=self._dashboard.hosts(),
            disagreements=self._dashboard.disagreements(),
        )

    def timeline(self) -> str:
        dashboard = self._dashboard
        task_page = dashboard.task_page(search := params.task_search(), timeline.ROWS)
        tracks, axis = (
            timeline.tracks(dashboard, task_page),
            charts.Axis(dashboard.now(), dashboard.zone),
        )
        return self._page(
            "timeline.html", task_page=task_page, search=search, tracks=tracks, axis=axis
        )

    def task(self) -> str:
        dashboard, name, at = self._dashboard, params.text("name"), params.text("at")
        view, search = dashboard.task_view(name), params.run_search(name)
        try:
            why = dashboard.why(name, at)
        except LedgerError:
            raise
        except NexrunError as error:
            why = {"notes": [f"{error}."], "slots": []}
        plot = charts.duration_plot(dashboard.recent([name], _MAX_PLOTTED)[name])
        facts = {"name": name, "view": view, "at": at, "why": why, "plot": plot}
        return self._page("task.html", search=search, rows=dashboard.runs(search), **facts)

    def runs(self) -> str:
        search = params.run_search()
        return self._page("runs.html", search=search, rows=self._dashboard.runs(search))

    def run(self, id: int) -> str:
        row, details = self._dashboard.run(id)
        defined = row.task in self._operations.scheduler.specs
        pause = pause_of(self._operations.scheduler.writer.pauses, row.task, self._dashboard.now())
        return self._page("run.html", row=row, details=details, defined=defined, pause=pause)

    def error(self, status: int, message: str) -> str:
        if status in (401, 403):  # nothing about the daemon is for this visitor
            return self._templates["sign-in.html"].render()
        return self._page("error.html", status=status, message=message)

    def _page(self, template: str, **facts: object) -> str:
        dashboard, writer = self._dashboard, self._operations.scheduler.writer
        parts = self._templates[template].generate(
            facts,
            now=(now := dashboard.now()),
            zone=dashboard.zone,
            path=request.path,
            host=writer.me.host,
            fleet=writer.db.shared,
            holds=self._operations.holds(),
            health_problem=dashboard.health_problem(),
            ledger_error=redact(str(writer.error)),
            all_paused=pause_of(writer.pauses, EVERY_TASK, now),
        )
        return "".join(self._operations.yielding(parts))
