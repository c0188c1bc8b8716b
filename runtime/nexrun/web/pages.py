"""The dashboard's pages. Each is whole HTML; the script only refreshes it and works the buttons."""

from collections.abc import Callable
from typing import Any

from flask import request
from jinja2 import Environment, StrictUndefined

from nexrun.errors import NotFound, Refused
from nexrun.ledger.models import ENTRY, EVERY_TASK, MANUAL, STEP
from nexrun.ledger.run_search import NO_LIMIT, OUTCOME_FILTERS, RunPage
from nexrun.operations import timeline
from nexrun.operations.dashboard import Dashboard, RunSearch, TaskView
from nexrun.text import redact
from nexrun.triggers.zones import DAY, END
from nexrun.version import __version__
from nexrun.web import charts, filters, params

_MAX_PLOTTED = 100
_CONSTANTS = {
    "ENTRY": ENTRY,
    "MANUAL": MANUAL,
    "STEP": STEP,
    "NO_LIMIT": NO_LIMIT,
    "OUTCOME_FILTERS": OUTCOME_FILTERS,
    "SPANS": params.SPANS,
    "version": __version__,
}


class Pages:
    def __init__(self, dashboard: Dashboard, jinja: Environment) -> None:
        self._dashboard, self._operations = dashboard, dashboard.operations
        jinja.trim_blocks = jinja.lstrip_blocks = True
        jinja.finalize, jinja.undefined = filters.as_text, StrictUndefined
        jinja.filters.update(filters.FILTERS)
        jinja.globals.update(_CONSTANTS, link=filters.link, here=filters.here)
        jinja.auto_reload = False
        # Compiled now, since that would hold the loop later.
        self._templates = {name: jinja.get_template(name) for name in jinja.list_templates()}
        self.routes: dict[str, Callable[..., Any]] = {
            "/": self.overview,
            "/timeline": self.timeline,
            "/task": self.task,
            "/runs": self.runs,
            "/runs/<int:id>": self.run,
            "/entries": self.entries,
            "/entry": self.entry,
        }

    def overview(self) -> str:
        dashboard = self._dashboard
        return self._page(
            "overview.html",
            search=(search := params.task_search()),
            task_page=dashboard.task_page(search),
            backfills=dashboard.backfills(only_running=True),
            removed=dashboard.paused_and_removed(),
            hosts=dashboard.hosts(),
            disagreements=dashboard.disagreements(),
        )

    def timeline(self) -> str:
        dashboard, window = self._dashboard, params.window(self._dashboard.now())
        task_page = dashboard.task_page(search := params.task_search(), timeline.ROWS)
        marks, outages = dashboard.marks(task_page.views, window)
        picked = next((v for v in task_page.views if v.task.name == params.text("pick")), None)
        return self._page(
            "timeline.html",
            task_page=task_page,
            search=search,
            tracks=zip(task_page.views, marks, strict=True),
            outages=outages,
            axis=charts.Axis(window, dashboard.zone),
            pick=picked and self._pick(picked),
        )

    def task(self) -> str:
        dashboard, name, at = self._dashboard, params.text("name"), params.text("at")
        view = dashboard.task_view(name)
        try:
            why = dashboard.why(name, at)
        except Refused as error:
            why = {"notes": [f"{error}."], "slots": [], "timezone": "", "pending": 0}
        return self._page(
            "task.html",
            name=name,
            view=view,
            own_pause=dashboard.own_pause(name),
            followers=dashboard.followers(name),
            backfills=dashboard.backfills(name, limit=3),
            disagreements=dashboard.disagreements(),
            at=at,
            why=why,
            plot=charts.duration_plot(dashboard.recent([name], _MAX_PLOTTED)[name]),
            **self._history(params.run_search(name)),
        )

    def runs(self) -> str:
        return self._page("runs.html", **self._history(params.run_search()))

    def run(self, id: int) -> str:
        run = self._dashboard.run(id)
        spec = self._operations.scheduler.specs.get(run.row.task)
        own_pause = self._dashboard.own_pause(run.row.task)
        facts = {"defined": spec, "task_zone": spec and spec.zone, "own_pause": own_pause}
        return self._page("run.html", **run._asdict(), **facts)

    def entries(self) -> str:
        task, prefix, after = params.entry_search()
        rows, later = self._dashboard.entries(task, prefix, after)
        return self._page(
            "entries.html", rows=rows, task=task, prefix=prefix, after=after, later=later
        )

    def entry(self) -> str:
        entry, rows = self._dashboard.entry(params.text("task"), params.text("key"))
        return self._page(
            "entry.html", entry=entry, rows=rows, pause=self._dashboard.own_pause(entry.task)
        )

    def error(self, status: int, message: str) -> str:
        if status in (401, 403):  # nothing about the daemon is for this visitor
            return self._templates["sign-in.html"].render()
        return self._page("error.html", status=status, message=message)

    def _history(self, search: RunSearch) -> dict[str, object]:
        try:
            return {"search": search, "history": self._dashboard.runs(search), "refusal": None}
        except (Refused, NotFound) as error:
            return {"search": search, "history": RunPage([], None), "refusal": str(error)}

    def _pick(self, view: TaskView) -> dict[str, object]:
        """What lies near the place of a track that was tapped."""
        now, name = self._dashboard.now(), view.task.name
        at, within = params.number("time", now, END - 30 * DAY), params.number("within", 1, DAY)
        rows = self._dashboard.read(lambda ledger: timeline.runs_near(ledger, name, at, within))
        slots = timeline.slots_near(view.outlook, at, within, now)
        return {"task": name, "at": at, "within": within, "rows": rows, "slots": slots}

    def _page(self, template: str, **facts: object) -> str:
        dashboard, writer = self._dashboard, self._operations.scheduler.writer
        parts = self._templates[template].generate(
            facts,
            now=dashboard.now(),
            zone=dashboard.zone,
            path=request.path,
            host=writer.me.host,
            fleet=writer.db.shared,
            holds=self._operations.holds(),
            health_problem=dashboard.health_problem(),
            ledger_error=redact(str(writer.error)),
            undelivered=[] if "status" in facts else dashboard.undelivered_alerts(),
            unknown_tasks=self._operations.unknown_tasks(),
            all_paused=dashboard.own_pause(EVERY_TASK),
        )
        return "".join(self._operations.yielding(parts))
