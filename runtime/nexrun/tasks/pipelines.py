"""Linking followers to the tasks that they follow, once all of them are defined."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from nexrun.errors import ScheduleError
from nexrun.tasks.task import Task, raise_all
from nexrun.text import did_you_mean, quoted, shorten
from nexrun.triggers.describe import describe
from nexrun.triggers.timing import resolve
from nexrun.triggers.trigger import Follows, Untimed


class _Linked(NamedTuple):
    task: Task
    root: Task
    """The task that gives it its slots. Of several, the one that `spread` has moved furthest."""


def parents_of(task: Task) -> tuple[str, ...]:
    return task.trigger.names if isinstance(task.trigger, Follows) else ()


def link(tasks: Mapping[str, Task], followers: Collection[str]) -> dict[str, Task]:
    """Those followers that change, by getting their root's slots and zone."""
    graph = {name: parents_of(tasks[name]) for name in followers if name in tasks}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        chain = shorten(", which follows ".join(map(repr, cycle[1:])), 500)
        raise tasks[cycle[0]].error(
            f"it follows {chain}, so none could ever start; give one of them a time instead"
        ) from None
    linked: dict[str, _Linked] = {}
    errors = []
    for task in filter(None, map(tasks.get, order)):
        try:
            _check_names(task, tasks)
            if all(name in linked for name in parents_of(task)):  # or their errors say enough
                parents = [linked[name] for name in parents_of(task)]
                linked[task.name] = _link(task, parents) if parents else _Linked(task, task)
        except ScheduleError as error:
            errors.append(str(error))
    raise_all(errors)
    return {name: one.task for name, one in linked.items() if one.task != tasks[name]}


def pipeline_of(tasks: Mapping[str, Task], name: str) -> list[Task]:
    """The task, and all that are joined to it by `follows`, in either direction."""
    neighbours: dict[str, list[str]] = {}
    for task in tasks.values():
        for parent in parents_of(task):
            neighbours.setdefault(parent, []).append(task.name)
            neighbours.setdefault(task.name, []).append(parent)
    return [tasks[one] for one in reachable(name, neighbours)]


def reachable[T](start: T, neighbours: Mapping[T, list[T]]) -> list[T]:
    """Nearest first, beginning with `start` itself."""
    found, seen = [start], {start}
    for one in found:
        found += (new := [other for other in neighbours.get(one, ()) if other not in seen])
        seen.update(new)
    return found


def _check_names(task: Task, tasks: Mapping[str, Task]) -> None:
    for name in parents_of(task):
        if name not in tasks:
            hint = did_you_mean(name, tasks.keys() - {task.name}) or " Give that task its .name()."
            raise task.error(f"it follows {quoted(name)}, and there is no such task.{hint}")
        if tasks[name].policy.on_every_server:
            raise task.error(
                f"it follows {quoted(name)}, which is on_every_server, so no one run of it "
                "stands for a slot; follow another task"
            )


def _link(task: Task, parents: list[_Linked]) -> _Linked:
    root = max((parent.root for parent in parents), key=lambda root: root.timing.shift)
    for parent in parents if len(parents) > 1 else ():
        _check_join(task, root, parent.root)
    shifts = tuple(parent.root.timing.shift for parent in parents)
    trigger = Follows(parents_of(task), shifts, root.trigger)
    frequency = task.timing.frequency._replace(untimed=trigger)
    timing = task.timing._replace(frequency=frequency, zone=root.zone)
    policy = task.policy._replace(environments=_environments(task, [p.task for p in parents]))
    return _Linked(task._replace(timing=timing, trigger=trigger, policy=policy), root)


def _check_join(task: Task, one: Task, other: Task) -> None:
    if isinstance(other.trigger, Untimed):
        raise task.error(
            f"it follows several tasks, which are matched by their slots, and {other.name!r} has "
            f"none, being {other.timing.frequency.method}(); follow them one after another"
        )
    plain = [root.timing._replace(shift=0) for root in (one, other)]
    if len({(resolve(timing)[1], str(timing.zone)) for timing in plain}) > 1:
        first, second = (f"{describe(timing)} in {timing.zone}" for timing in plain)
        raise task.error(
            f"it follows several tasks, which need the same slots, but {one.name!r} has "
            f'"{first}" and {other.name!r} has "{second}"; give them one schedule and zone'
        )


def _environments(task: Task, parents: list[Task]) -> tuple[str, ...]:
    """It can run only where they all do."""
    limits = [set(one.policy.environments) for one in (task, *parents) if one.policy.environments]
    if limits and not set.intersection(*limits):
        raise task.error(
            "it would never run: it has no environment in common with the tasks that it follows"
        )
    return tuple(sorted(set.intersection(*limits))) if limits else ()
