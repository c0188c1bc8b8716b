"""The dashboard's pages. Each is whole HTML; the script only keeps it fresh and sends orders."""

from collections.abc import Callable
from typing import Any

from flask import request
from jinja2 import Environment, StrictUndefined

from nexrun.errors import NexrunError
from nexrun.ledger.database import LedgerError
from nexrun.ledger.values import EVERY_TASK, FAILURES, MANUAL, pause_of
from nexrun.operations import timeline
from nexrun.operations.views import Views
from nexrun.text import redact
from nexrun.version import __version__
from nexrun.web import asking, drawing, wording

_PLOTTED = 100
_TROUBLING = (*FAILURES, "missed")


class Pages:
    def __init__(self, views: Views, jinja: Environment) -> None:
        self._views, self._operations = views, views.operations
        jinja.trim_blocks = jinja.lstrip_blocks = True
        jinja.finalize, jinja.undefined = wording.as_text, StrictUndefined
        jinja.filters.update(wording.FILTERS)
        jinja.globals.update(link=wording.link, here=wording.here, version=__version__)
        jinja.globals.update(MANUAL=MANUAL, MOST_RUNS=asking.MOST_RUNS, TROUBLING=_TROUBLING)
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
        board = self._views.board(search := asking.task_search())
        return self._page("overview.html", board=board, search=search, hosts=self._views.hosts())

    def timeline(self) -> str:
        views = self._views
        board = views.board(search := asking.task_search(), timeline.ROWS)
        tracks, axis = timeline.tracks(views, board), drawing.Axis(views.now(), views.zone)
        return self._page("timeline.html", board=board, search=search, tracks=tracks, axis=axis)

    def task(self) -> str:
        views, name, at = self._views, asking.text("name"), asking.text("at")
        entry, search = views.entry(name), asking.run_search(name)
        try:
            why = views.why(name, at)
        except LedgerError:
            raise
        except NexrunError as mistake:
            why = {"notes": [f"{mistake}."], "slots": []}
        plot = drawing.duration_plot(views.recent([name], _PLOTTED)[name])
        facts = {"name": name, "entry": entry, "at": at, "why": why, "plot": plot}
        return self._page("task.html", search=search, lines=views.runs(search), **facts)

    def runs(self) -> str:
        search = asking.run_search()
        return self._page("runs.html", search=search, lines=self._views.runs(search))

    def run(self, id: int) -> str:
        line, details = self._views.run(id)
        defined = line.task in self._operations.app.tasks
        pause = pause_of(self._operations.engine.journal.pauses, line.task, self._views.now())
        return self._page("run.html", line=line, details=details, defined=defined, pause=pause)

    def error(self, status: int, message: str) -> str:
        if status in (401, 403):  # nothing about the daemon is for this visitor
            return self._templates["sign-in.html"].render()
        return self._page("error.html", status=status, message=message)

    def _page(self, template: str, **facts: object) -> str:
        views, journal = self._views, self._operations.engine.journal
        parts = self._templates[template].generate(
            facts,
            now=(now := views.now()),
            zone=views.zone,
            path=request.path,
            host=journal.me.host,
            fleet=journal.db.shared,
            ailment=views.ailment(),
            fault=redact(str(journal.fault)),
            all_paused=pause_of(journal.pauses, EVERY_TASK, now),
        )
        return "".join(self._operations.gently(parts))
