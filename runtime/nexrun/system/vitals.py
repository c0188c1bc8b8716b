"""A page of memory in which a worker tells its supervisor what it is doing.

It can be read when the worker can no longer answer: stuck in C, or dead.
"""

import mmap

PULSE = 0  # when the loop last turned; all moments here are `time.monotonic`
HELD_SINCE = 1  # when the running greenlet got the loop; 0 while the hub has it
HOLDER = 2  # the id of its run; 0 for other code
DEADLINE = 3  # that run's deadline, or infinity
KILL = 4  # set by the supervisor: the id of a holder to cancel
LEASE = 5  # until when the fleet takes this worker for alive
LOCKED = 6  # how many of its runs depend on that lease
DAEMON = 7  # its id in the ledger

SIZE = 1024
NAME = 128  # where the holder's task name starts; it ends with NUL


class Vitals:
    def __init__(self, fd: int = -1) -> None:
        self.page = mmap.mmap(fd, SIZE)
        self.numbers = memoryview(self.page)[:NAME].cast("d")

    def holder(self) -> tuple[int, str] | None:
        """The id and task of the run that has the loop."""
        if not self.numbers[HELD_SINCE] or not self.numbers[HOLDER]:
            return None
        return int(self.numbers[HOLDER]), self.last_task()

    def last_task(self) -> str:
        return self.page[NAME:].partition(b"\0")[0].decode(errors="replace")
