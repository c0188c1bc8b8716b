"""What running or killing would do just now, in sentences, for those who ask before they act."""

from nexrun.ledger import follows, steps
from nexrun.ledger.models import pause_of
from nexrun.ledger.queries import RunRow
from nexrun.operations.kills import find_targets
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.operations.manual_runs import note_on_followers
from nexrun.tasks.spec import TaskSpec
from nexrun.text import join_words, plural, quoted
from nexrun.triggers.trigger import Follows, OnDemand


def of_run(ledger: LedgerAPI, spec: TaskSpec, has_copy: bool, has_place: bool) -> list[str]:
    """The last two say whether the daemon has room under `max_copies`, and its other limits."""
    policy, runs = spec.policy, ledger.running(spec.name)
    own = sorted(run for run in runs if run.key is None)  # an entry's run excludes only its key
    own.sort(key=lambda run: not run.started)
    holder, queued = own[0] if own else None, own[1:]
    is_backfills = holder and steps.is_of_backfill(ledger.db, holder.id)
    overlap = "queue" if is_backfills and (policy.overlap or not has_copy) else policy.overlap
    said = []
    if not (has_copy or is_backfills):
        said.append("It will be skipped: as many of its runs are under way as max_copies allows.")
    elif holder and overlap and overlap != "skip" and queued:
        said.append(f"It will be skipped: run {queued[0].id} is already waiting for its turn.")
    elif holder and overlap:
        said.append(
            {
                "skip": f"It will be skipped: run {holder.id} has not ended.",
                "queue": f"It will wait for run {holder.id} to end.",
                "replace": f"It will cancel run {holder.id}, and take its place.",
            }[overlap]
        )
    elif not has_place:
        said.append("It will wait: as many runs are under way as the daemon's limits allow.")
    elif runs:
        said.append(f"It will start beside {_runs(runs)}.")
    for lock in policy.locks:
        then = "waits, and may be skipped" if lock.wait else "is skipped"
        said.append(f"If another run has the lock {quoted(lock.name)}, it {then}.")
    if pause_of(ledger.pauses(), spec.name, ledger.now):
        said.append("The task is paused, but a run by hand starts all the same.")
    return said or ["It will start at once."]


def of_inputs(spec: TaskSpec, has_followers: bool, slot: int | None, now: int) -> list[str]:
    """What a run by hand lacks, beside one that the schedule starts."""
    said = []
    if isinstance(spec.trigger, Follows):
        parents = join_words(map(quoted, spec.trigger.names))
        said.append(f"It runs whether or not {parents} succeeded.")
    elif isinstance(spec.trigger, OnDemand):
        said.append("It gets no entry's arguments.")
    if has_followers:
        goes_on = note_on_followers(spec, slot or now, slot is not None, now) is None
        said.append(
            "If it succeeds, its followers run." if goes_on else "Its followers will not run."
        )
    return said


def of_kill(ledger: LedgerAPI, target: str) -> list[str]:
    keys, runs, filling = find_targets(ledger, target)
    parts = [_runs(runs)] if runs else []
    parts += [f"backfill {id} with its runs" for id in filling]
    if queued := sum(steps.count_pending(ledger.db, key) for key in keys):
        parts.append(f"{plural(queued, 'step')} that {'has' if queued == 1 else 'have'} not begun")
    if not parts:
        return ["Nothing is running any more."]
    graph, tasks = follows.read(ledger.db), {run.task for run in runs}
    has_followers = any(graph.names[key] in tasks for key in graph.followers)
    then = "There will be no retry" + ", and any step that waits for it is skipped" * has_followers
    return [f"It will cancel {join_words(parts)}.", f"{then}."]


def _runs(runs: list[RunRow]) -> str:
    if len(runs) == 1:
        return f"run {runs[0].id}, which is {runs[0].state}"
    waiting = sum(bool(run.waiting) for run in runs)
    if waiting == len(runs):
        return plural(waiting, "waiting run")
    return plural(len(runs), "run") + f" ({waiting:,} of them waiting)" * bool(waiting)
