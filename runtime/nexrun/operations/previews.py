"""What running or killing would do just now, in sentences, for those who ask before they act."""

from nexrun.ledger import backfills, follows, queries, steps
from nexrun.ledger.models import pause_of
from nexrun.ledger.queries import RunRow
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.tasks.spec import TaskSpec
from nexrun.text import join_words, plural, quoted


def of_run(ledger: LedgerAPI, spec: TaskSpec, max_copies: int) -> list[str]:
    policy, runs = spec.policy, ledger.running(spec.name)
    own = sorted(run for run in runs if run.key is None)  # an entry's run excludes only its key
    own.sort(key=lambda run: not run.started)
    holder, queued = own[0] if own else None, own[1:]
    said = []
    if sum(not run.waiting for run in runs) >= max_copies:
        said.append(f"It will be skipped: the task is at its limit of {plural(max_copies, 'run')}.")
    elif holder and policy.overlap and policy.overlap != "skip" and queued:
        said.append(f"It will be skipped: run {queued[0].id} is already waiting for its turn.")
    elif holder and policy.overlap:
        said.append(
            {
                "skip": f"It will be skipped: run {holder.id} has not ended.",
                "queue": f"It will wait for run {holder.id} to end.",
                "replace": f"It will cancel run {holder.id}, and take its place.",
            }[policy.overlap]
        )
    elif runs:
        said.append(f"It will start beside {_runs(runs)}.")
    for lock in policy.locks:
        then = "waits, and may be skipped" if lock.wait else "is skipped"
        said.append(f"If another run has the lock {quoted(lock.name)}, it {then}.")
    if pause_of(ledger.pauses(), spec.name, ledger.now):
        said.append("The task is paused, but a run by hand starts all the same.")
    return said or ["It will start at once."]


def of_kill(ledger: LedgerAPI, target: str) -> list[str]:
    db = ledger.db
    if not (target.isascii() and target.isdigit()):
        keys, runs = queries.keys_of(db, target), ledger.running(target)
        filling = [one.id for one in backfills.running(db) if one.task_key in keys]
    elif backfills.get(db, int(target[:30])) is not None:
        return ["It will end the backfill, and cancel the runs that it has under way."]
    else:
        keys, runs, filling = [], [ledger.run(target)], []
    parts = [_runs(runs)] if (runs := [run for run in runs if run.outcome == "running"]) else []
    parts += [f"backfill {id}" for id in filling]
    if queued := sum(steps.count_pending(db, key) for key in keys):
        parts.append(f"{plural(queued, 'step')} that {'has' if queued == 1 else 'have'} not begun")
    if not parts:
        return ["Nothing is running any more."]
    graph = follows.read(db)
    has_followers = any(graph.names[key] == run.task for key in graph.followers for run in runs[:1])
    then = "There will be no retry" + ", and its followers will be skipped" * has_followers
    return [f"It will cancel {join_words(parts)}.", f"{then}."]


def _runs(runs: list[RunRow]) -> str:
    if len(runs) == 1:
        return f"run {runs[0].id}, which is {runs[0].state}"
    waiting = sum(bool(run.waiting) for run in runs)
    return plural(len(runs), "run") + f" ({waiting:,} of them waiting)" * bool(waiting)
