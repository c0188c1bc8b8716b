"""How much memory a process uses."""

import mmap
from contextlib import suppress


def resident_bytes(pid: int | str = "self") -> int:
    """0 if it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        return int(file.read(200).split()[1]) * mmap.PAGESIZE
    return 0
