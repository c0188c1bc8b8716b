"""What the end of a run means for its task's followers, decided in the transaction that records it.

A *step* is one task of a pipeline, for one slot. When the last task that it follows succeeds, it is
put into `queued_steps`, from which `steps.py` claims it. When one of them ends otherwise, it gets a
skipped row, which in turn skips its own followers.

Each decision looks at where the step and its parents stand in the ledger. So it does not matter in
which order they end, or how often one is run again, and a step that is queued, running or has
succeeded is never queued a second time. While a step waits for some of its parents, `joins` notes
those that have succeeded, since their rows may be pruned before the others are done.

It keeps them after a failure too, for when the step that failed is run again.

A root with no slots, such as an `on_demand` task, has no joins. There each run simply hands on.
"""

import json
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nexrun.ledger import claims, follows
from nexrun.ledger.models import FAILURES, MANUAL, SCHEDULED, STEP
from nexrun.ledger.spans import without
from nexrun.ledger.step_states import Join, Slots, Step, StepRow, StepStates
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Bounded, Trigger

_NOT_STARTED = ("skipped", "missed")
_MAX_CAUSE_LEN = 400
_VERBS = {"failed": "failed", "timed_out": "timed out"}

_ENDED = """
    SELECT runs.id, runs.task, runs.slot, runs.last_slot, count, outcome, coalesce(reason, ''),
        kind, coalesce(s.key, e.key, ''), coalesce(s.zone, e.zone, ''), coalesce(backfill, 0),
        coalesce(rerun, 0), s.run IS NOT NULL
    FROM v CROSS JOIN runs LEFT JOIN steps s ON s.run = runs.id
    LEFT JOIN entry_runs e ON e.run = runs.id WHERE runs.id = v.id"""
_BACKFILLS = """
    SELECT backfills.id, task, everything, succeeded FROM v CROSS JOIN backfills
    CROSS JOIN backfill_slots s WHERE backfills.id = v.id
    AND s.backfill = backfills.id AND s.slot = backfills.slot"""
_COUNT = """
    UPDATE backfills
    SET failed = backfills.failed + v.failed, skipped = backfills.skipped + v.skipped
    FROM v WHERE backfills.id = v.id"""
_JOIN = """
    INSERT INTO joins SELECT * FROM v WHERE true
    ON CONFLICT (task, slot) DO UPDATE SET succeeded = excluded.succeeded, waits = excluded.waits"""
_QUEUE = "INSERT INTO queued_steps SELECT * FROM v WHERE true ON CONFLICT DO NOTHING"
_OF_STEPS = "(task, slot) IN (SELECT task, slot FROM v)"
_UNQUEUE = (
    f"DELETE FROM queued_steps WHERE {_OF_STEPS} AND cause = 0 RETURNING task, slot, backfill"
)


class Ending(NamedTuple):
    """How a run ended, or `count` slots that did not run."""

    id: int
    task: int
    first: int
    last: int
    count: int  # type: ignore[assignment]
    outcome: str
    reason: str = ""
    kind: int = STEP
    key: str = ""
    zone: str = ""
    backfill: int = 0
    rerun: int = 0
    is_step: bool = False
    """It stands for its slot, as a run by hand does only with `--for`."""
    trigger: Trigger | None = None
    """It gives those slots, if that is known."""
    blames_a_run: bool = False
    """Its first cause is a run, and not a pause or the like, whose rows are merged."""
    is_counted: bool = False


class QueuedStep(NamedTuple):
    slot: int
    cause: int = 0
    """The run that it follows, where its root has no slots."""
    key: str = ""
    zone: str = ""
    backfill: int = 0
    rerun: int = 0
    """1 if this is not the slot's first turn."""


class BackfillSlot(NamedTuple):
    """The slot at which a backfill stands."""

    id: int
    tasks: Collection[int]
    everything: bool
    succeeded: Collection[int]
    """As it was when the backfill was planned, since its own runs may get older ones pruned."""


def settle(tx: WriteTransaction) -> None:
    """Queue or skip the followers of the runs that have ended so far in this transaction."""
    ids, tx.ended = tx.ended, []
    if not (ids and tx.pipelines_version):
        return
    graph, endings = follows.graph(tx), []
    for row in sorted(tx.db.execute_with_rows("id", _ENDED, [(id,) for id in ids])):
        if (ending := Ending(*row)).is_step or ending.task in graph.followers:
            trigger = tx.not_started.get(ending.id)
            endings.append(ending._replace(trigger=trigger, blames_a_run=_has_run(ending.outcome)))
    endings = _take_the_turn_of_queued_steps(tx, endings)
    tx.has_new_steps |= any(ending.backfill for ending in endings)  # it may have a next slot
    wanted = {span for ending in endings for span in _needed_for(graph, ending)}
    states = StepStates(tx.db, graph, wanted)
    Pipelines(tx, states, {ending.backfill for ending in endings}).follow_up(endings)


def reconsider(tx: WriteTransaction, tasks: Collection[int]) -> None:
    """These now follow other tasks, so a step of theirs that waits may lack nothing any more."""
    graph, sql = follows.graph(tx), "DELETE FROM joins WHERE task = ? RETURNING slot, waits"
    for task in tasks:
        slots = sorted(slot for slot, waits in tx.db.query(sql, task) if waits)
        if slots and task in graph.parents and task not in graph.per_run:
            offsets = (
                (t, graph.offset(task, t)) for t in graph.with_parents(graph.downstream(task))
            )
            states = StepStates(
                tx.db, graph, [(t, slots[0] + d, slots[-1] + d) for t, d in offsets]
            )
            Pipelines(tx, states, set()).begin(task, slots)


def _take_the_turn_of_queued_steps(tx: WriteTransaction, endings: list[Ending]) -> list[Ending]:
    """A step that has succeeded by hand is not run again, and a backfill goes on from it."""
    by_hand = {e: (e.task, e.first) for e in endings if e.kind == MANUAL and e.is_step}
    by_hand = {ending: step for ending, step in by_hand.items() if ending.outcome == "succeeded"}
    steps = list(by_hand.values())
    tx.db.execute_with_rows("task slot", f"DELETE FROM joins WHERE {_OF_STEPS}", steps)
    backfills = {
        (t, slot): id for t, slot, id in tx.db.execute_with_rows("task slot", _UNQUEUE, steps)
    }
    return [
        e._replace(backfill=backfills.get(by_hand[e], 0)) if e in by_hand else e for e in endings
    ]


def _needed_for(graph: follows.Graph, ending: Ending) -> Iterable[Slots]:
    below = [task for task in graph.downstream(ending.task)[1:] if task not in graph.per_run]
    joins = [task for task in below if len(graph.parents[task]) > 1]
    offsets = ((t, graph.offset(ending.task, t)) for t in {*below, *graph.with_parents(joins)})
    return [(task, ending.first + offset, ending.last + offset) for task, offset in offsets]


def _has_run(outcome: str) -> bool:
    return outcome not in _NOT_STARTED


class Pipelines:
    """Decides in memory, and then writes in a few statements."""

    def __init__(self, tx: WriteTransaction, states: StepStates, backfills: set[int]) -> None:
        self._tx, self._states, self._graph = tx, states, follows.graph(tx)
        self._backfills = {
            id: BackfillSlot(id, {*self._graph.downstream(task)}, everything, json.loads(succeeded))
            for id, task, everything, succeeded in tx.db.execute_with_rows(
                "id", _BACKFILLS, [(id,) for id in backfills if id]
            )
        }
        self._endings: deque[Ending] = deque()
        self._passed: set[Step] = set()
        self._stored_joins = dict(states.joins)
        self._queued: list[tuple[int, QueuedStep]] = []
        self._skipped: dict[int, Ending] = {}
        self._new_reasons: dict[int, str] = {}
        self._counts: Counter[tuple[int, bool]] = Counter()

    def begin(self, task: int, slots: Iterable[int], backfill: int = 0) -> bool:
        """Start at this task, or at the first below it that lack a success. Says if any do."""
        for slot in slots:
            self._offer(task, slot, None, backfill, rerun=int(bool(backfill)))
        self.follow_up([])
        return bool(self._queued)

    def follow_up(self, endings: Collection[Ending]) -> None:
        graph = self._graph
        self._endings += endings
        while self._endings:
            ending = self._endings.popleft()
            if ending.backfill and ending.outcome != "succeeded" and not ending.is_counted:
                self._counts[ending.backfill, ending.outcome in FAILURES] += 1
            for task in graph.followers.get(ending.task, ()):
                if self._counts_for(task, ending):
                    self._hand_on(task, ending)
        self._write()

    def _counts_for(self, follower: int, ending: Ending) -> bool:
        if follower in self._graph.per_run:  # any run of its root does, but only a step of others
            return ending.is_step or ending.task not in self._graph.parents
        return ending.is_step or ending.kind == SCHEDULED

    def _hand_on(self, task: int, ending: Ending) -> None:
        slot = ending.first + self._graph.offset(ending.task, task)
        if ending.outcome != "succeeded":
            self._skip(task, ending)
        elif task in self._graph.per_run:
            self._queued.append((task, QueuedStep(slot, ending.id, ending.key, ending.zone)))
        else:
            self._offer(task, slot, ending.task, ending.backfill, ending.rerun)

    def _offer(
        self, task: int, slot: int, parent: int | None, backfill_id: int, rerun: int
    ) -> None:
        """Queue the step if it lacks nothing, now that this parent has succeeded."""
        states, step, backfill = self._states, (task, slot), self._backfills.get(backfill_id)
        backfill_id = backfill.id if backfill else 0  # it may have been killed
        own = self._outcome(task, slot, backfill)
        if states.is_under_way(task, slot) or (own and own.outcome == "cancelled" and not rerun):
            return
        if own and own.outcome == "succeeded":
            if step not in self._passed:  # its own followers may still lack a success
                self._passed.add(step)
                success = Ending(own.id, task, slot, slot, 1, "succeeded", is_step=True)
                self._endings.append(success._replace(backfill=backfill_id, rerun=rerun))
            return
        known = states.joins.pop(step, Join()).succeeded.union([parent] if parent else [])
        succeeded, obstacle = self._check_parents(task, slot, known, backfill)
        if succeeded.issuperset(self._graph.parents.get(task, ())):
            states.queued.add(step)
            rerun = int(rerun or own is not None)
            self._queued.append((task, QueuedStep(slot, backfill=backfill_id, rerun=rerun)))
            return
        states.joins[step] = Join(succeeded)
        if obstacle is not None:
            self._skip(task, obstacle._replace(backfill=backfill_id, rerun=rerun))

    def _check_parents(
        self, task: int, slot: int, known: frozenset[int], backfill: BackfillSlot | None
    ) -> tuple[frozenset[int], Ending | None]:
        """Those that have succeeded; and the first that has not and is not about to, if any."""
        succeeded, obstacle = set(known), None
        for parent in [
            parent for parent in self._graph.parents.get(task, ()) if parent not in known
        ]:
            theirs = slot + self._graph.offset(task, parent)
            row = self._outcome(parent, theirs, backfill)
            is_to_come = row is None and (backfill is None or parent in backfill.tasks)
            if row is not None and row.outcome == "succeeded":
                succeeded.add(parent)
            elif not (obstacle or is_to_come or self._states.is_under_way(parent, theirs)):
                id, _, _, outcome, reason = row or StepRow(0, theirs, theirs, "")
                obstacle = Ending(id, parent, theirs, theirs, 1, outcome, reason)
                obstacle = obstacle._replace(blames_a_run=_has_run(outcome))
        return frozenset(succeeded), obstacle

    def _outcome(self, task: int, slot: int, backfill: BackfillSlot | None) -> StepRow | None:
        """Its success for that slot, or else its latest row."""
        if backfill is not None and task in backfill.succeeded:
            return StepRow(0, slot, slot, "succeeded")
        rows = self._rows(task, slot, slot, backfill)
        return max(rows, key=lambda row: (row.outcome == "succeeded", row.id), default=None)

    def _rows(
        self, task: int, first: int, last: int, backfill: BackfillSlot | None
    ) -> list[StepRow]:
        rows = self._states.rows(task, first, last)
        if backfill is not None and backfill.everything and task in backfill.tasks:
            return [row for row in rows if row.id > backfill.id]  # they share one count of ids
        return rows

    def _skip(self, task: int, cause: Ending) -> None:
        """Give a skipped row to those of the task's slots that have no row yet."""
        graph, states = self._graph, self._states
        offset, backfill = graph.offset(cause.task, task), self._backfills.get(cause.backfill)
        first, last = cause.first + offset, cause.last + offset
        trigger = cause.trigger and Bounded(cause.trigger, offset, 0, 2**62)
        reason = _describe(graph.names[cause.task], cause)
        skip = cause._replace(task=task, first=first, last=last, kind=STEP, trigger=trigger)
        skip = skip._replace(outcome="skipped", reason=reason, is_step=True, is_counted=False)
        if task in graph.per_run:
            self._add(skip)
        elif first < last:
            self._skip_range(skip, self._rows(task, first, last, backfill))
        else:
            if (join := states.joins.pop((task, first), None)) and skip.blames_a_run:
                states.joins[task, first] = join._replace(waits=False)
            if not states.is_under_way(task, first):
                self._skip_one(skip, self._outcome(task, first, backfill))

    def _skip_range(self, skip: Ending, rows: list[StepRow]) -> None:
        states, task, first, last = self._states, skip.task, skip.first, skip.last
        for step in [step for step in states.joins if step[0] == task and first <= step[1] <= last]:
            del states.joins[step]
        if skip.trigger is None:  # without which it cannot be split
            self._add(skip)
            return
        taken = [(row.first - 1, row.last) for row in rows]
        taken += [(slot - 1, slot) for key, slot in states.queued if key == task]
        for span in without((first - 1, last), taken):
            if slots := claims.measure(skip.trigger, *span):
                self._add(skip._replace(first=slots[0], last=slots[1], count=slots[2]))

    def _skip_one(self, skip: Ending, row: StepRow | None) -> None:
        """A slot that was skipped before is kept up to date with the run that is now to blame."""
        if row is None:
            self._add(skip)
        elif row.outcome == "skipped" and skip.blames_a_run and row.reason != skip.reason:
            if row.first < row.last:  # which it cannot leave, so only a second try gets another
                if skip.rerun:
                    self._add(skip)
            elif row.id not in self._skipped and row.id not in self._new_reasons:
                self._new_reasons[row.id] = skip.reason
                self._states.add(skip.task, row._replace(reason=skip.reason))
                # If the backfill has made that row itself, it counted it then.
                self._endings.append(skip._replace(id=row.id, is_counted=row.id > skip.backfill))

    def _add(self, skip: Ending) -> None:
        id = self._tx.new_id()
        self._skipped[id] = skip = skip._replace(id=id)
        self._states.add(skip.task, StepRow(id, skip.first, skip.last, "skipped", skip.reason))
        self._endings.append(skip)
        if skip.trigger is not None:
            self._tx.not_started[id] = skip.trigger

    def _write(self) -> None:
        tx, db, joins = self._tx, self._tx.db, self._states.joins
        record(tx, self._skipped.values())
        sql = "UPDATE runs SET reason = v.reason FROM v WHERE runs.id = v.id"
        db.execute_with_rows("id reason", sql, list(self._new_reasons.items()))
        columns = "task slot cause key zone backfill rerun"
        db.execute_with_rows(columns, _QUEUE, [(task, *step) for task, step in self._queued])
        tx.has_new_steps |= bool(self._queued)
        over = list(self._stored_joins.keys() - joins.keys())
        db.execute_with_rows("task slot", f"DELETE FROM joins WHERE {_OF_STEPS}", over)
        changed = [
            (*step, json.dumps(sorted(join.succeeded)), int(join.waits))
            for step, join in joins.items()
            if join != self._stored_joins.get(step)
        ]
        db.execute_with_rows("task slot content waits", _JOIN, changed)
        counts = [(id, self._counts[id, True], self._counts[id, False]) for id in self._backfills]
        db.execute_with_rows("id failed skipped", _COUNT, [row for row in counts if any(row[1:])])


def record(tx: WriteTransaction, steps: Collection[Ending]) -> None:
    """Write the rows of steps that never started."""
    rows = [(s.id, s.task, s.first, s.last, s.count, s.outcome, s.reason) for s in steps]
    claims.write_unstarted(tx, rows, STEP)
    claims.link_steps(
        tx, [(s.id, s.task, s.first, s.last, s.key, s.zone, s.backfill, 0) for s in steps]
    )


def _describe(name: str, cause: Ending) -> str:
    if not cause.outcome:
        return f"{name!r} has not run for this slot"
    if _has_run(cause.outcome):
        return f"{name!r} {_VERBS.get(cause.outcome, f'was {cause.outcome}')} (run {cause.id})"
    # Down a long chain, it is the first cause that matters.
    cut = "…" * (len(cause.reason) > _MAX_CAUSE_LEN)
    return f"{name!r} was {cause.outcome}: {cut}{cause.reason[-_MAX_CAUSE_LEN:]}"
