"""Looking after `serve`'s workers: which must be replaced or killed, and what a death means."""

from collections.abc import Callable
from math import inf

from nexrun.daemon.options import STOP_MARGIN_SECONDS, Options
from nexrun.daemon.worker_process import WorkerProcess
from nexrun.protocol import status_page
from nexrun.protocol.messages import Drain, Exit, Result
from nexrun.scheduler import dispatcher
from nexrun.scheduler.events import Event
from nexrun.scheduler.lease import KILL_MARGIN_SECONDS
from nexrun.scheduler.run import Run
from nexrun.scheduler.scheduler import Scheduler
from nexrun.system.logs import log
from nexrun.system.memory import resident_bytes
from nexrun.system.spawn import exit_text
from nexrun.triggers.durations import format_duration

PAST_DEADLINE_SECONDS = 10.0
"""How long a run may hold the loop past its deadline, or a cancel, until its worker is killed."""
MAX_HELD_WORKERS = 3
_MIN_RECYCLE_INTERVAL_SECONDS = 30.0  # a limit that the app passes by loading must not make it spin


class Supervisor:
    """`replace` asks for a new worker. It may be called again until there is one."""

    def __init__(self, scheduler: Scheduler, replace: Callable[[], object]) -> None:
        self._scheduler = scheduler
        self._dispatcher = scheduler.dispatcher
        self._clock = scheduler.clock
        self._replace = replace
        self._recycle_at = 0.0

    def retire(self, worker: WorkerProcess) -> None:
        """A newer worker has taken over. This one exits when its last run has ended."""
        worker.retired = True
        worker.link.send(Drain())
        if worker.must_evacuate:
            self._dispatcher.evacuate(worker)
        self._exit_if_idle(worker)

    def check(self, workers: list[WorkerProcess], options: Options) -> None:
        """`workers` are the oldest first."""
        alive = [worker for worker in workers if worker.kill_reason is None]
        for worker in alive:
            if self._clock.monotonic() > worker.kill_at:
                worker.kill("kept the worker from stopping")
            elif worker.ready:
                self._check_hold(worker)
                self._check_memory(worker, options)
                self._check_fitness(worker)
                self._exit_if_idle(worker)
            if worker.exiting:  # its `on_stop` may hang
                allowed = options.stop_timeout + STOP_MARGIN_SECONDS
                worker.kill_at = min(worker.kill_at, self._clock.monotonic() + allowed)
        held = [w for w in alive if w.retired and w.hold().seconds >= dispatcher.LONG_HOLD_SECONDS]
        if len(held) > MAX_HELD_WORKERS:
            span = format_duration(held[0].hold().seconds)
            held[0].kill(
                f"held the loop for {span}, and {MAX_HELD_WORKERS} later workers are held too"
            )
            reason = f"it was killed, since {held[0].kill_reason}"
            self._scheduler.events.emit(Event("worker_failed", None, reason))

    def on_exit(self, worker: WorkerProcess, code: int) -> bool:
        """End the runs that it took with it. Returns whether one of them was to blame."""
        holder, how = worker.holder(), exit_text(code)
        if worker.kill_reason is not None:
            others = f"its worker was killed, since {worker.kill_reason}"
        else:
            others = f"its worker died{f' in {holder}' if holder else ''}: {how}"
            if code or not worker.exiting:
                during = {"during": str(holder)} if holder else {}
                log.error(f"the worker died: {how}", worker=worker.pid, **during)
        own = Result("interrupted", f"its worker died while it had the loop: {how}")
        if holder is not None:
            self._scheduler.executor.admission.back_off(holder)

        def result_for(run: Run) -> Result:
            return (worker.holder_result or own) if run is holder else Result("interrupted", others)

        self._dispatcher.on_death(worker, result_for)
        return holder is not None

    def _check_hold(self, worker: WorkerProcess) -> None:
        held, holder, now = worker.held_seconds(), worker.holder(), self._clock.monotonic()
        deadline = worker.page.numbers[status_page.DEADLINE] if holder else inf
        lease, runs = self._scheduler.lease, [run for run in worker.runs.values() if run]
        # Any of its runs may have started the thread that holds a worker with no holder.
        suspects = [holder] if holder else runs if worker.retired else []
        cancelled_at = min((run.cancelled_at for run in suspects), default=inf)
        if min(held, now - deadline) > PAST_DEADLINE_SECONDS:
            late = format_duration(now - deadline)
            worker.kill(f"held the loop {late} past its deadline", "timed_out")
        elif min(held, now - cancelled_at) > PAST_DEADLINE_SECONDS:
            late = format_duration(now - cancelled_at)
            worker.kill(f"held the loop {late} after it was cancelled", "cancelled")
        elif (
            held > status_page.HELD_SECONDS
            and now > lease.expires - KILL_MARGIN_SECONDS
            and any(run.action and lease.is_needed_by(run) for run in runs)
        ):
            worker.kill("held the loop while this host was losing its locks")
        elif (hold := worker.hold()).seconds >= dispatcher.LONG_HOLD_SECONDS:
            if hold.run is not None:
                self._scheduler.executor.admission.loop_holders[hold.run.spec.name] = hold.run
            self._relieve(worker)

    def _check_fitness(self, worker: WorkerProcess) -> None:
        if worker.unfit is not None:
            if not (worker.must_evacuate or worker.retired or self._scheduler.draining):
                log.warning(f"the worker is replaced, since {worker.unfit}", worker=worker.pid)
            self._relieve(worker)

    def _relieve(self, worker: WorkerProcess) -> None:
        """A new worker takes all but the steps that this one has begun."""
        if not self._scheduler.draining:
            worker.must_evacuate = True
            if worker.retired:
                self._dispatcher.evacuate(worker)
            else:
                self._replace()

    def _check_memory(self, worker: WorkerProcess, options: Options) -> None:
        """A worker over the limit is replaced gently, unless it goes on to half as much again."""
        if options.max_memory is None:
            return
        used, now = resident_bytes(worker.pid), self._clock.monotonic()
        how_much = f"{used >> 20} MB, past --max-memory"
        if used > options.max_memory * 1.5 and now - worker.born > 1:
            worker.kill(f"took the worker to {how_much}")
        elif used > options.max_memory and not worker.retired and now > self._recycle_at:
            last = holder.spec.name if (holder := worker.holder()) else worker.last_task
            log.error(f"the worker uses {how_much}, and is replaced", last_run=last)
            self._recycle_at = now + _MIN_RECYCLE_INTERVAL_SECONDS
            worker.must_evacuate, worker.cancel_at = True, now + options.stop_timeout
            self._replace()
        elif worker.retired and now > worker.cancel_at:
            worker.kill_at = min(worker.kill_at, now + STOP_MARGIN_SECONDS)
            for run in list(filter(None, worker.runs.values())):
                self._scheduler.executor.interrupt(run, "its worker had grown past --max-memory")

    def _exit_if_idle(self, worker: WorkerProcess) -> None:
        """A cut run whose threads go on does not count: the exit is what ends them."""
        runs = [run for run in worker.runs.values() if run]
        busy = worker.has_commands or any(run.reply_at_exit is None for run in runs)
        if (worker.retired or (runs and self._scheduler.draining)) and not (worker.exiting or busy):
            worker.exiting = True
            worker.link.send(Exit())
