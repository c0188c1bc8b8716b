"""`.ping(url)` and `App(heartbeat=)`, in the protocol of healthchecks.io."""

import uuid
from base64 import b64encode
from functools import cache, partial
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from gevent import Timeout
from gevent.lock import Semaphore

from nexrun.engine.events import Event, Events
from nexrun.observers.courier import Courier, with_retries
from nexrun.schedule.task import Task
from nexrun.text import redact
from nexrun.timers.clock import Clock

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

HEARTBEAT = 60.0
_PATIENCE = 10.0
_at_once = Semaphore(100)


class Pings:
    def __init__(self, events: Events, daemon: int) -> None:
        self._events = events
        self._daemon = daemon
        self._couriers: dict[str, Courier[tuple[str, str, str]]] = {}
        self._listening = False
        self._timer = 0

    def expect(self, task: Task) -> None:
        """Listening starts with the first task that pings, so that other apps pay nothing."""
        if task.policy.pings and not self._listening:
            self._listening = True
            _opener()
            self._events.listen(self._report, "run_started", "run_finished")

    def beat(self, clock: Clock, url: str) -> None:
        _opener()
        self._send(url, "", "", "")
        self._timer = clock.call_later(HEARTBEAT, self.beat, clock, url)

    def stop(self, clock: Clock) -> None:
        clock.cancel(self._timer)

    def _report(self, event: Event) -> None:
        if (run := event.run) is None or not run.started:
            return
        good = "" if run.outcome == "succeeded" else "/fail"
        suffix = "/start" if event.kind == "run_started" else good
        # The protocol takes only a UUID as a run's id.
        rid = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._daemon} {run.task} {run.slot} {run.started}")
        body = redact(f"run {run.id} {run.outcome}: {run.reason or ''}".removesuffix(": "))
        for url in run.account.task.policy.pings:
            self._send(url, suffix, f"rid={rid}", body)

    def _send(self, url: str, *ping: str) -> None:
        if url not in self._couriers:
            if len(self._couriers) > 10_000:
                self._couriers = {u: c for u, c in self._couriers.items() if c.queue}
            what = f"a ping to {urlsplit(url).hostname}"
            self._couriers[url] = Courier(what, partial(_deliver, what, url), 100)
        self._couriers[url].send(ping)  # type: ignore[arg-type]


def _deliver(what: str, url: str, ping: tuple[str, str, str]) -> None:
    with_retries(what, partial(_request, url, *ping), (1, 5))


def _request(url: str, suffix: str, query: str, body: str) -> str | None:
    from http.client import HTTPException
    from urllib.request import Request

    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    path = parts.path.rstrip("/") + suffix if suffix else parts.path
    whole = parts._replace(
        netloc=host, path=path, query="&".join(filter(None, (parts.query, query)))
    )
    headers = {"User-Agent": "nexrun", "Content-Type": "text/plain; charset=utf-8"}
    if login:
        headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
    try:
        request = Request(whole.geturl(), body.encode(errors="replace") or None, headers)
        with _at_once, Timeout(_PATIENCE, TimeoutError("no answer")):
            _opener().open(request).close()
    except OSError as error:
        return str(error)
    except (HTTPException, ValueError) as error:  # their messages may quote the URL
        return type(error).__name__
    return None


@cache
def _opener() -> "OpenerDirector":
    """Loading the certificates takes long enough to delay a timer, so it is done once, early."""
    import ssl
    from urllib.request import HTTPSHandler, build_opener

    return build_opener(HTTPSHandler(context=ssl.create_default_context()))
