"""Claims each slot just before it is due, and catches up after a gap.

`ledger/claims.py` has the SQL that decides who wins a slot.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf

from nexrun.ledger.models import Claim, EntryRef, MissReason, TaskState
from nexrun.scheduler.clock_monitor import ClockMonitor
from nexrun.scheduler.executor import MAX_LATENESS_MS, Executor
from nexrun.scheduler.membership import Membership
from nexrun.scheduler.run import Run, Source
from nexrun.scheduler.writer import LedgerWriter, PendingClaim
from nexrun.timers.clock import Clock
from nexrun.triggers.trigger import Trigger

BUSY = MissReason("the daemon was too busy, or held up")

_FLEET_MAX_LATENESS_MS = 1000
_LEAD_MS, _LEAD_MS_PER_TASK, _MAX_LEAD_MS = 20, 0.025, 2000
_MAX_BACKLOG_MS = 1500
_RECHECK_BACKLOG_SECONDS = 0.05
_STAGGER_MS = 200
# A fleet's hosts take turns to write, and one that waits too long takes the ledger for down.
_MAX_TASKS_A_TURN = 5000


class TriggerGroup:
    """Tasks with equal triggers share one timer.

    Their slots up to the instant `after` are claimed, and `slot` is the next.
    Those that need the worker are a group apart, so that a held worker delays no other.
    """

    def __init__(self, key: tuple[Trigger, bool], after: int) -> None:
        self.key = key
        self.trigger, self.starts_in_worker = key
        self.after = after
        self.slot = self.trigger.after(after)
        self.tasks: dict[TaskState, None] = {}
        self.timer = 0
        self.unanswered: list[float] = []  # when each claim that is being written was due
        self.deferred: Callable[[], None] | None = None


class Claimer:
    """With `ahead`, claims are written before their slots, so that runs start on time."""

    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        executor: Executor,
        membership: Membership,
        clock_monitor: ClockMonitor,
        ahead: bool,
    ) -> None:
        self.in_flight = 0
        self._clock = clock
        self._writer = writer
        self._executor = executor
        self._membership = membership
        self._clock_monitor = clock_monitor
        self._ahead = ahead
        self._max_lateness_ms = _FLEET_MAX_LATENESS_MS if writer.db.shared else MAX_LATENESS_MS
        self._groups: dict[tuple[Trigger, bool], TriggerGroup] = {}
        self._group_of: dict[
            TaskState, TriggerGroup | object
        ] = {}  # or the token of `_catch_up_each`
        self._blocked: dict[TriggerGroup, None] = {}
        self._unsent: deque[tuple[Claim, TriggerGroup]] = deque()
        self._tasks_being_claimed = 0

    def add(self, tasks: Iterable[TaskState], why: MissReason) -> None:
        """Schedule registered tasks from their cursors on. `why` explains what they missed."""
        alike: dict[tuple[int, bool, int], list[TaskState]] = {}
        for task in tasks:
            key = (id(task.spec.trigger), task.spec.starts_in_worker, task.cursor)
            alike.setdefault(key, []).append(task)
        for (_, _, cursor), members in alike.items():
            self._join(members, cursor, why)

    def remove(self, task: TaskState) -> None:
        group = self._group_of.pop(task, None)
        if isinstance(group, TriggerGroup):
            del group.tasks[task]
            if not group.tasks:
                group.deferred = None
                self._dissolve(group)

    def clear(self) -> None:
        for group in list(self._groups.values()):
            group.deferred = None
            self._dissolve(group)
        self._group_of.clear()

    def claimed_through(self, task: TaskState) -> int:
        group = self._group_of.get(task)
        return group.after if isinstance(group, TriggerGroup) else task.cursor

    def upcoming(self) -> Iterator[tuple[int, str]]:
        """The next slot of each task."""
        for group in list(self._groups.values()):
            if (slot := group.slot) is not None:
                yield from [(slot, task.spec.name) for task in group.tasks]

    def replan(self, why: MissReason) -> None:
        """Wall time has moved against the timers."""
        for group in list(self._groups.values()):
            if group not in self._blocked:
                self._arm(group, why)

    def start_now(
        self,
        run: Run,
        kind: int,
        on_done: Callable[[], object] | None = None,
        step: EntryRef | None = None,
    ) -> None:
        """Claim and start a run that no trigger gave. It has an id by `on_done`, if it won."""
        self._send(Claim([run.task], run.slot, kind=kind, step=step), [run], None, on_done)

    def _join(self, tasks: list[TaskState], after: int, why: MissReason) -> None:
        """Put tasks into their group, and bring them from their own cursor up to its next slot."""
        spec, now = tasks[0].spec, int(self._clock.wall())
        if (group := self._groups.get(key := (spec.trigger, spec.starts_in_worker))) is None:
            group = self._groups[key] = TriggerGroup(key, now)
        is_new = not group.tasks
        for task in tasks:
            group.tasks[task] = None
            self._group_of[task] = group
        through = now if group.slot is None else group.slot - 1
        if after < group.after:
            group.after = min(group.after, self._catch_up(group, tasks, after, through, why))
        if is_new or len(tasks) > 100:  # its lead has grown
            self._arm(group, BUSY)

    def _dissolve(self, group: TriggerGroup) -> None:
        """Its deferred claim stays: after a last slot, nothing else would take a dead host's."""
        self._clock.cancel(group.timer)
        self._blocked.pop(group, None)
        if self._groups.get(group.key) is group:
            del self._groups[group.key]

    def _lead_ms(self, group: TriggerGroup) -> float:
        lead = _LEAD_MS + _LEAD_MS_PER_TASK * len(group.tasks)
        return min(lead, _MAX_LEAD_MS) if self._ahead else 0

    def _arm(self, group: TriggerGroup, why: MissReason) -> None:
        if group.slot is None or not group.tasks:
            self._dissolve(group)
        else:
            self._clock.cancel(group.timer)
            wait_ms = group.slot - self._lead_ms(group) - self._clock.wall()
            why = why if wait_ms < 0 else BUSY
            group.timer = self._clock.call_later(wait_ms / 1000, self._fire, group, why)

    def _fire(self, group: TriggerGroup, why: MissReason) -> None:
        """Claim the group's next slot or, if that is long past, catch up; then wait for the next.

        Timers run on monotonic time, so wall time is checked again here.
        """
        if self._clock_monitor.check():  # the clock jumped, and every group's timer was set anew
            return
        if self._is_behind(group):  # claiming more would only lengthen the queue
            if not self._blocked:
                self._clock.call_later(_RECHECK_BACKLOG_SECONDS, self._recheck_blocked)
            self._blocked[group] = None
            return
        now, slot = self._clock.wall(), group.slot
        if slot is not None and now >= slot - self._lead_ms(group) - 1:
            tasks = list(group.tasks)
            if now - slot <= self._max_lateness_ms:
                self._claim_own_share(group, tasks, group.after, slot, why)
                group.after = slot
            else:
                group.after = self._catch_up(group, tasks, group.after, int(now), why)
            group.slot = group.trigger.after(group.after)
        self._arm(group, BUSY)

    def _is_behind(self, group: TriggerGroup) -> bool:
        if group.unanswered and self._clock.wall() - group.unanswered[0] > _MAX_BACKLOG_MS:
            return True
        if not (self._ahead and group.starts_in_worker):
            return False
        if self._executor.dispatcher.available is None and self._membership.fleet_size > 1:
            return True  # another host can run it now
        since = self._executor.queue.behind_since()
        return since < inf and (self._clock.monotonic() - since) * 1000 > _MAX_BACKLOG_MS

    def _recheck_blocked(self) -> None:
        outage = self._executor.dispatcher.outage
        for group in [group for group in self._blocked if not self._is_behind(group)]:
            del self._blocked[group]
            self._arm(group, MissReason(outage.reason) if outage.end > (group.slot or 0) else BUSY)
        if self._blocked:
            self._clock.call_later(_RECHECK_BACKLOG_SECONDS, self._recheck_blocked)

    def _catch_up(
        self, group: TriggerGroup, tasks: list[TaskState], after: int, through: int, why: MissReason
    ) -> int:
        """Deal with the slots in (after, through]. Returns the last of them, or else `after`."""
        now, first = int(self._clock.wall()), group.trigger.after(after)
        if first is not None and first <= through and now - first > self._max_lateness_ms:
            latest = group.trigger.latest(after, min(through, now)) or first
            to_run, to_miss = [], []
            for task in tasks:
                policy = task.spec.policy
                if policy.catch_up_every:
                    del group.tasks[task]
                    self._group_of[task] = token = object()
                    self._clock.soon(self._catch_up_each, task, token, after, why)
                elif now - latest <= max(policy.catch_up * 1000, self._max_lateness_ms):
                    to_run.append(task)
                else:
                    to_miss.append(task)
            self._claim(group, Claim(to_miss, latest, after, why, missed=True))
            self._claim(group, Claim(to_run, latest, after if latest == first else latest - 1, why))
            tasks, after = to_run + to_miss, latest
        for slot in group.trigger.slots(after, through):
            self._claim(group, Claim(tasks, slot, after, why))
            after = slot
        return after

    def _catch_up_each(self, task: TaskState, token: object, after: int, why: MissReason) -> None:
        """`catch_up(every=True)`: each slot in the window, oldest first, one at a time."""
        if self._group_of.get(task) is not token:
            return
        trigger, now = task.spec.trigger, int(self._clock.wall())
        window_ms = max(int(task.spec.policy.catch_up * 1000), self._max_lateness_ms)
        if (lost := trigger.latest(after, now - window_ms - 1)) is not None:
            self._send(Claim([task], lost, after, why, missed=True), [], None)
            after = lost
        slot = trigger.after(after)
        if slot is None or slot > now:
            self._join([task], after, why)
            return
        run = Run(task, slot)
        go_on = partial(self._clock.soon, self._catch_up_each, task, token, slot, why)
        run.source, run.on_finish = Source.CATCH_UP, (go_on,)

        def on_done() -> None:
            if run.id:  # in no group, the task has only its cursor to say how far it has got
                task.cursor = max(task.cursor, slot)
            else:
                go_on()

        self._send(Claim([task], slot, after, why), [run], None, on_done)

    def _claim_own_share(
        self, group: TriggerGroup, tasks: list[TaskState], after: int, slot: int, why: MissReason
    ) -> None:
        """In a fleet each slot falls to one host. The others ask later, in case it is dead."""
        rank, size = self._membership.rank, self._membership.fleet_size
        theirs: list[TaskState] = []
        if size > 1:
            everyone, tasks = tasks, []
            for task in everyone:
                is_mine = task.scope or hash((task.key, slot)) % size == rank
                (tasks if is_mine else theirs).append(task)
        self._claim(group, Claim(tasks, slot, after, why))
        if theirs:
            group.deferred = claim = partial(self._claim, group, Claim(theirs, slot, after, why))
            wait_ms = slot + _STAGGER_MS - self._clock.wall()
            self._clock.call_later(wait_ms / 1000, self._send_deferred, group, claim)

    def _send_deferred(self, group: TriggerGroup, claim: Callable[[], None]) -> None:
        if group.deferred is claim:
            group.deferred = None
            claim()

    def _claim(self, group: TriggerGroup, claim: Claim) -> None:
        if group.deferred is not None:
            self._send_deferred(group, group.deferred)  # or the cursor would pass over it
        size = _MAX_TASKS_A_TURN if self._writer.db.shared else max(1, len(claim.tasks))
        for start in range(0, len(claim.tasks), size):
            group.unanswered.append(max(claim.slot, self._clock.wall()))
            self._unsent.append((claim._replace(tasks=claim.tasks[start : start + size]), group))
        self._send_unsent()

    def _send_unsent(self, answered: int = 0) -> None:
        self._tasks_being_claimed -= answered
        most = _MAX_TASKS_A_TURN if self._writer.db.shared else inf
        while self._unsent and self._tasks_being_claimed < most:
            claim, group = self._unsent.popleft()
            self._tasks_being_claimed += len(claim.tasks)
            runs = [] if claim.missed else [Run(task, claim.slot) for task in claim.tasks]
            self._send(claim, runs, group, partial(self._send_unsent, len(claim.tasks)))

    def _send(
        self,
        claim: Claim,
        runs: list[Run],
        group: TriggerGroup | None,
        on_done: Callable[[], object] | None = None,
    ) -> None:
        def on_granted(won: list[Run]) -> None:
            """The claim is on the disk, or granted offline. Its runs still wait for their slot."""
            self.in_flight -= 1
            early_ms = 0.0
            if group is not None:
                del group.unanswered[0]
                early_ms = claim.slot - self._clock.wall()
            if won and 0 < early_ms < 2 * _MAX_LEAD_MS:
                self._executor.submit(won, self._clock.monotonic() + early_ms / 1000)
            elif won:
                self._executor.submit(won)
            if on_done is not None:
                on_done()

        self.in_flight += 1
        self._writer.claim(PendingClaim(claim, runs, on_granted))
