"""What `serve` needs of the machine. `check` asks the same questions."""

import os
import sys

from nexrun.errors import NexrunError

_MIN_SQLITE = (3, 35)  # for RETURNING


def is_linux() -> bool:
    return os.uname().sysname == "Linux"


def check_system() -> None:
    if not is_linux():
        raise NexrunError(
            f"the daemon needs Linux, and this is {os.uname().sysname}; run it in a container"
        )
    if sys.maxsize < 2**32 and "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        # musl's 64-bit times go to functions with other names there.
        raise NexrunError("on a 32-bit system the daemon needs glibc; use a 64-bit image")
    if not os.path.exists("/proc/self/stat"):
        raise NexrunError("the daemon needs /proc, to find its jobs' processes; mount it")
    if "t" in sys.abiflags:
        raise NexrunError("the daemon needs the GIL; use a Python that is not free-threaded")
    from nexrun.system import libc

    try:
        os.close(libc.memfd_create(b"nexrun"))
        os.close(libc.TimerFile().fd)
    except (AttributeError, OSError) as error:
        raise NexrunError(
            f"the daemon needs memfd_create and timerfd_create ({error}); "
            "allow them in the sandbox, or use a newer system"
        ) from None


def check_event_loop() -> None:
    from gevent import get_hub

    if "libev" not in type(get_hub().loop).__module__:
        raise NexrunError("the daemon needs gevent's default loop, libev; unset GEVENT_LOOP")


def check_sqlite() -> None:
    import sqlite3

    if sqlite3.sqlite_version_info < _MIN_SQLITE:
        raise NexrunError(
            f"the ledger needs SQLite {_MIN_SQLITE[0]}.{_MIN_SQLITE[1]} or later, and this Python "
            f"has {sqlite3.sqlite_version}; use another build of Python, or a PostgreSQL ledger"
        )
