"""`@app.on_event`."""

from collections.abc import Callable, Iterable
from functools import partial

from nexrun import aio
from nexrun.delivery_queue import DeliveryQueue
from nexrun.engine.events import Event, Events
from nexrun.timers.user_timers import name_of


def attach(events: Events, hooks: Iterable[Callable[[Event], object]]) -> None:
    for hook in hooks:
        courier = DeliveryQueue[Event](
            f"the event hook {name_of(hook)}", partial(aio.call, hook), 50_000
        )
        events.listen(courier.send)
