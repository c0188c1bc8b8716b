"""The process of one of `serve`'s workers."""

import signal
from collections.abc import Callable
from math import inf
from typing import Any

from gevent import Timeout
from gevent.queue import Queue

from nexrun.errors import NexrunError
from nexrun.protocol.channel import BufferedConnection
from nexrun.protocol.messages import (
    LOAD_TIMEOUT_SECONDS,
    Drain,
    Failed,
    Loaded,
    Ready,
    Result,
    ToScheduler,
)
from nexrun.protocol.status_page import StatusPage
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.system.logs import log
from nexrun.system.spawn import Child, exit_text, watch_exit
from nexrun.timers.real import real_clock
from nexrun.triggers.durations import format_duration
from nexrun.version import VERSION_MISMATCH, __version__


class WorkerProcess(WorkerHandle):
    def __init__(
        self,
        child: Child,
        on_message: Callable[[WorkerProcess, ToScheduler], object],
        on_exit: Callable[[WorkerProcess, int], object],
    ) -> None:
        self._group, self._connection = child.group, BufferedConnection(child.channel_fd)
        super().__init__(real_clock(), self._connection, StatusPage(child.page_fd), child.group.pid)
        self.born = self._clock.monotonic()
        self.loaded: Loaded | None = None
        self.ready = self.retired = self.exiting = False
        self.must_evacuate = False
        """Once it is replaced, it gives up its waiting runs: it is held, or too large."""
        self.cancel_at = self.kill_at = inf
        self.kill_reason: str | None = None
        self.holder_result: Result | None = None
        """What is recorded for the run that it was killed for."""
        self._inbox: Queue[Loaded | Ready | Failed] = Queue()
        self._on_message, self._on_exit = on_message, on_exit
        watch_exit(self.pid, self._exited)
        # A job may close the channel, or exec another program. Such a worker is of no more use.
        self._connection.listen(self._receive, lambda: self._group.signal(signal.SIGKILL))

    def expect[T](self, kind: type[T]) -> T:
        """Wait for the next step of its start. Raises if that fails."""
        left = self.born + LOAD_TIMEOUT_SECONDS - self._clock.monotonic()
        late = f"the worker did not start within {format_duration(LOAD_TIMEOUT_SECONDS)}"
        with Timeout(max(left, 0), NexrunError(late)):
            message = self._inbox.get()
        if isinstance(message, Failed):
            raise NexrunError(message.error)
        assert isinstance(message, kind)
        return message

    def abort_start(self) -> None:
        self.link.send(Drain())
        self._inbox.put(Failed("the daemon is stopping"))

    def kill(self, why: str | None = None, holder_outcome: str = "interrupted") -> None:
        """`why` completes a sentence about whatever has its loop."""
        if why is not None and self.kill_reason is None:
            self.kill_reason = f"{self.describe_holder()} {why}"
            self.holder_result = Result(holder_outcome, f"it {why}, so its worker was killed")
            log.error(f"the worker is killed: {self.kill_reason}", worker=self.pid)
        self._group.signal(signal.SIGKILL)

    def _receive(self, message: Any) -> None:
        if isinstance(message, Loaded):
            self.load_seconds = self._clock.monotonic() - self.born
        self._on_message(self, message)
        if isinstance(message, Loaded | Ready | Failed):
            self._inbox.put(message)

    def _exited(self, code: int) -> None:
        self._connection.drain()
        self._connection.close()
        if any(self.runs.values()):  # they are cut, with all that they have started
            self._group.kill()
        self._group.close()
        error = f"the worker ended while starting: {exit_text(code)}"
        if code == VERSION_MISMATCH:
            error = f"the daemon is nexrun {__version__}, and another is installed now; restart it"
        self._inbox.put(Failed(error))
        self._on_exit(self, code)
