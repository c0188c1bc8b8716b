"""Named locks between the processes of one host. The kernel frees them when a holder dies."""

import fcntl
import os
import struct
from hashlib import blake2b

_ROOM = 2**28
_FLOCK = struct.Struct("hhqqi4x")


class HostLocks:
    """Each name is a range of one empty file, and the length locked tells who holds it.

    A process does not exclude itself, and closing any copy of the file frees all of its locks.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def take(self, name: str, holder: int = 0) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, holder % _ROOM + 1, _start(name))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, name: str) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, _ROOM, _start(name))

    def holder(self, name: str) -> int | None:
        """The low 28 bits of the number with which another process took the lock."""
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _start(name), 1, 0)
        kind, _, _, length, _ = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_GETLK, asked))
        return None if kind == fcntl.F_UNLCK else int(length) - 1

    def identity(self) -> str:
        """Equal for two processes of one kernel only if they see each other's locks."""
        found = os.fstat(self._fd)
        return f"{found.st_dev}:{found.st_ino}"


def _start(name: str) -> int:
    digest = blake2b(name.encode(errors="replace"), digest_size=5).digest()
    return (int.from_bytes(digest) >> 5) * _ROOM
