"""Named locks between the processes of one host. The kernel frees them when a holder dies."""

import fcntl
import os
import struct
from hashlib import blake2b

FILES = 16
"""The kernel searches a list of all the locks on a file, so they are spread over several."""

_RANGE_LEN = 2**28
FLOCK = struct.Struct("hhqqi4x")


class HostLocks:
    """Each name is a range of an empty file, and the length locked tells who holds it.

    A process does not exclude itself, and closing any copy of a file frees all of its locks.
    """

    def __init__(self, fds: list[int]) -> None:
        self._fds = fds

    def take(self, name: str, holder: int = 0) -> bool:
        fd, start = self._place(name)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, holder % _RANGE_LEN + 1, start)
        except BlockingIOError, PermissionError:
            return False
        return True

    def release(self, name: str) -> None:
        fd, start = self._place(name)
        fcntl.lockf(fd, fcntl.LOCK_UN, _RANGE_LEN, start)

    def holder(self, name: str, near: int = 0) -> int | None:
        """The number with which another process took the lock. `near` supplies its high bits."""
        fd, start = self._place(name)
        asked = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0)
        kind, _, _, length, _ = FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_GETLK, asked))
        if kind == fcntl.F_UNLCK:
            return None
        low: int = length - 1
        return low and low + _RANGE_LEN * max(0, round((near - low) / _RANGE_LEN))

    def identity(self) -> str:
        """Equal for two processes of one kernel only if they see each other's locks."""
        return identity_of(os.fstat(self._fds[0]))

    def _place(self, name: str) -> tuple[int, int]:
        digest = int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=5).digest())
        return self._fds[digest % FILES], (digest >> 5) * _RANGE_LEN


def identity_of(file: os.stat_result) -> str:
    return f"{file.st_dev}:{file.st_ino}"
