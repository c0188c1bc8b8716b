"""A scheduler and a worker, joined by direct calls on one clock."""

from nexrun.protocol.messages import Ready, ToScheduler, ToWorker
from nexrun.protocol.status_page import StatusPage
from nexrun.registry import Registry
from nexrun.scheduler.scheduler import Scheduler
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.testing.fakes import DirectLink, Fake, FakeRunner, FakeWorker


class JoinedWorker:
    def __init__(
        self, scheduler: Scheduler, app: Registry, fakes: dict[str, Fake], execute: bool
    ) -> None:
        clock, page = scheduler.clock, StatusPage()
        self._scheduler = scheduler
        self._to_worker = DirectLink(clock, self._deliver_to_worker)
        self._to_scheduler = DirectLink(clock, self._deliver_to_scheduler)
        self.handle = WorkerHandle(clock, self._to_worker, page)
        self.runner = FakeRunner(app, clock, self._to_scheduler.send, page, fakes, execute)
        self.worker = FakeWorker(app, self.runner, self._to_scheduler.send, has_app=False)

    def die(self) -> None:
        """Nothing more passes either way, and its runs end with no hook called."""
        self._to_worker.cut = self._to_scheduler.cut = True
        self.runner.execute = False
        self.runner.cancel_all("the simulated worker died")

    def _deliver_to_worker(self, message: ToWorker) -> None:
        self.worker.receive(message)

    def _deliver_to_scheduler(self, message: ToScheduler) -> None:
        if isinstance(message, Ready):
            first = not self._scheduler.scheduling
            self._scheduler.use_worker(self.handle, message.tasks, run_at_start=first)
        else:
            self._scheduler.receive(self.handle, message)
