"""`.ping(url)` and `App(heartbeat=)`, in the protocol of healthchecks.io."""

import uuid
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import cache, partial
from string import punctuation
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from gevent import Timeout
from gevent.lock import Semaphore

from nexrun.delivery_queue import DeliveryQueue, with_retries
from nexrun.scheduler.events import Event, Events
from nexrun.tasks.spec import TaskSpec
from nexrun.text import redact
from nexrun.timers.clock import Clock

if TYPE_CHECKING:
    from urllib.request import OpenerDirector, Request

HEARTBEAT_SECONDS = 60.0
_TIMEOUT_SECONDS = 10.0
# For each server. Fewer than gevent's ten threads for looking up names.
_MAX_CONCURRENT = 8
_MAX_URLS = 10_000


class Ping(NamedTuple):
    suffix: str = ""
    query: str = ""
    body: str = ""


class Pings:
    """The heartbeat is left out unless `is_working()`, so that the monitor notices that too."""

    def __init__(
        self, clock: Clock, events: Events, node: int, is_working: Callable[[], bool]
    ) -> None:
        self._clock, self._events, self._node = clock, events, node
        self._is_working = is_working
        self._queues: dict[str, DeliveryQueue[Ping]] = {}
        self._listening = False
        self._heartbeat: str | None = None
        self._timer = 0

    def expect(self, tasks: Iterable[TaskSpec]) -> None:
        """Listening starts with the first task that pings, so that other apps pay nothing."""
        if not self._listening and any(task.policy.pings for task in tasks):
            self._listening = True
            _opener()
            self._events.listen(self._report, "run_started", "run_finished")

    def set_heartbeat(self, url: str | None) -> None:
        if url != self._heartbeat:
            self._heartbeat = url
            self._clock.cancel(self._timer)
            if url is not None:
                _opener()
                self._beat(url)

    def _beat(self, url: str) -> None:
        if self._is_working():
            self._send(url, Ping())
        self._timer = self._clock.call_later(HEARTBEAT_SECONDS, self._beat, url)

    def _report(self, event: Event) -> None:
        if (run := event.run) is None or not run.started or not run.spec.policy.pings:
            return
        ending = "" if run.outcome == "succeeded" else "/fail"
        suffix = "/start" if event.kind == "run_started" else ending
        # The protocol takes only a UUID as a run's id.
        rid = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._node} {event.task} {run.slot} {run.started}")
        body = redact(f"run {run.id} {run.outcome}: {run.reason or ''}".removesuffix(": "))
        for url in run.spec.policy.pings:
            self._send(url, Ping(suffix, f"rid={rid}", body))

    def _send(self, url: str, ping: Ping) -> None:
        if url not in self._queues:
            if len(self._queues) > _MAX_URLS:
                self._queues = {u: c for u, c in self._queues.items() if c.busy}
            what = f"a ping to {urlsplit(url).hostname}"
            self._queues[url] = DeliveryQueue(what, partial(_deliver, what, url), 100)
        self._queues[url].send(ping)


def _deliver(what: str, url: str, ping: Ping) -> None:
    with_retries(what, partial(_attempt, url, ping), (1, 5))


def _attempt(url: str, ping: Ping) -> str | None:
    """What went wrong, in words that never quote the URL."""
    from http.client import HTTPException
    from urllib.error import HTTPError

    try:
        request = _request(url, ping)
        with _semaphore(request.host), Timeout(_TIMEOUT_SECONDS, TimeoutError("no answer")):
            _opener().open(request).close()
    except HTTPError as error:
        error.close()
        return f"HTTP status {error.code}"
    except OSError as error:
        return str(getattr(error, "reason", error))
    except (HTTPException, ValueError) as error:
        return type(error).__name__
    return None


def _request(url: str, ping: Ping) -> "Request":
    from urllib.request import Request

    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    path = parts.path.rstrip("/") + ping.suffix if ping.suffix else parts.path
    query = "&".join(filter(None, (parts.query, ping.query)))
    parts = parts._replace(
        netloc=host, path=quote(path, punctuation), query=quote(query, punctuation)
    )
    headers = {"User-Agent": "nexrun", "Content-Type": "text/plain; charset=utf-8"}
    request = Request(parts.geturl(), ping.body.encode(errors="replace") or None, headers)
    if login:
        secret = b64encode(unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    return request


@cache
def _semaphore(server: str) -> Semaphore:
    return Semaphore(_MAX_CONCURRENT)


@cache
def _opener() -> "OpenerDirector":
    """Loading the certificates takes long enough to delay a timer, so it is done once, early."""
    import ssl
    from urllib.request import HTTPSHandler, build_opener

    return build_opener(HTTPSHandler(context=ssl.create_default_context()))
