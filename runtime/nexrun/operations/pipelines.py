"""The steps of a pipeline for one slot."""

from graphlib import TopologicalSorter
from typing import NamedTuple

from nexrun.ledger import follows, queries
from nexrun.ledger.models import MANUAL
from nexrun.ledger.queries import RunRow
from nexrun.ledger.step_states import StepStates
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.tasks.pipelines import reachable
from nexrun.text import join_words, quoted

_MAX_STEPS = 200


class StepView(NamedTuple):
    task: str
    follows: list[str]
    state: str
    """Its run's; or "queued", "waiting" for others to succeed, or "none"."""
    reason: str | None = None
    run: int | None = None


def steps_beside(ledger: LedgerAPI, run: RunRow) -> list[StepView]:
    """Each after those that it follows. Empty if the run is part of no pipeline."""
    db, graph = ledger.db, follows.read(ledger.db)
    if (own := db.value("SELECT task FROM runs WHERE id = ?", run.id)) not in graph.names:
        return []
    neighbours = {k: graph.parents.get(k, []) + graph.followers.get(k, []) for k in graph.names}
    slots = {
        task: run.slot + graph.offset(own, task) for task in reachable(own, neighbours)[:_MAX_STEPS]
    }
    is_alone = run.kind == MANUAL and not db.value("SELECT 1 FROM steps WHERE run = ?", run.id)
    if is_alone and (own in graph.parents or not graph.per_run & slots.keys()):
        return []
    states = StepStates(db, graph, [(task, slot, slot) for task, slot in slots.items()])
    ids = {task: {row.id for row in states.rows(task, slot, slot)} for task, slot in slots.items()}
    for task in slots.keys() - graph.parents.keys() if graph.per_run & slots.keys() else ():
        ids[task] |= set(queries.ids_at(db, task, run.slot, run.key))
    ids[own].add(run.id)
    wanted = [id for its in ids.values() for id in its]
    rows = {row.id: row for row in ledger.with_states(queries.rows_by_id(db, wanted))}
    views = []
    order = TopologicalSorter({task: graph.parents.get(task, []) for task in slots}).static_order()
    for task in [task for task in order if task in slots]:
        name, parents = graph.names[task], graph.parents.get(task, [])
        view = StepView(name, [graph.names[parent] for parent in parents], "none")
        its = [rows[id] for id in ids[task] if id in rows and rows[id].key == run.key]
        latest, join = max(its, default=None), states.joins.get((task, slots[task]))
        if (task, slots[task]) in states.queued and not (latest and task in graph.per_run):
            view = view._replace(state="queued")
        elif join is not None and join.waits:
            lacking = (quoted(graph.names[one]) for one in parents if one not in join.succeeded)
            view = view._replace(state="waiting", reason=f"for {join_words(lacking)} to succeed")
        elif latest is not None:
            view = StepView(
                name, view.follows, latest.state, latest.waiting or latest.reason, latest.id
            )
        elif ids[task] - rows.keys():
            view = view._replace(state="succeeded", reason="its run was pruned")
        views.append(view)
    return views
