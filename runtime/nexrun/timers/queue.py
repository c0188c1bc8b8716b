"""Pending timers in due order, cheap to add and to clear at any number."""

from bisect import insort
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

Timer = tuple[float, int, Callable[..., Any], tuple[Any, ...]]
"""When it is due, its id, and what to call."""

_FINE = 1 / 16
_COARSE = 16.0
_FEW = 32
_TIDY_EVERY = 2**14 - 1


class TimerQueue:
    """Timers wait unsorted in buckets, by id; only the nearest are sorted.

    `live` alone holds the far ones, so clearing a timer is one `pop`.
    """

    __slots__ = (
        *("_buckets", "_filed", "_head", "_horizon", "_near", "_starts"),
        *("armed", "last_id", "live", "on_earlier"),
    )

    def __init__(self, on_earlier: Callable[[], None]) -> None:
        self.live: dict[int, Timer] = {}
        self.last_id = 0
        self.armed = inf  # adding a timer that is due before this calls `on_earlier`
        self.on_earlier = on_earlier
        self._near: list[Timer] = []
        self._head = 0
        self._horizon = 0.0
        self._buckets: dict[float, list[int]] = {}
        self._starts: list[float] = []
        self._filed = 0  # `last_id` at the last tidying

    def add(self, due: float, fn: Callable[..., Any], args: tuple[Any, ...], id: int = 0) -> int:
        """With `id`, a timer that has come due is set again."""
        if not id:
            id = self.last_id = self.last_id + 1
            if not id & _TIDY_EVERY:
                self._tidy()
        timer = self.live[id] = (due, id, fn, args)
        horizon = self._horizon
        if due < horizon or len(self._near) < _FEW:
            insort(self._near, timer, self._head)
        else:
            start = due - due % (_FINE if due - horizon < _COARSE else _COARSE)
            try:
                self._buckets[start].append(id)
            except KeyError:
                self._buckets[start] = [id]
                heappush(self._starts, start)
        if due < self.armed:
            self.on_earlier()
        return id

    def take_due(self, now: float) -> Iterator[Timer]:
        """Remove and yield each timer that is due. Another taker may go on where this one waits."""
        self._open(now)
        near, pop = self._near, self.live.pop
        while (head := self._head) < len(near) and (timer := near[head])[0] <= now:
            self._head = head + 1
            if pop(timer[1], None) is not None:
                yield timer

    def next_due(self) -> float:
        """When to look again."""
        near, live = self._near, self.live
        if not live:
            self.clear()
            return inf
        while self._head < len(near) and near[self._head][1] not in live:
            self._head += 1
        if self._head * 2 >= len(near):
            del near[: self._head]
            self._head = 0
        return min(near[self._head][0] if near else inf, self._starts[0] if self._starts else inf)

    def crowded(self, until: float) -> bool:
        """Whether many timers are due before `until`."""
        index = self._head + 16
        return index < len(self._near) and self._near[index][0] < until

    def clear(self) -> None:
        for holder in (self.live, self._near, self._buckets, self._starts):
            holder.clear()
        self._head = 0

    def _open(self, now: float) -> None:
        near, live, starts = self._near, self.live, self._starts
        self._horizon = horizon = now - now % _FINE + _FINE
        while starts and starts[0] <= now:
            start = heappop(starts)
            timers = filter(None, map(live.get, self._buckets.pop(start)))
            del near[: self._head]
            self._head = 0
            if start % _COARSE:
                near += timers
            else:
                for timer in timers:
                    if timer[0] < horizon:
                        near.append(timer)
                    else:
                        self._refile(timer)
            near.sort()

    def _refile(self, timer: Timer) -> None:
        start = timer[0] - timer[0] % _FINE
        if start not in self._buckets:
            heappush(self._starts, start)
        self._buckets.setdefault(start, []).append(timer[1])

    def _tidy(self) -> None:
        """Forget cleared timers, once they may outnumber the others."""
        live = self.live
        if self.last_id - self._filed < 2 * len(live):
            return
        self._filed = self.last_id
        self._near[:] = [timer for timer in self._near[self._head :] if timer[1] in live]
        self._head = 0
        kept = ((start, [*filter(live.__contains__, ids)]) for start, ids in self._buckets.items())
        self._buckets = {start: ids for start, ids in kept if ids}
        self._starts[:] = self._buckets
        heapify(self._starts)
