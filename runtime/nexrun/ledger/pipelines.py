"""What the end of a run means for its task's followers, decided in the transaction that records it.

A *step* is one task of a pipeline, for one slot. When the last task that it follows succeeds, it is
put into `queued_steps`, from which `steps.py` claims it. When one of them ends otherwise, it gets a
skipped row, which in turn skips its own followers.

Each decision looks at where the step and its parents stand in the ledger. So it does not matter in
which order they end, or how often one is run again, and a step that is queued, running or has
succeeded is never queued a second time. While a step waits for some of its parents, `joins` notes
those that have succeeded, since their rows may be pruned before the others are done.

A root with no slots, such as an `on_demand` task, has no joins. There each run simply hands on.
"""

import json
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nexrun.ledger import claims, follows
from nexrun.ledger.database import Row
from nexrun.ledger.models import FAILURES, MANUAL, SCHEDULED, STEP
from nexrun.ledger.spans import without
from nexrun.ledger.step_states import Slots, Step, StepRow, StepStates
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
    ON CONFLICT (task, slot) DO UPDATE SET succeeded = excluded.succeeded"""
_OF_STEPS = "(task, slot) IN (SELECT task, slot FROM v)"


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
    trigger: Trigger | None = None
    """It gives those slots, if that is known."""
    blames_a_run: bool = False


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
    for *fields, is_step in sorted(tx.db.execute_with_rows("id", _ENDED, [(id,) for id in ids])):
        ending = Ending(*fields)
        is_root = ending.task in graph.per_run and ending.task not in graph.parents
        if is_step or is_root or (ending.kind == SCHEDULED and ending.task in graph.followers):
            trigger = tx.not_started.get(ending.id)
            endings.append(ending._replace(trigger=trigger, blames_a_run=_has_run(ending.outcome)))
    tx.has_new_steps |= any(ending.backfill for ending in endings)  # it may have a next slot
    wanted = {span for ending in endings for span in _needed_for(graph, ending)}
    states = StepStates(tx.db, graph, wanted)
    Pipelines(tx, states, {ending.backfill for ending in endings}).follow_up(endings)


def _needed_for(graph: follows.Graph, ending: Ending) -> Iterable[Slots]:
    if ending.task in graph.per_run:
        return ()
    below = graph.downstream(ending.task)[1:]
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
        self._stored_joins = {step: set(parents) for step, parents in states.joins.items()}
        self._queued: list[Row] = []
        self._skipped: dict[int, Ending] = {}
        self._new_reasons: dict[int, str] = {}
        self._counts: Counter[tuple[int, bool]] = Counter()

    def begin(self, task: int, slot: int, backfill: int) -> bool:
        """Start a backfill's slot at this task, or at the first below it that lack a success.

        Returns whether there was any.
        """
        self._offer(
            task, slot, Ending(0, 0, slot, slot, 1, "succeeded", backfill=backfill, rerun=1)
        )
        self.follow_up([])
        return bool(self._queued)

    def follow_up(self, endings: Collection[Ending]) -> None:
        graph = self._graph
        self._endings += endings
        while self._endings:
            ending = self._endings.popleft()
            if ending.backfill and ending.backfill not in self._backfills:  # it has been killed
                continue
            # A row that it has made itself was counted then, and has only got a new reason.
            is_counted = ending.id > ending.backfill and ending.id in self._new_reasons
            if ending.backfill and ending.outcome != "succeeded" and not is_counted:
                self._counts[ending.backfill, ending.outcome in FAILURES] += 1
            for task in graph.followers.get(ending.task, ()):
                slot = ending.first + graph.offset(ending.task, task)
                if ending.outcome != "succeeded":
                    self._skip(task, ending)
                elif task in graph.per_run:
                    self._queued.append((task, slot, ending.id, ending.key, ending.zone, 0, 0))
                else:
                    self._offer(task, slot, ending)
        self._write()
        self._unqueue([e for e in endings if (e.kind, e.outcome) == (MANUAL, "succeeded")])

    def _offer(self, task: int, slot: int, success: Ending) -> None:
        """A task that it follows has succeeded. See whether that was all that it lacked."""
        graph, states, step = self._graph, self._states, (task, slot)
        backfill = self._backfills.get(success.backfill)
        if states.is_under_way(task, slot):
            return
        if (own := self._outcome(task, slot, backfill)) and own.outcome == "succeeded":
            if step not in self._passed:  # its own followers may still lack a success
                self._passed.add(step)
                self._endings.append(success._replace(task=task, first=slot, last=slot))
            return
        arrived, waits = states.joins.pop(step, set()) | {success.task}, False
        for parent in [parent for parent in graph.parents.get(task, ()) if parent not in arrived]:
            theirs = slot + graph.offset(task, parent)
            row = self._outcome(parent, theirs, backfill)
            if row is not None and row.outcome == "succeeded":
                arrived.add(parent)
            elif states.is_under_way(parent, theirs):
                waits = True
            elif row is None and (backfill is None or parent in backfill.tasks):
                waits = True  # its turn is yet to come
            else:
                id, _, _, outcome, reason = row or StepRow(0, theirs, theirs, "")
                cause = Ending(id, parent, theirs, theirs, 1, outcome, reason)
                blames = _has_run(outcome)
                self._skip(task, cause._replace(backfill=success.backfill, blames_a_run=blames))
                return
        if waits:
            states.joins[step] = arrived - {0}
        else:
            states.queued.add(step)
            rerun = int(success.rerun or own is not None)
            self._queued.append((task, slot, 0, "", "", success.backfill, rerun))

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
        skip = skip._replace(outcome="skipped", reason=reason)
        if task in graph.per_run:
            self._add(skip)
        elif first == last:
            states.joins.pop((task, first), None)
            if not states.is_under_way(task, first):
                self._skip_one(skip, self._outcome(task, first, backfill))
        else:
            for step in [s for s in states.joins if s[0] == task and first <= s[1] <= last]:
                del states.joins[step]
            taken = [(row.first - 1, row.last) for row in self._rows(task, first, last, backfill)]
            taken += [(slot - 1, slot) for key, slot in states.queued if key == task]
            for span in without((first - 1, last), taken if trigger else ()):
                if (
                    found := claims.measure(trigger, *span)
                    if trigger
                    else (first, last, skip.count)
                ):
                    self._add(skip._replace(first=found[0], last=found[1], count=found[2]))

    def _skip_one(self, skip: Ending, row: StepRow | None) -> None:
        """A slot that was skipped before is kept up to date with the run that is now to blame."""
        if row is None:
            self._add(skip)
        elif row.outcome == "skipped" and skip.blames_a_run and row.reason != skip.reason:
            if row.first < row.last:
                self._add(skip)
            elif row.id not in self._skipped and row.id not in self._new_reasons:
                self._new_reasons[row.id] = skip.reason
                self._states.add(skip.task, row._replace(reason=skip.reason))
                self._endings.append(skip._replace(id=row.id))

    def _add(self, skip: Ending) -> None:
        self._skipped[id] = skip = skip._replace(id=(id := self._tx.new_id()))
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
        db.execute_with_rows(columns, "INSERT INTO queued_steps SELECT * FROM v", self._queued)
        tx.has_new_steps |= bool(self._queued)
        over = list(self._stored_joins.keys() - joins.keys())
        db.execute_with_rows("task slot", f"DELETE FROM joins WHERE {_OF_STEPS}", over)
        changed = [
            (*step, json.dumps(sorted(parents)))
            for step, parents in joins.items()
            if parents != self._stored_joins.get(step)
        ]
        db.execute_with_rows("task slot content", _JOIN, changed)
        counts = [(id, self._counts[id, True], self._counts[id, False]) for id in self._backfills]
        db.execute_with_rows("id failed skipped", _COUNT, [row for row in counts if any(row[1:])])

    def _unqueue(self, by_hand: list[Ending]) -> None:
        """Someone has run these steps before their turn came."""
        steps = [(ending.task, ending.first) for ending in by_hand]
        for table, only in (("joins", ""), ("queued_steps", "AND cause = 0 AND backfill = 0")):
            sql = f"DELETE FROM {table} WHERE {_OF_STEPS} {only}"
            self._tx.db.execute_with_rows("task slot", sql, steps)


def record(tx: WriteTransaction, steps: Collection[Ending]) -> None:
    """Write the rows of steps that never started."""
    claims.write_unstarted(tx, [step[:7] for step in steps], STEP)
    claims.link_steps(tx, [(*step[:4], step.key, step.zone, step.backfill, 0) for step in steps])


def _describe(name: str, cause: Ending) -> str:
    if not cause.outcome:
        return f"{name!r} has not run for this slot"
    if _has_run(cause.outcome):
        return f"{name!r} {_VERBS.get(cause.outcome, f'was {cause.outcome}')} (run {cause.id})"
    # Down a long chain, it is the first cause that matters.
    cut = "…" * (len(cause.reason) > _MAX_CAUSE_LEN)
    return f"{name!r} was {cause.outcome}: {cut}{cause.reason[-_MAX_CAUSE_LEN:]}"
