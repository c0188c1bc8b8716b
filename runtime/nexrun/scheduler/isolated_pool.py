"""Where an isolated attempt gets its process: one that was started ahead of its slot, if it can."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, inf

from nexrun.protocol.messages import Environment, LoadIsolated
from nexrun.scheduler.admission import Admission
from nexrun.scheduler.isolated_process import ForkedProcess, ForkServer, IsolatedProcess
from nexrun.scheduler.processes import CannotStart
from nexrun.scheduler.run import Run, Source
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.system.logs import log
from nexrun.tasks.spec import Isolated, TaskSpec
from nexrun.timers.clock import Clock
from nexrun.triggers.trigger import Trigger

_LOAD_MARGIN_SECONDS, _FORK_MARGIN_SECONDS, _FORK_SECONDS = 1.0, 0.1, 0.01
_KEEP_UNUSED_SECONDS = 5.0  # past its slot
_MAX_REUSE_AGE_SECONDS = 30.0  # the code on disk may change


@dataclass(eq=False)
class _Group:
    """Tasks with the same slots, and the same kind of process."""

    trigger: Trigger
    preload: bool
    specs: dict[str, TaskSpec] = field(default_factory=dict)
    prepared_through: int = 0
    timer: int = 0


@dataclass(eq=False)
class _Spare:
    process: IsolatedProcess
    preload: bool
    born: float
    slot: int = 0
    timer: int = 0


class IsolatedPool:
    """Any task can use any spare of its kind. One that its slot left unused serves a later slot."""

    def __init__(self, clock: Clock, admission: Admission, state_dir: str) -> None:
        self._clock = clock
        self._admission = admission
        self._state_dir = state_dir
        self._worker: WorkerHandle
        self._groups: dict[tuple[Trigger, bool], _Group] = {}
        self._group_of: dict[str, _Group] = {}
        self._spares: list[_Spare] = []
        self._server: ForkServer | None = None
        self._server_due = False
        self._forked: ForkedProcess | None = None  # for a run that no slot announces

    @property
    def environment(self) -> Environment:
        """That of the newest worker, even after its death."""
        return self._worker.environment

    @property
    def preloading(self) -> bool:
        return self._server_due or (self._server is not None and self._server.loading)

    @property
    def preload_error(self) -> str | None:
        return self._server.result.reason if self._server and self._server.result else None

    def use_worker(self, worker: WorkerHandle) -> None:
        """Whatever has loaded the code before is out of date. `expect` follows for each task."""
        self._worker = worker
        self.stop_planning()
        if self._server is not None:
            self._server.discard()
            self._server = None
        if self._forked is not None:
            self._forked.discard()
            self._forked = None

    def expect(self, spec: TaskSpec) -> None:
        self.forget(spec.name)
        if not isinstance(spec.program, Isolated):
            return
        key = spec.trigger, spec.policy.preload
        group = self._group_of[spec.name] = self._groups.setdefault(key, _Group(*key))
        group.specs[spec.name] = spec
        if group.preload and self._server is None and not self._server_due:
            self._server_due = True
            self._clock.soon(self._preload)  # once all the tasks are known
        self._plan(group, 0)

    def forget(self, name: str) -> None:
        if (group := self._group_of.pop(name, None)) is not None:
            del group.specs[name]
            if not group.specs:
                self._clock.cancel(group.timer)
                del self._groups[group.trigger, group.preload]

    def stop_planning(self) -> None:
        for name in list(self._group_of):
            self.forget(name)
        for spare in list(self._spares):
            self._discard(spare)

    def replan(self) -> None:
        """The wall clock has been set."""
        for group in self._groups.values():
            group.prepared_through = 0
            self._plan(group, 0)

    def take(self, run: Run, environment: Environment) -> IsolatedProcess:
        preload = run.spec.policy.preload
        if run.source is Source.SCHEDULE and run.attempt == 1:
            for spare in self._usable(preload, run.slot):
                # A hook may have set a variable that the app reads as it loads.
                if preload or spare.process.environment == environment:
                    self._remove(spare)
                    return spare.process
        if preload:
            self._clock.call_later(_FORK_SECONDS, self._preload)
            if (forked := self._forked) is not None and forked.exit_code is None:
                self._forked = None
                return forked
        return self._start(run.spec, environment)

    def _plan(self, group: _Group, seconds: float) -> None:
        self._clock.cancel(group.timer)
        group.timer = self._clock.call_later(seconds, self._advance, group) if seconds < inf else 0

    def _advance(self, group: _Group) -> None:
        """Prepare for the group's next slot if that is near enough, and plan the next call."""
        now = int(self._clock.wall())
        if (slot := group.trigger.after(max(now, group.prepared_through))) is None:
            return self._plan(group, inf)
        if (wait := (slot - now) / 1000 - self._lead_seconds(group)) > 0.001:
            return self._plan(group, wait)
        group.prepared_through = slot
        for spec in list(group.specs.values())[: self._admission.processes.limit]:
            self._clock.soon(self._prepare, spec, slot)
        return self._plan(group, 0)

    def _lead_seconds(self, group: _Group) -> float:
        count = min(len(group.specs), self._admission.processes.limit)
        if group.preload:
            return _FORK_MARGIN_SECONDS + count * _FORK_SECONDS
        rounds = ceil(count / len(os.sched_getaffinity(0)))
        return _LOAD_MARGIN_SECONDS + 2 * rounds * self._worker.load_seconds

    def _prepare(self, spec: TaskSpec, slot: int) -> None:
        if spec.name not in self._group_of or self._admission.is_paused(spec.name, slot):
            return
        clock, preload = self._clock, spec.policy.preload
        unused = self._usable(preload, clock.wall() - 100)  # by then, its run would have taken it
        if young := [s for s in unused if clock.monotonic() - s.born < _MAX_REUSE_AGE_SECONDS]:
            self._remove(spare := young[0])
        elif len(self._spares) < self._admission.processes.limit:
            try:
                spare = _Spare(self._start(spec, self.environment), preload, clock.monotonic())
            except CannotStart, OSError:  # the run will try again, and say why
                return
        else:
            return
        keep_seconds = (slot - clock.wall()) / 1000 + _KEEP_UNUSED_SECONDS
        spare.slot, spare.timer = slot, clock.call_later(keep_seconds, self._discard, spare)
        self._spares.append(spare)

    def _usable(self, preload: bool, through: float) -> list[_Spare]:
        """The spares for slots up to that instant, without those that have failed to load."""
        return [
            spare
            for spare in self._spares
            if spare.preload == preload
            and spare.slot <= through
            and spare.process.exit_code is None
            and spare.process.result is None
        ]

    def _remove(self, spare: _Spare) -> None:
        self._clock.cancel(spare.timer)
        self._spares.remove(spare)

    def _discard(self, spare: _Spare) -> None:
        self._remove(spare)
        spare.process.discard()

    def _start(self, spec: TaskSpec, environment: Environment) -> IsolatedProcess:
        if spec.policy.preload:
            return ForkedProcess(self._fork_server())
        process = IsolatedProcess(environment)
        process.load(self._request([spec], environment))
        return process

    def _preload(self) -> None:
        """Have a fork server, and one child of it at hand."""
        self._server_due, wanted = False, any(group.preload for group in self._groups.values())
        with suppress(CannotStart, OSError):
            if wanted and (self._forked is None or self._forked.exit_code is not None):
                self._forked = ForkedProcess(self._fork_server())

    def _fork_server(self) -> ForkServer:
        if self._server is None or self._server.exit_code is not None:
            specs = [s for g in self._groups.values() if g.preload for s in g.specs.values()]
            self._server = ForkServer(self.environment, self._request(specs, self.environment))
        return self._server

    def _request(self, specs: list[TaskSpec], environment: Environment) -> LoadIsolated:
        works = [getattr(spec.program, "pickled_work", None) for spec in specs]
        pickled = [work for work in works if work is not None]
        return LoadIsolated(
            self._worker.app, self._state_dir, environment.path, pickled, log.settings
        )
