"""`.ping(url)` and `App(heartbeat=)`, in the protocol of healthchecks.io."""

import uuid
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import cache
from string import punctuation
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import gevent
from gevent import Timeout
from gevent.lock import Semaphore

from nexrun.delivery_queue import DeliveryQueue
from nexrun.scheduler.events import Event, Events
from nexrun.system.logs import log
from nexrun.tasks.spec import TaskSpec
from nexrun.text import redact
from nexrun.timers.clock import Clock

if TYPE_CHECKING:
    from urllib.request import OpenerDirector, Request

HEARTBEAT_SECONDS = 60.0
_TIMEOUT_SECONDS = 10.0
# For each server. Fewer than gevent's ten threads for looking up names.
_MAX_CONCURRENT = 8
_MAX_URLS, _MAX_QUEUED = 10_000, 100
# Seconds between tries. healthchecks.io takes five pings a minute, and refuses with status 200.
_PAUSES, _FAILURE_PAUSES = (1, 5), (1, 5, 15, 30, 60, 120)
_NO_SUCH_PAGE = "HTTP status 404"
_UNKNOWN_CHECK, _RATE_LIMITED = "the monitor has no such check", "the monitor's rate limit"
_REFUSALS = {b"OK (not found)": _UNKNOWN_CHECK, b"OK (rate limited)": _RATE_LIMITED}


class Ping(NamedTuple):
    suffix: str = ""
    query: str = ""
    body: str = ""


class Pings:
    """The heartbeat is left out unless `is_working()`, so that the monitor notices that too."""

    def __init__(self, clock: Clock, events: Events, is_working: Callable[[], bool]) -> None:
        self._clock, self._events = clock, events
        self._is_working = is_working
        self._queues: dict[str, _Monitor] = {}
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
        rid = uuid.uuid5(uuid.NAMESPACE_OID, f"{event.task} {run.slot} {run.started}")
        body = redact(f"run {run.id} {run.outcome}: {run.reason or ''}".removesuffix(": "))
        for url in run.spec.policy.pings:
            self._send(url, Ping(suffix, f"rid={rid}", body))

    def _send(self, url: str, ping: Ping) -> None:
        if url not in self._queues:
            if len(self._queues) > _MAX_URLS:
                self._queues = {u: c for u, c in self._queues.items() if c.busy}
            self._queues[url] = _Monitor(url)
        self._queues[url].send(ping)


class _Monitor(DeliveryQueue[Ping]):
    """The pings for one URL. Where not all can be sent, a failure's is the one that is."""

    def __init__(self, url: str) -> None:
        self._url, self._name = url, f"a ping to {urlsplit(url).hostname}"
        self._lacks: set[str] = {"/start"} if _is_uptime_kuma(url) else set()
        super().__init__(self._name, self._ping, _MAX_QUEUED)

    def send(self, ping: Ping) -> None:
        if len(self.queue) == _MAX_QUEUED:
            self.queue.remove(next((p for p in self.queue if p.suffix != "/fail"), self.queue[0]))
        super().send(ping)

    def _ping(self, ping: Ping) -> None:
        problem = None
        for pause in (0, *(_FAILURE_PAUSES if ping.suffix == "/fail" else _PAUSES)):
            if ping.suffix in self._lacks:
                return
            gevent.sleep(pause)
            if (problem := _attempt(self._url, ping)) is None:
                return
            if problem == _NO_SUCH_PAGE and ping.suffix:  # it has one URL, for successes
                self._lacks.add(ping.suffix)
                log.info(f"{self._name} found no {ping.suffix}, so that is left out from now on")
                return
            if problem == _UNKNOWN_CHECK or (problem == _RATE_LIMITED and ping.suffix != "/fail"):
                break
        log.warning(f"{self._name} was not delivered", error=problem)


def _is_uptime_kuma(url: str) -> bool:
    return "/api/push/" in urlsplit(url).path


def _attempt(url: str, ping: Ping) -> str | None:
    """What went wrong, in words that never quote the URL."""
    from http.client import HTTPException
    from urllib.error import HTTPError

    try:
        request = _request(url, ping)
        timeout = Timeout(_TIMEOUT_SECONDS, TimeoutError("no answer"))
        with _semaphore(request.host), timeout, _opener().open(request) as response:
            return _REFUSALS.get(response.read(64).strip())
    except HTTPError as error:
        error.close()
        return _RATE_LIMITED if error.code == 429 else f"HTTP status {error.code}"
    except OSError as error:
        return str(getattr(error, "reason", error))
    except (HTTPException, ValueError) as error:
        return type(error).__name__


def _request(url: str, ping: Ping) -> Request:
    from urllib.request import Request

    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    if ping.body and _is_uptime_kuma(url):  # it takes a GET, with the result in the query
        result = {"status": "down" if ping.suffix else "up", "msg": ping.body[:250]}
        query = urlencode(dict(parse_qsl(parts.query, keep_blank_values=True)) | result)
        parts, ping = parts._replace(query=query), Ping()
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
def _opener() -> OpenerDirector:
    """Loading the certificates takes long enough to delay a timer, so it is done once, early."""
    import ssl
    from urllib.request import HTTPSHandler, build_opener

    return build_opener(HTTPSHandler(context=ssl.create_default_context()))
