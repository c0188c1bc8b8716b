"""`@app.on_event`."""

from collections.abc import Callable, Iterable
from functools import partial

from nexrun import aio
from nexrun.engine.events import Event, Events
from nexrun.observers.courier import Courier
from nexrun.timers.registry import name_of


def attach(events: Events, hooks: Iterable[Callable[[Event], object]]) -> None:
    for hook in hooks:
        courier = Courier[Event](f"the event hook {name_of(hook)}", partial(aio.call, hook), 50_000)
        events.listen(courier.send)
