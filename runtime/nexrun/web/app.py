"""The Flask app: its routes put together, and what holds for every answer."""

import mimetypes
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import gevent
from flask import Flask, Response, abort, jsonify, request
from flask.typing import ResponseReturnValue
from gevent.lock import Semaphore
from werkzeug.exceptions import HTTPException, ServiceUnavailable

from nexrun.errors import NexrunError, NotFound, ScheduleError, Unavailable
from nexrun.ledger.database import LedgerError, LedgerFormatError
from nexrun.observers.metrics import CONTENT_TYPE, Metrics
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.operations.dashboard import Dashboard
from nexrun.system.logs import log
from nexrun.system.tracebacks import full_text
from nexrun.text import redact
from nexrun.web.api import Api
from nexrun.web.auth import Authenticator
from nexrun.web.pages import Pages

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_VIEW_TIMEOUT_SECONDS = 15.0


def make_app(operations: DaemonAPI, auth: Authenticator) -> Flask:
    app, dashboard, turn = Flask(__name__, static_folder=None), Dashboard(operations), Semaphore()
    api, pages = Api(dashboard), Pages(dashboard, app.jinja_env)
    figures = Metrics(operations.scheduler)
    # Read now, as the templates are: the scheduler outlives releases.
    files = {path.name: path.read_bytes() for path in Path(app.root_path, "static").iterdir()}
    app.json.sort_keys = False  # type: ignore[attr-defined]

    def serialized(view: Callable[..., Any]) -> Callable[..., Any]:
        """Each view gives way to timers often, but many at once would add up."""

        @wraps(view)
        def answer(**arguments: object) -> Any:
            late = ServiceUnavailable("the ledger does not answer, or the daemon is too busy")
            with gevent.Timeout(_VIEW_TIMEOUT_SECONDS, late), turn:
                return view(**arguments)

        return answer

    def static(filename: str) -> ResponseReturnValue:
        content = files.get(filename) or abort(404)
        response = Response(content, mimetype=mimetypes.guess_type(filename)[0])
        response.cache_control.no_cache = True
        response.add_etag()
        return response.make_conditional(request)

    def healthz() -> ResponseReturnValue:
        health_problem = dashboard.health_problem()
        holds = [hold["run"] for hold in operations.holds()]  # only ids: this needs no token
        held = {"held_by_runs": holds} if holds else {}
        return {"status": health_problem or "ok", **held}, 503 if health_problem else 200

    def metrics() -> Response:
        operations.probe_worker(0.05)
        pieces = figures.exposition(*dashboard.task_health())
        return Response(b"".join(operations.yielding(pieces)), content_type=CONTENT_TYPE)

    def failed(error: Exception) -> ResponseReturnValue:
        status, message = _translate_error(error)
        headers = error.get_headers()[1:] if isinstance(error, HTTPException) else []
        if request.method == "POST" or request.path.startswith(("/api/", "/metrics")):
            return jsonify(error=message), status, headers
        return pages.error(status, message), status, headers

    app.before_request(auth.check)
    app.after_request(_with_headers)
    app.register_error_handler(Exception, failed)
    app.get("/static/<filename>")(static)
    app.get("/healthz")(healthz)
    app.get("/api/status")(operations.status)
    for rule, view in {"/metrics": metrics, **pages.routes, **api.get_routes}.items():
        app.get(rule, endpoint=rule.removeprefix("/") or "overview")(serialized(view))
    for rule, view in {"/sign-in": auth.sign_in, "/sign-out": auth.sign_out}.items():
        app.post(rule)(view)
    for rule, view in api.post_routes.items():
        app.post(rule, endpoint=rule)(view)
    # What the first request would otherwise do in the loop.
    mimetypes.guess_type("site.css")
    app.url_map.update()
    "host".encode("idna")
    return app


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _translate_error(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.code or 500, error.description or error.name
    if isinstance(error, LedgerError | LedgerFormatError):
        return 503, redact(f"the ledger is down: {error}")
    if isinstance(error, Unavailable):
        return 503, redact(str(error))
    if isinstance(error, ScheduleError):
        return 400, redact(str(error))
    if isinstance(error, NexrunError):
        return 404 if isinstance(error, NotFound) else 409, redact(str(error))
    log.error("a web request failed", route=str(request.url_rule), exception=full_text(error))
    return 500, "the daemon could not answer; its log says why"
