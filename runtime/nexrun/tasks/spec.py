"""A task as the scheduler knows it: plain data, with none of the app's functions."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

from nexrun.system.tracebacks import summary
from nexrun.tasks.task import Hooks, Policy, SourceLocation, Task
from nexrun.tasks.work import Call, Shell
from nexrun.triggers.fingerprint import fingerprint
from nexrun.triggers.timing import Timing
from nexrun.triggers.trigger import Trigger


class Isolated(NamedTuple):
    """Python work for a fresh process."""

    pickled_work: bytes | None
    """None if loading the app defines the task. The scheduler only passes it on."""


Program = Shell | Isolated


class TaskSpec(NamedTuple):
    name: str
    timing: Timing
    trigger: Trigger
    fingerprint: str
    policy: Policy
    hooks: frozenset[str]
    """Which of the fields of `Hooks` have any."""
    program: Program | None
    """What the scheduler starts for an attempt. None if the worker calls a function."""
    origin: SourceLocation

    @property
    def zone(self) -> tzinfo:
        return self.timing.zone

    def own_lock(self, key: str | None) -> str:
        """The lock of `without_overlapping`, which holds for each entry apart."""
        return f"task {self.name}" if key is None else f"entry {self.name}\n{key}"

    def lock_names(self, key: str | None) -> set[str]:
        """Those that a run holds once it has started."""
        own = {self.own_lock(key)} if self.policy.overlap else set()
        return own | {f"lock {lock.name}" for lock in self.policy.locks}

    @property
    def starts_in_worker(self) -> bool:
        return self.program is None or "filters" in self.hooks or "before" in self.hooks


class SpecList(list[TaskSpec]):
    """It is pickled by column, which takes a fraction of the time and the memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecList, (), list(zip(*self, strict=True))

    def __setstate__(self, columns: list[tuple[Any, ...]]) -> None:
        self.extend(map(TaskSpec._make, zip(*columns, strict=True)))


def specs_of(tasks: Iterable[Task], program_of: Callable[[Task], Program | None]) -> SpecList:
    """Equal parts are made one object, so that they are sent and kept once."""
    policies: dict[Policy, Policy] = {}
    origins: dict[SourceLocation, SourceLocation] = {}
    kinds: dict[tuple[bool, ...], frozenset[str]] = {}
    prints: dict[int, str] = {}
    specs = SpecList()
    for task in tasks:
        name, _, timing, trigger, policy, hooks, origin, _ = task
        if (digest := prints.get(id(trigger))) is None:
            digest = prints[id(trigger)] = fingerprint(trigger)
        if (has := tuple(map(bool, hooks))) not in kinds:
            kinds[has] = frozenset(kind for kind in Hooks._fields if getattr(hooks, kind))
        policy, origin = policies.setdefault(policy, policy), origins.setdefault(origin, origin)
        program = program_of(task)
        specs.append(TaskSpec(name, timing, trigger, digest, policy, kinds[has], program, origin))
    return specs


def program_of(
    task: Task, in_code: bool, has_app: bool, wrappers: Sequence[object] = ()
) -> Program | None:
    """`in_code`: loading the app defines the task. Raises if no process could rebuild its work.

    With no app to load, the `around_run` functions go with the work.
    """
    if isinstance(task.work, Shell):
        return task.work
    if not task.policy.isolated:
        return None
    if in_code and has_app:
        return Isolated(None)
    try:
        pickled = pickle.dumps((task.work, () if has_app else wrappers))
    except Exception as error:
        problem = summary(error)
    else:
        if b"__main__" not in pickled and (has_app or isinstance(task.work, Call)):
            return Isolated(pickled)
        problem = "it belongs to the running program"
    raise task.error(
        f"the fresh process of an isolated run cannot rebuild this work ({problem}); "
        "give it plain arguments, and put it and any around_run functions at the top level of a "
        "module other than the main script"
    )
