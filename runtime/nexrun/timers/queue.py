"""Pending timers in due order, cheap to add and to clear at any number."""

from bisect import bisect, insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import repeat
from math import inf
from operator import itemgetter, length_hint
from typing import Any

Timer = tuple[float, int, Callable[..., Any], tuple[Any, ...]]
"""When it is due, its id, and what to call."""

_FINE_SECONDS = 1 / 16
_COARSE_SECONDS = 16.0
_SORTED_EARLY = _INSERTED_SINGLY = 32
_FILE_EVERY = 1024 - 1
_BATCH = 2000
_due, _id = itemgetter(0), itemgetter(1)


class TimerQueue:
    """A new timer is only noted in `live`, so clearing it is one `pop`.

    When the queue is next consulted, far timers are filed unsorted in buckets, by id, and near
    ones are sorted.
    """

    __slots__ = (
        *("_buckets", "_filed", "_head", "_near", "_now", "_starts", "_stored", "_taking"),
        *("armed", "last_id", "live", "on_earlier"),
    )

    def __init__(self, now: Callable[[], float], on_earlier: Callable[[], None]) -> None:
        self.live: dict[int, Timer] = {}
        self.last_id = 0
        self.armed = inf
        """Adding a timer that is due before this calls `on_earlier`; so, at times, do others."""
        self.on_earlier = on_earlier
        self._now = now
        self._filed = 0  # the last id that has its place
        self._near: list[Timer] = []
        self._head = 0
        self._taking: Iterator[Timer] = iter([])
        self._buckets: dict[float, list[int]] = {}
        self._starts: list[float] = []
        self._stored = 0  # at least as many as are in `_near` and the buckets

    def add(self, due: float, fn: Callable[..., Any], args: tuple[Any, ...]) -> int:
        id = self.last_id = self.last_id + 1
        self.live[id] = (due, id, fn, args)
        if due < self.armed or not id & _FILE_EVERY:
            self.on_earlier()
        return id

    def put_back(self, timer: Timer) -> None:
        """Set a timer again, under its old id."""
        self.live[timer[1]] = timer
        if timer[1] <= self._filed:
            self._file((timer,))
        if timer[0] < self.armed:
            self.on_earlier()

    def take_due(self, now: float) -> Iterator[Timer]:
        """A batch of due timers, each removed as it is reached. Another taker may finish it."""
        if not length_hint(self._taking):
            if self._filed < self.last_id:
                self._file_new()
            while self._starts and self._starts[0] <= now:
                self._open(heappop(self._starts))
            near, head = self._near, self._head
            self._head = bisect(near, now, head, min(len(near), head + _BATCH), key=_due)
            self._taking = iter(near[head : self._head])
        return filter(None, map(self.live.pop, map(_id, self._taking), repeat(None)))

    def next_due(self) -> float:
        """When to look again."""
        near, live = self._near, self.live
        if not live:
            self.clear()
            return inf
        if length_hint(self._taking):
            return 0.0
        if self._filed < self.last_id:
            self._file_new()
        while self._head < len(near) and near[self._head][1] not in live:
            self._head += 1
        if self._head * 2 >= len(near):
            del near[: self._head]
            self._head = 0
        starts = self._starts
        while starts and (not near or starts[0] <= near[self._head][0]):
            if len(self._buckets[starts[0]]) > _SORTED_EARLY:
                return starts[0]
            # Waking only to open a small bucket would cost more than opening it now.
            self._sort_in(list(self._take_bucket(heappop(starts))))
        return near[self._head][0] if near else inf

    def crowded(self, until: float) -> bool:
        """Whether many timers are due before `until`."""
        index = self._head + 16
        return index < len(self._near) and self._near[index][0] < until

    def clear(self) -> None:
        for holder in (self.live, self._near, self._buckets, self._starts):
            holder.clear()
        self._head = self._stored = 0
        self._filed = self.last_id
        deque(self._taking, 0)

    def _file_new(self) -> None:
        ids, self._filed = range(self._filed + 1, self.last_id + 1), self.last_id
        self._stored += len(ids)
        self._file(filter(None, map(self.live.get, ids)))
        if self._stored > 2 * len(self.live) + _FILE_EVERY:
            self._forget_cleared()

    def _file(self, timers: Iterable[Timer]) -> None:
        soon: list[Timer] = []
        buckets, now = self._buckets, self._now()
        # Ties keep their order only if no timer gets ahead of one that waits in a bucket.
        horizon, far = (
            min([now - now % _FINE_SECONDS + _FINE_SECONDS, *self._starts[:1]]),
            now + _COARSE_SECONDS,
        )
        for timer in timers:
            if (due := timer[0]) < horizon:
                soon.append(timer)
                continue
            start = due - due % (_FINE_SECONDS if due < far else _COARSE_SECONDS)
            try:
                buckets[start].append(timer[1])
            except KeyError:
                buckets[start] = [timer[1]]
                heappush(self._starts, start)
        self._sort_in(soon)

    def _sort_in(self, timers: list[Timer]) -> None:
        if len(timers) <= _INSERTED_SINGLY:
            for timer in timers:
                insort(self._near, timer, self._head, key=_due)
        else:
            self._near[:] = sorted(self._near[self._head :] + timers, key=_due)
            self._head = 0

    def _take_bucket(self, start: float) -> Iterator[Timer]:
        return filter(None, map(self.live.get, sorted(self._buckets.pop(start))))

    def _open(self, start: float) -> None:
        timers = self._take_bucket(start)
        if start % _COARSE_SECONDS:
            self._sort_in(list(timers))
        else:  # it may be a coarse one
            found = list(timers)
            self._sort_in([timer for timer in found if timer[0] < start + _FINE_SECONDS])
            self._file(timer for timer in found if timer[0] >= start + _FINE_SECONDS)

    def _forget_cleared(self) -> None:
        live = self.live
        self._near[:] = [timer for timer in self._near[self._head :] if timer[1] in live]
        self._head, self._stored = 0, len(live)
        kept = ((start, [*filter(live.__contains__, ids)]) for start, ids in self._buckets.items())
        self._buckets = {start: ids for start, ids in kept if ids}
        self._starts[:] = self._buckets
        heapify(self._starts)
