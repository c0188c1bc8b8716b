"""Timers for any gevent program: `after`, `tick`, `clear`, and ways to inspect them."""

import os
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypedDict, overload

from nexrun.tasks.signatures import takes_no_parameters
from nexrun.text import quoted
from nexrun.timers.clock import Clock
from nexrun.timers.user_timers import Tick, Timers, name_of

__all__ = ["after", "clear", "clear_all", "exists", "ids", "info", "stats", "tick"]

_MAX_DELAY_MS = 86_400_000


class TimerInfo(TypedDict):
    id: int
    kind: str
    callback: str
    due_in_ms: float
    interval_ms: float | None
    rounds: int


def after[*Ts](ms: float, fn: Callable[[*Ts], object], *args: *Ts) -> int:
    """Call `fn(*args)` once, in `ms` milliseconds. Returns the timer's id."""
    if not (type(ms) is int and 0 < ms <= _MAX_DELAY_MS and callable(fn)):
        _check(ms, fn)
    return _add(registry.now() + ms * 0.001, fn, args)


@overload
def tick(ms: float, fn: Callable[[], object]) -> int: ...


@overload
def tick[*Ts](ms: float, fn: Callable[[int, *Ts], object], *args: *Ts) -> int: ...


def tick(ms: float, fn: Callable[..., object], *args: Any) -> int:  # type: ignore[misc]
    """Call `fn(timer_id, *args)` every `ms` milliseconds, until the timer is cleared."""
    _check(ms, fn)
    timer = Tick(registry, ms / 1000, fn)
    timer.id = _add(timer.due, timer, ())
    if args or not takes_no_parameters(fn):
        timer.args = (timer.id, *args)
    return timer.id


def clear(timer_id: int) -> bool:
    """Stop a timer. False if it is unknown, finished or already cleared."""
    if _live.pop(timer_id, None) is None:
        return False
    if not _live:
        registry.replan()
    return True


def clear_all() -> int:
    """Stop every timer, and return how many there were."""
    return sum(map(clear, ids()))


def exists(timer_id: int) -> bool:
    return timer_id in _live


def ids() -> list[int]:
    return sorted(_live)


def info(timer_id: int) -> TimerInfo | None:
    if (timer := _live.get(timer_id)) is None:
        return None
    due, _, fn, _ = timer
    ticker = fn if type(fn) is Tick else None
    return {
        "id": timer_id,
        "kind": "tick" if ticker else "after",
        "callback": name_of(ticker.fn if ticker else fn),
        "due_in_ms": round(max(0.0, due - registry.now()) * 1000, 3),
        "interval_ms": round(ticker.period * 1000, 3) if ticker else None,
        "rounds": ticker.rounds if ticker else 0,
    }


def stats() -> dict[str, int]:
    """How many timers are `pending`, and how many were `created` in all."""
    return {"pending": len(_live), "created": registry.queue.last_id}


def use(timers: Timers) -> Timers:
    """Send all calls to another registry, as a simulation does. Returns the one before."""
    global registry, _add, _live
    before, registry = registry, timers
    _add, _live = timers.queue.add, timers.queue.live
    return before


def drop_new_unless(wanted: Callable[[], object]) -> None:
    """Until the next `use`, clear each new timer at once, unless `wanted()`."""
    global _add

    def add(due: float, fn: Callable[..., Any], args: tuple[Any, ...]) -> int:
        timer_id = registry.queue.add(due, fn, args)
        if not wanted():
            clear(timer_id)
        return timer_id

    _add = add


def _check(ms: object, fn: object) -> None:
    if isinstance(ms, bool) or not isinstance(ms, int | float):
        _refuse(TypeError, ms)
    if not 1 <= ms <= _MAX_DELAY_MS:
        hint = "; for longer, schedule a task with .once_at()" if ms > _MAX_DELAY_MS else ""
        _refuse(ValueError, ms, hint)
    if not callable(fn):
        raise TypeError(f"{quoted(fn)} is not callable; pass the function, without calling it")


def _refuse(kind: type[Exception], ms: object, hint: str = "") -> NoReturn:
    raise kind(f"a timer takes from 1 to {_MAX_DELAY_MS:,} milliseconds, not {quoted(ms)}{hint}")


def _real_clock() -> Clock:
    from nexrun.timers.real import real_clock

    return real_clock()


_inherited: list[Timers] = []  # kept, since freeing a waiting greenlet would run it
registry = Timers(_real_clock, time.monotonic)
_add, _live = registry.queue.add, registry.queue.live
os.register_at_fork(
    after_in_child=lambda: _inherited.append(use(Timers(_real_clock, time.monotonic)))
)
