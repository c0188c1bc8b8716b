"""Planning and starting a backfill, and saying how far it is. `ledger/backfills.py` runs it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from nexrun.errors import NexrunError
from nexrun.ledger import backfills, follows, queries, steps
from nexrun.ledger.backfills import Backfill
from nexrun.ledger.models import pause_of
from nexrun.operations.ledger_api import Json, LedgerAPI, row_as_json
from nexrun.tasks.spec import TaskSpec
from nexrun.tasks.task import Task
from nexrun.text import plural, quoted
from nexrun.triggers.fingerprint import fingerprint
from nexrun.triggers.times import iso, moment_text, parse_relative
from nexrun.triggers.timing import beyond_calendar
from nexrun.triggers.trigger import Untimed
from nexrun.triggers.zones import stored_zone

MAX_SLOTS = 100_000
_MAX_FAILURES_SHOWN = 20


class Range(NamedTuple):
    """The slots of a task that were asked for. It passes from the daemon as JSON."""

    task: str
    zone: str
    fingerprint: str
    on_every_server: bool
    slots: list[int]


class SlotPlan(NamedTuple):
    steps: list[str]
    """Those that are to run, unless one before them fails."""
    lacking: list[str]
    """Tasks outside the backfill, without whose success some step cannot run."""
    succeeded: list[int]


def find_slots(
    task: Task | TaskSpec,
    start: str,
    end: str,
    now: int,
    yielding: Callable[[Iterable[int]], Iterable[int]] = iter,
) -> Range:
    name, zone, trigger = quoted(task.name), task.zone, task.trigger.effective
    if isinstance(trigger, Untimed):
        raise NexrunError(f"{name} has no slots to fill; run it with schedule:run or entry:add")
    bounds = []
    for option, text in (("--from", start), ("--to", end)):
        try:
            bounds.append(parse_relative(text, zone, now, past=True, end_of_day=option == "--to"))
        except ValueError as error:
            raise NexrunError(f"{option}: {error}") from None
    first, last = bounds
    since, until = moment_text(first, zone), moment_text(last, zone)
    if first > last:
        raise NexrunError(f"--from {since} is after --to {until}; swap or correct them")
    if (future := trigger.after(max(now, first - 1))) is not None and future <= last:
        when = moment_text(future, zone)
        raise NexrunError(f"the slot {when} of {name} is still to come; end sooner, or --to now")
    if problem := beyond_calendar(trigger, first, last):
        raise NexrunError(f"{name}: {problem}")
    if (count := trigger.count(first - 1, last)) > MAX_SLOTS:
        raise NexrunError(
            f"that is {count:,} slots, and a backfill takes up to {MAX_SLOTS:,}; shorten the range"
        )
    if not count:
        raise NexrunError(f"{name} has no slot from {since} to {until}; see schedule:list --from")
    slots = list(yielding(trigger.slots(first - 1, last)))
    return Range(
        task.name, str(zone), fingerprint(task.trigger), task.policy.on_every_server, slots
    )


def key_in_ledger(ledger: LedgerAPI, wanted: Range) -> int | None:
    """None unless a daemon has put this very schedule in force."""
    scope = ledger.host if wanted.on_every_server and ledger.db.shared else ""
    key = queries.key_in_force(ledger.db, wanted.task, scope, wanted.fingerprint)
    return None if ledger.db.format == 1 else key


def plan(ledger: LedgerAPI, root: int, wanted: Range, everything: bool) -> list[SlotPlan]:
    """For each slot, what the history leaves to do."""
    graph = follows.read(ledger.db)
    names, own = graph.names | {root: wanted.task}, set(graph.downstream(root))
    parents = {task: graph.parents.get(task, []) for task in sorted(own)}
    succeeded = {
        task: set()
        if everything and task in own
        else _successes(ledger, task, names[task], graph.offset(root, task), wanted, everything)
        for task in graph.with_parents(own)
    }
    order = [task for task in TopologicalSorter(parents).static_order() if task in own]
    plans: list[SlotPlan] = []
    alike: dict[tuple[int, ...], SlotPlan] = {}
    for slot in wanted.slots:
        done = tuple(task for task in succeeded if slot in succeeded[task])
        if done not in alike:
            able, lacking = set(done), set()
            for task in [task for task in order if task not in done]:
                lacking.update(set(parents[task]) - own - able)
                able.update([task] if able.issuperset(parents[task]) else ())
            to_run = [names[task] for task in order if task in able and task not in done]
            alike[done] = SlotPlan(to_run, sorted(names[task] for task in lacking), list(done))
        plans.append(alike[done])
    return plans


def under_way(ledger: LedgerAPI, root: int, wanted: Range, everything: bool) -> int | None:
    """The id of this same backfill, if it has been started before. Raises for another."""
    for other in backfills.running(ledger.db):
        asked = wanted.slots[0], wanted.slots[-1], everything
        if (
            other.task_key == root
            and (other.first_slot, other.last_slot, other.everything) == asked
        ):
            return other.id
        if other.task_key == root:
            raise NexrunError(
                f"{describe(as_json(other))}; wait for it, or end it with: "
                f"nexrun schedule:kill {other.id}"
            )
    return None


def start(
    ledger: LedgerAPI, root: int, wanted: Range, everything: bool, plans: Sequence[SlotPlan]
) -> int:
    """Needs a writing transaction."""
    slots = {slot: p.succeeded for slot, p in zip(wanted.slots, plans, strict=True) if p.steps}
    span = wanted.slots[0], wanted.slots[-1]
    with ledger.transaction() as tx:
        return backfills.create(tx, root, span, everything, slots)


def progress(ledger: LedgerAPI, id: int) -> Json:
    if (backfill := backfills.get(ledger.db, id)) is None:
        raise NexrunError(f"the backfill {id} is no longer in {ledger.where}")
    ids = backfills.failed_runs(ledger.db, id, _MAX_FAILURES_SHOWN) if backfill.failed else []
    failures = queries.rows_by_id(ledger.db, ids)[::-1]
    waiting = _waits_for(ledger, backfill) if backfill.outcome == "running" else None
    return as_json(backfill) | {"waiting": waiting, "failures": list(map(row_as_json, failures))}


def as_json(backfill: Backfill) -> Json:
    zone = stored_zone(backfill.zone)
    return {
        "id": backfill.id,
        "task": backfill.task,
        "from": iso(backfill.first_slot, zone),
        "to": iso(backfill.last_slot, zone),
        "timezone": backfill.zone,
        "all": bool(backfill.everything),
        "outcome": backfill.outcome,
        "slot": iso(backfill.slot, zone),
        "slots": backfill.total,
        "done": backfill.done,
        "failed": backfill.failed,
        "skipped": backfill.skipped,
    }


def describe(backfill: Json) -> str:
    state = {"running": "is under way", "cancelled": "was killed"}.get(backfill["outcome"])
    which = f"backfill {backfill['id']} of {backfill['task']}"
    return f"{which} {state or 'has ended'}: {counts(backfill)}"


def counts(backfill: Json) -> str:
    parts = [f"{backfill['done']:,} of {plural(backfill['slots'], 'slot')} done"]
    parts += [f"{plural(backfill['failed'], 'run')} failed"] if backfill["failed"] else []
    parts += [f"{plural(backfill['skipped'], 'step')} skipped"] if backfill["skipped"] else []
    return ", ".join(parts)


def _waits_for(ledger: LedgerAPI, backfill: Backfill) -> str | None:
    db = ledger.db
    if not any(node.role == "serve" for node in ledger.daemons()):
        return "no daemon is running"
    pauses, own = ledger.pauses(), follows.read(db).downstream(backfill.task_key)
    queued = [queue.task for queue in steps.queues(db) if queue.task_key in own]
    for name in queued:
        if pause := pause_of(pauses, name, ledger.now):
            return f"{quoted(name)} is {pause.describe(stored_zone(backfill.zone))}"
    ids = backfills.running_runs(db, backfill.id)
    for run in ledger.with_states(queries.rows_by_id(db, ids)):
        if run.waiting:
            return f"run {run.id} of {quoted(run.task)} waits {run.waiting}"
    return f"no host that has {quoted(queued[0])} has room for it" if queued and not ids else None


def _successes(
    ledger: LedgerAPI, task: int, name: str, offset: int, wanted: Range, trusting: bool
) -> set[int]:
    """Those of the wanted slots for which the task has succeeded or, with `trusting`, may have."""
    slots = [slot + offset for slot in wanted.slots]
    history = backfills.history(ledger.db, task, slots[0], slots[-1])

    def within(first: int, last: int) -> list[int]:
        return slots[bisect_left(slots, first) : bisect_right(slots, last)]

    unknown = set(within(*history.pruned)) - history.succeeded
    for first, last in history.others if unknown else ():
        unknown.difference_update(within(first, last))
    if unknown and not trusting:
        since, until = (
            moment_text(at, stored_zone(wanted.zone)) for at in (min(unknown), max(unknown))
        )
        raise NexrunError(
            f"it is not known whether {quoted(name)} succeeded for {plural(len(unknown), 'slot')} "
            f"from {since} to {until}, since those runs were pruned; "
            "leave them out, or run every step again with --all"
        )
    return {slot - offset for slot in history.succeeded | unknown}
