"""When: it claims each slot just ahead of time, starts it on time, and catches up after a gap."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from nexrun.engine.executor import Executor
from nexrun.ledger.journal import Journal
from nexrun.ledger.models import NOBODY, Claim, MissReason, TaskState
from nexrun.runners.run import Run
from nexrun.timers.clock import Clock
from nexrun.triggers.trigger import Trigger

BUSY = MissReason("the daemon was too busy, or held up")

# All in milliseconds. A slot that is later than its grace falls under the catch-up rule.
_GRACE, _FLEET_GRACE = 250, 1000
_LEAD, _LEAD_FOR_EACH, _LONGEST_LEAD = 20, 0.025, 2000
_BACKLOG = 1500
_STAGGER = 200


class Group:
    """Tasks with equal triggers share one timer. It has no slot between `after` and `slot`."""

    __slots__ = (
        "accounts",
        "after",
        "blocked",
        "deferred",
        "slot",
        "timer",
        "trigger",
        "unstarted",
    )

    def __init__(self, trigger: Trigger, after: int) -> None:
        self.trigger = trigger
        self.after = after
        self.slot = trigger.after(after)
        self.accounts: dict[TaskState, None] = {}
        self.timer = 0
        self.unstarted: list[float] = []  # when each claim in flight should have started
        self.blocked = False
        self.deferred: Callable[[], None] | None = None


class Scheduler:
    def __init__(self, clock: Clock, journal: Journal, executor: Executor, ahead: bool) -> None:
        self.share = (0, 1)
        """This daemon's rank in its fleet, and the size of the fleet."""
        self.in_flight = 0
        self.check_clock: Callable[[], bool] = lambda: False
        self._clock = clock
        self._journal = journal
        self._executor = executor
        self._ahead = ahead
        self._grace = _FLEET_GRACE if journal.db.shared else _GRACE
        self._groups: dict[Trigger, Group] = {}
        self._places: dict[TaskState, Group | object] = {}  # its group, or the token of its replay

    def add(self, accounts: Iterable[TaskState], cause: MissReason) -> None:
        """Schedule enrolled tasks from their cursors on. `cause` explains what they missed."""
        alike: dict[tuple[int, int], list[TaskState]] = {}
        for account in accounts:
            alike.setdefault((id(account.task.trigger), account.cursor), []).append(account)
        for (_, cursor), members in alike.items():
            self._join(members, cursor, cause)

    def remove(self, account: TaskState) -> None:
        group = self._places.pop(account, None)
        if isinstance(group, Group):
            del group.accounts[account]
            if not group.accounts:
                self._dissolve(group)

    def clear(self) -> None:
        for group in list(self._groups.values()):
            self._dissolve(group)
        self._places.clear()

    def claimed_through(self, account: TaskState) -> int:
        group = self._places.get(account)
        return group.after if isinstance(group, Group) else account.cursor

    def upcoming(self) -> Iterator[tuple[int, str]]:
        """The next slot of each task."""
        for group in list(self._groups.values()):
            if (slot := group.slot) is not None:
                yield from [(slot, account.task.name) for account in group.accounts]

    def replan(self, cause: MissReason) -> None:
        """Wall time has moved against the timers."""
        for group in list(self._groups.values()):
            if not group.blocked:
                self._arm(group, cause)

    def start_now(self, run: Run, kind: int, then: Callable[[], object] = lambda: None) -> None:
        """Claim and start a run that no trigger gave. `then` is called whether or not it won."""

        def answered(claim: Claim) -> None:
            self._granted(None, None, claim)
            then()

        self._send(Claim([run], 0, NOBODY, answered, kind=kind))

    def _join(self, accounts: list[TaskState], after: int, cause: MissReason) -> None:
        trigger, now = accounts[0].task.trigger, int(self._clock.wall())
        if (group := self._groups.get(trigger)) is None:
            group = self._groups[trigger] = Group(trigger, now)
        is_new = not group.accounts
        for account in accounts:
            group.accounts[account] = None
            self._places[account] = group
        through = now if group.slot is None else group.slot - 1
        if after < group.after:
            group.after = min(group.after, self._advance(group, accounts, after, through, cause))
        if is_new or len(accounts) > 100:
            self._arm(group, BUSY)

    def _dissolve(self, group: Group) -> None:
        self._clock.cancel(group.timer)
        group.blocked, group.deferred = False, None
        if self._groups.get(group.trigger) is group:
            del self._groups[group.trigger]

    def _lead(self, group: Group) -> float:
        return (
            min(_LEAD + _LEAD_FOR_EACH * len(group.accounts), _LONGEST_LEAD) if self._ahead else 0
        )

    def _arm(self, group: Group, cause: MissReason) -> None:
        if group.slot is None or not group.accounts:
            self._dissolve(group)
        else:
            clock = self._clock
            clock.cancel(group.timer)
            wait = group.slot - self._lead(group) - clock.wall()
            group.timer = clock.call_later(
                wait / 1000, self._fire, group, cause if wait < 0 else BUSY
            )

    def _fire(self, group: Group, cause: MissReason) -> None:
        if self.check_clock():
            return
        now, slot = self._clock.wall(), group.slot
        if group.unstarted and now - group.unstarted[0] > _BACKLOG:
            group.blocked = True  # claiming more would only lengthen the queue
            return
        if slot is not None and now >= slot - self._lead(group) - 1:
            accounts = list(group.accounts)
            if now - slot <= self._grace:
                self._claim_in_turn(group, accounts, group.after, slot, cause)
                group.after = slot
            else:
                group.after = self._advance(group, accounts, group.after, int(now), cause)
            group.slot = group.trigger.after(group.after)
        self._arm(group, BUSY)

    def _advance(
        self, group: Group, accounts: list[TaskState], after: int, through: int, cause: MissReason
    ) -> int:
        """Deal with the slots in (after, through]. Returns the last of them, or else `after`."""
        now, first = int(self._clock.wall()), group.trigger.after(after)
        if first is not None and first <= through and now - first > self._grace:
            latest = group.trigger.latest(after, min(through, now)) or first
            running, missing = [], []
            for account in accounts:
                policy = account.task.policy
                if policy.catch_up_every:
                    del group.accounts[account]
                    self._places[account] = token = object()
                    self._clock.soon(self._replay, account, token, after, cause)
                elif now - latest <= max(policy.catch_up * 1000, self._grace):
                    running.append(account)
                else:
                    missing.append(account)
            self._claim(group, missing, after, latest, cause, missed=True)
            self._claim(group, running, after if latest == first else latest - 1, latest, cause)
            accounts, after = running + missing, latest
        for slot in group.trigger.slots(after, through):
            self._claim(group, accounts, after, slot, cause)
            after = slot
        return after

    def _replay(self, account: TaskState, token: object, after: int, cause: MissReason) -> None:
        """`catch_up(every=True)`: each slot in the window, oldest first, one at a time."""
        if self._places.get(account) is not token:
            return
        task, now = account.task, int(self._clock.wall())
        window = max(int(task.policy.catch_up * 1000), self._grace)
        if (lost := task.trigger.latest(after, now - window - 1)) is not None:
            self._claim(None, [account], after, lost, cause, missed=True)
            after = lost
        slot = task.trigger.after(after)
        if slot is None or slot > now:
            self._join([account], after, cause)
        else:
            run = Run(account, slot, self._executor)
            go_on = partial(self._clock.soon, self._replay, account, token, slot, cause)
            run.patient, run.when_done = True, (go_on,)
            self._send(Claim([run], after, cause, partial(self._granted, None, go_on)))

    def _claim_in_turn(
        self, group: Group, accounts: list[TaskState], after: int, slot: int, cause: MissReason
    ) -> None:
        """In a fleet each slot falls to one host. The others ask later, in case it is dead."""
        rank, size = self.share
        if size > 1:
            mine: list[TaskState] = []
            theirs: list[TaskState] = []
            for account in accounts:
                is_mine = account.scope or hash((account.key, slot)) % size == rank
                (mine if is_mine else theirs).append(account)
            self._claim(group, mine, after, slot, cause)
            if theirs:
                group.deferred = claim = partial(self._claim, group, theirs, after, slot, cause)
                wait = (slot + _STAGGER - self._clock.wall()) / 1000
                self._clock.call_later(wait, self._undefer, group, claim)
        else:
            self._claim(group, accounts, after, slot, cause)

    def _undefer(self, group: Group, claim: Callable[[], None]) -> None:
        if group.deferred is claim:
            group.deferred = None
            claim()

    def _claim(
        self,
        group: Group | None,
        accounts: list[TaskState],
        after: int,
        slot: int,
        cause: MissReason,
        missed: bool = False,
    ) -> None:
        if group is not None and group.deferred is not None:
            self._undefer(group, group.deferred)  # or the cursor would pass over it
        if accounts:
            executor = self._executor
            runs = [Run(account, slot, executor) for account in accounts]
            if group is not None:
                group.unstarted.append(max(slot, self._clock.wall()))
            self._send(
                Claim(runs, after, cause, partial(self._granted, group, None), missed=missed)
            )

    def _send(self, claim: Claim) -> None:
        self.in_flight += 1
        self._journal.claim(claim)

    def _granted(
        self, group: Group | None, denied: Callable[[], object] | None, claim: Claim
    ) -> None:
        early = claim.slot - self._clock.wall()
        if 0 < early < 2 * _LONGEST_LEAD and group is not None:
            self._clock.call_later(early / 1000, self._granted, group, denied, claim)
            return
        self.in_flight -= 1
        start, won = self._executor.start, False
        for run in claim.records:
            if run.id:
                won = True
                start(run)  # type: ignore[arg-type]
        if denied is not None and not won:
            denied()
        if group is not None:
            self._clock.soon(self._started, group)

    def _started(self, group: Group) -> None:
        del group.unstarted[0]
        if group.blocked:
            group.blocked = False
            self._arm(group, BUSY)
