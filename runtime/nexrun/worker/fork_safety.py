"""What children must not inherit from a process that preloads the app."""

import fcntl
import gc
import os
import random
import sqlite3
import stat
import sys
import threading
from _socket import SOCK_STREAM
from _socket import socket as RawSocket
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from nexrun.text import join_words


def threads_and_connections() -> dict[object, str]:
    """A child would lack the threads, and share the connections with its siblings."""
    found: dict[object, str] = {
        thread: f"the thread {thread.name!r}"
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread | threading._MainThread)  # type: ignore[attr-defined]
    }
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it is no socket, or is not connected
            if (peer := _peer_of(fd)) is not None:
                found[fd, peer] = f"a connection to {peer}"
    return found


def problem_since(before: dict[object, str]) -> str | None:
    left = [what for key, what in threads_and_connections().items() if key not in before]
    left += filter(None, map(_sqlite_file, gc.get_objects()))
    if not left:
        return None
    return (
        f"loading the app leaves {join_words(sorted(set(left)))}, which a forked child cannot "
        "use; start or open that inside the job, or remove preload=True"
    )


def files_being_read() -> dict[int, int]:
    """Their descriptors and offsets. Children would move each other's, unless they `reopen`."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if read_only and stat.S_ISREG(os.fstat(fd).st_mode):
                found[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return found


def reopen(offsets: dict[int, int]) -> None:
    for fd, offset in offsets.items():
        with suppress(OSError):
            os.lseek(own := os.open(f"/proc/self/fd/{fd}", os.O_RDONLY), offset, os.SEEK_SET)
            os.dup2(own, fd, os.get_inheritable(fd))
            os.close(own)


def _peer_of(fd: int) -> str | None:
    if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
        return None
    probe = RawSocket(fileno=os.dup(fd))
    try:
        peer = probe.getpeername() if probe.type == SOCK_STREAM else None
    finally:
        probe.close()
    return "{}:{}".format(*peer) if isinstance(peer, tuple) else os.fsdecode(peer) if peer else None


def _sqlite_file(found: Any) -> str | None:
    if issubclass(type(found), sqlite3.Connection):
        with suppress(sqlite3.Error):  # it is closed
            if path := found.execute("PRAGMA database_list").fetchone()[2]:
                return f"a connection to {path}"
    return None


class RandomSeeds:
    """Generators that got their seed from the system would give every child the same numbers.

    Make it before the app is loaded. Python itself reseeds the functions of `random`.
    """

    def __init__(self) -> None:
        self._unseeded: WeakSet[random.Random] = WeakSet()
        self._numpy: list[Any] = []
        self._drawn: set[int] | None = set()  # numpy takes its seeds from `secrets`
        seed = self._seed = random.Random.seed
        draw = random.SystemRandom.getrandbits

        def note_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            seed(generator, a, version)

        def note_bits(source: random.SystemRandom, count: int) -> int:
            bits = draw(source, count)
            if self._drawn is not None:
                self._drawn.add(bits)
            return bits

        random.Random.seed = note_seed  # type: ignore[assignment]
        random.SystemRandom.getrandbits = note_bits  # type: ignore[assignment]

    def find_numpy_generators(self) -> None:
        """Call it when the app has loaded."""
        drawn, self._drawn = self._drawn or set(), None
        random.Random.seed = self._seed  # type: ignore[method-assign]
        if numpy_random := sys.modules.get("numpy.random"):
            self._numpy = [
                found
                for found in gc.get_objects()
                if issubclass(type(found), numpy_random.BitGenerator)
                and isinstance(entropy := getattr(found.seed_seq, "entropy", None), int)
                and entropy in drawn
            ]

    def renew(self) -> None:
        for generator in self._unseeded:
            generator.seed()
        for bits in self._numpy:
            bits.state = type(bits)().state
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
