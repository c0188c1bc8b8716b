"""What a run by hand means for a pipeline."""

from nexrun.errors import Refused
from nexrun.ledger import follows, queries
from nexrun.ledger.database import Database
from nexrun.ledger.models import EntryRef, TaskState
from nexrun.ledger.queries import RunRow
from nexrun.ledger.step_states import StepStates
from nexrun.tasks.spec import TaskSpec
from nexrun.text import join_words, quoted
from nexrun.triggers.times import moment_text
from nexrun.triggers.trigger import Follows, Untimed


def repeats_a_step(spec: TaskSpec) -> bool:
    """Whether `--for` must name a run that the task has had, since its root has no slots."""
    return isinstance(spec.trigger, Follows) and isinstance(spec.trigger.root, Untimed)


def find_step(db: Database, task: TaskState, at: int, key: str | None) -> tuple[int, EntryRef]:
    """The slot and the key of the run that is meant. A time in whole seconds is near enough."""
    states = StepStates(db, follows.Graph(), [(task.key, at, last := at + 999 * (not at % 1000))])
    ids = ", ".join(str(row.id) for row in states.rows(task.key, at, last)) or "0"
    rows = [row for row in queries.rows(db, ids) if row.count == 1 and key in (None, row.key)]
    latest = {(row.slot, row.key): row for row in reversed(rows)}.values()
    if not (found := [row for row in latest if row.outcome != "succeeded"] or list(latest)):
        what = moment_text(at, task.spec.zone) + (f" with the key {quoted(key)}" if key else "")
        raise Refused(f"it has no run for {what} to repeat; its history has their times and keys")
    if len(found) > 1:
        some = join_words(sorted(_time_and_key(row, task.spec) for row in found)[:5], "or")
        raise Refused(f"it has several runs for that time; choose with --for and --key: {some}")
    if (row := found[0]).outcome == "running":
        raise _under_way(row.id)
    return row.slot, EntryRef.of_step(row.key or "", row.zone)


def require_idle(db: Database, task: TaskState, slot: int) -> None:
    """Or the step would run twice: side by side, or by its retry after its followers."""
    states = StepStates(db, follows.read(db), [(task.key, slot, slot)])
    for row in states.rows(task.key, slot, slot):
        if row.outcome == "running":
            raise _under_way(row.id)


def note_on_followers(spec: TaskSpec, slot: int, is_for: bool, now: float) -> str | None:
    """For a task that has followers: why they will not go on."""
    trigger, start = spec.trigger.effective, "its followers are not started, since"
    if isinstance(trigger, Untimed) and (is_for or not repeats_a_step(spec)):
        return None
    if not is_for:
        return f"{start} that takes --for with the slot"
    if slot > now:
        return f"{start} that time is still to come"
    if trigger.after(slot - 1) == slot:
        return None
    near = filter(None, (trigger.latest(0, slot), trigger.after(slot)))
    slots = " and ".join(moment_text(one, spec.zone) for one in near)
    return f"{start} {moment_text(slot, spec.zone)} is not one of its slots; near are {slots}"


def _time_and_key(row: RunRow, spec: TaskSpec) -> str:
    return moment_text(row.slot, spec.zone) + (f" {quoted(row.key)}" if row.key else "")


def _under_way(run: int) -> Refused:
    return Refused(
        f"run {run} for that slot is still running, or waits for a retry; wait for it, or kill it"
    )
