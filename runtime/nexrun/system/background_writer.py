"""Writing to a pipe that nobody may be reading."""

import os
from contextlib import suppress

from nexrun.system.threads import Empty, SimpleQueue, original, start_thread

_MAX_QUEUED_BYTES = 8 * 1024 * 1024


class BackgroundWriter:
    """Once started, a thread does the writing, and what does not fit its queue is dropped."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.dropped = 0
        self._queue: SimpleQueue[bytes | SimpleQueue[None]] | None = None
        self._taken = self._written = 0
        os.register_at_fork(after_in_child=lambda: setattr(self, "_queue", None))

    def start(self) -> None:
        if self._queue is None:
            self._queue = SimpleQueue()
            start_thread(self._drain)

    def write(self, data: bytes) -> bool:
        if self._queue is None:
            self._write(data)
        elif self._taken - self._written > _MAX_QUEUED_BYTES:
            self.dropped += 1
            return False
        else:
            self._taken += len(data)
            self._queue.put(data)
        return True

    def flush(self, timeout: float) -> None:
        if self._queue is not None:
            done: SimpleQueue[None] = SimpleQueue()
            self._queue.put(done)
            with suppress(Empty):
                done.get(timeout=timeout)

    def _drain(self) -> None:
        queue, sleep = self._queue, original("time", "sleep")
        assert queue is not None
        while True:
            items = [queue.get()]
            sleep(0.005)  # waking for each line would take the GIL from the loop each time
            items += [queue.get() for _ in range(queue.qsize())]
            data = b"".join(item for item in items if isinstance(item, bytes))
            self._write(data)
            self._written += len(data)
            for item in items:
                if not isinstance(item, bytes):
                    item.put(None)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                original("select", "select")([], [self.fd], [])
            except OSError:
                return
