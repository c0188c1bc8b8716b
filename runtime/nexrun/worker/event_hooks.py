"""`@app.on_event`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nexrun import aio
from nexrun.delivery_queue import DeliveryQueue
from nexrun.protocol.messages import MAX_QUEUED_EVENTS, Notify
from nexrun.registry import Registry
from nexrun.timers.user_timers import name_of
from nexrun.worker.outcome import error_for
from nexrun.worker.run import Run, RunContext, RunOwner

_KEEP_ERROR_SECONDS = 5.0


class Event(NamedTuple):
    """`run` is set for the run events, and where a run's end changed the task's health."""

    kind: str
    task: str | None = None
    reason: str | None = None
    run: Run | None = None


class EventHooks:
    def __init__(self, app: Registry, owner: RunOwner) -> None:
        self._app, self._owner = app, owner
        self._queues: dict[Callable[[Event], object], DeliveryQueue[Event]] = {}
        self._errors: dict[tuple[str, str | None, int], BaseException] = {}

    def keep_error(self, run: RunContext) -> None:
        """Its events come back from the scheduler, which has only the text of the exception."""
        if self._app.event_hooks and run.error is not None:
            self._errors[key := (run.name, run.key, run.slot)] = run.error
            self._owner.clock.call_later(_KEEP_ERROR_SECONDS, self._errors.pop, key, None)

    def deliver(self, message: Notify) -> None:
        event = Event(message.kind, message.task, message.reason, self._run_of(message))
        for hook in self._app.event_hooks:
            if hook not in self._queues:
                what = f"the event hook {name_of(hook)}"
                self._queues[hook] = DeliveryQueue(what, partial(aio.call, hook), MAX_QUEUED_EVENTS)
            self._queues[hook].send(event)

    def _run_of(self, message: Notify) -> Run | None:
        if (info := message.run) is None:
            return None
        run = RunContext(self._owner, info.task, info.zone, info.id, info.slot)
        run.update(info)
        run.ended = True
        if (result := message.result) is not None:
            run.outcome, run.reason = result.outcome, result.reason
            task = self._app.tasks.get(info.task)
            if (stand_in := error_for(result, task.policy.timeout if task else None)) is not None:
                run.error = self._errors.get((info.task, info.key, info.slot), stand_in)
        return Run(run)
