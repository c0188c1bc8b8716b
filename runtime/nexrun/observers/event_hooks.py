"""Passing events on to the worker, for `@app.on_event`."""

from collections import deque

from nexrun.protocol.messages import MAX_QUEUED_EVENTS, Notify
from nexrun.scheduler.dispatcher import Dispatcher
from nexrun.scheduler.events import Event, Events
from nexrun.system.logs import log


class EventForwarder:
    """While there is no worker, or it is held, events wait here. The oldest give way."""

    def __init__(self, events: Events, dispatcher: Dispatcher) -> None:
        self._events, self._dispatcher = events, dispatcher
        self._queue: deque[Notify] = deque(maxlen=MAX_QUEUED_EVENTS)
        self._listening = self._overflowed = False
        dispatcher.on_available.append(self._send_queued)

    def on_new_worker(self, has_hooks: bool) -> None:
        """Listening starts with the first app that has such a hook, so others pay nothing."""
        if has_hooks and not self._listening:
            self._listening = True
            self._events.listen(self._forward)

    def _forward(self, event: Event) -> None:
        if len(self._queue) == MAX_QUEUED_EVENTS and not self._overflowed:
            self._overflowed = True
            log.warning("the worker takes no events: the oldest are dropped")
        info, result = (event.run.info(), event.run.result) if event.run else (None, None)
        info = info and info._replace(arguments="")
        self._queue.append(Notify(event.kind, event.task, event.reason, info, result))
        self._send_queued()

    def _send_queued(self) -> None:
        if (worker := self._dispatcher.available) is not None:
            self._overflowed = False
            while self._queue:
                worker.link.send(self._queue.popleft())
