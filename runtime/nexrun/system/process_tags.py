"""Finding every descendant of a process, wherever it has gone.

A descendant can leave its process group and its session, lose its parent and clear its variables,
and cgroups are seldom ours to make. But it keeps its resource limits, which anyone can read in
/proc. Linux has ignored one of them, the limit on file locks, since 2.4.25. So a child is started
with a number of its own there: its **tag**.

Tags nest, so each is a range. A scheduler has a random one; each of its children has a part of
that; and each attempt in a worker has one number of the worker's part.

Run as a script, this file kills a range. It needs only the standard library.
"""

import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from math import inf
from time import monotonic
from weakref import WeakValueDictionary

_RLIMIT_LOCKS = 10
_LINE = re.compile(rb"Max file locks +(\d+)")
_ATTEMPTS, _CHILDREN = 1 << 16, 1 << 20  # after so many, a tag is used again

_first = (int.from_bytes(os.urandom(4)) >> 5 | 1) * _CHILDREN * _ATTEMPTS
ALL_CHILDREN = range(_first, _first + _CHILDREN * _ATTEMPTS)
_serials = count(int.from_bytes(os.urandom(2)))


_in_use: WeakValueDictionary[int, object] = WeakValueDictionary()
_scanned: dict[int, int] = {}
_scanned_at = -inf


def for_child() -> range:
    """Call `reserve` next."""
    while (start := ALL_CHILDREN.start + next(_serials) % _CHILDREN * _ATTEMPTS) in _in_use:
        pass
    return range(start, start + _ATTEMPTS)


def for_attempt(owner: object) -> range:
    own = resource.getrlimit(_RLIMIT_LOCKS)[0]
    first = own - own % _ATTEMPTS if own >= len(ALL_CHILDREN) else ALL_CHILDREN.start
    while (number := first + 1 + next(_serials) % (_ATTEMPTS - 1)) in _in_use:
        pass
    reserve(tag := range(number, number + 1), owner)
    return tag


def reserve(tag: range, owner: object) -> None:
    """It is not given out again for as long as that object lives."""
    _in_use[tag.start] = owner


def apply(number: int, pid: int = 0) -> None:
    """Where an administrator has set a hard limit, only the process group can be found."""
    with suppress(ValueError, OSError):
        resource.prlimit(pid, _RLIMIT_LOCKS, (number, resource.getrlimit(_RLIMIT_LOCKS)[1]))


@contextmanager
def applied(number: int) -> Iterator[None]:
    """For the children that are started meanwhile."""
    before = resource.getrlimit(_RLIMIT_LOCKS)[0]
    apply(number)
    try:
        yield
    finally:
        apply(before)


def find(tag: range, as_of: float = inf) -> set[int]:
    """A scan takes about 15 µs for each process, so one made since that moment is used again."""
    global _scanned, _scanned_at
    if _scanned_at < as_of:
        _scanned = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError), open(f"/proc/{name}/limits", "rb", buffering=0) as file:
                if found := _LINE.search(file.read(4096)):
                    _scanned[int(name)] = int(found[1])
        _scanned_at = monotonic()
    return {pid for pid, number in _scanned.items() if number in tag} - {os.getpid()}


def send_signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def kill(tag: range) -> None:
    """It looks again until there is no new one, since they may be forking."""
    killed: set[int] = set()
    while pids := find(tag) - killed:
        send_signal(pids, signal.SIGKILL)
        killed |= pids


if __name__ == "__main__":
    kill(range(int(sys.argv[1]), int(sys.argv[2])))
