"""The fluent API: `schedule.call(fn).daily_at("02:00")`."""

import os
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, overload
from zlib import crc32

from nexrun.errors import ScheduleError
from nexrun.tasks.frequencies import ON_DEMAND
from nexrun.tasks.naming import name_of_callable, name_of_text, parse_name
from nexrun.tasks.options import TaskOptions
from nexrun.tasks.signatures import check_callable, partial_signature_error, signature_error
from nexrun.tasks.task import Hooks, Lock, Policy, SourceLocation, Task, next_slots, raise_all
from nexrun.tasks.usage_errors import explain, explain_wrong_arguments, nearest_method, place_of
from nexrun.tasks.work import Call, Command, Job, Shell, Work
from nexrun.text import join_words, quoted
from nexrun.triggers.timing import Timing, resolve
from nexrun.triggers.trigger import AtStart
from nexrun.triggers.zones import machine_zone, to_datetime, to_instant

Path = str | os.PathLike[str]
# A function and its arguments: most tasks never need their default name, and a closure is large.
_Naming = tuple[Callable[..., str], *tuple[object, ...]]
_PLAIN, _NO_HOOKS = Policy(), Hooks()
_NO_KEYWORDS: Mapping[str, Any] = {}
_ADDING_UP = {"locks", "pings", *Hooks._fields}  # a task has both its own and its groups'
_location = lru_cache(maxsize=256)(SourceLocation)  # tasks made in a loop share one


@explain_wrong_arguments
class TaskBuilder(TaskOptions):
    """One task being defined. Each method returns the builder, and their order never matters."""

    __slots__ = ("_group", "_naming", "_origin", "_work", "_zone")

    def __init__(
        self,
        work: Work,
        naming: _Naming,
        origin: SourceLocation,
        group: Group | None,
        zone: tzinfo | None,
    ) -> None:
        super().__init__()
        self._work = work
        self._naming = naming
        self._origin = origin
        self._group = group
        self._zone = zone

    def name(self, name: str) -> Self:
        """The name by which the ledger and the commands know the task."""
        return self._set("name", parse_name, name)

    def upcoming(self, after: datetime, count: int = 1) -> list[datetime]:
        """The next slots strictly after `after`, in the task's zone."""
        task = self._build()
        slots = next_slots(task, to_instant(after, task.zone), count)
        return [to_datetime(slot, task.zone) for slot in slots]

    def _default_name(self) -> str:
        return self._naming[0](*self._naming[1:])

    def _so_far(self, problem: str) -> ScheduleError:
        """An error that cuts the chain short, perhaps before its `name`."""
        return self._origin.error(self._options.get("name") or self._default_name(), problem)

    def _build(self) -> Task:
        options, problem, group = dict(self._options), self._error, self._group
        while group is not None:
            for option, value in group._options.items():
                if option in _ADDING_UP:
                    options[option] = value + options.get(option, ())
                else:
                    options.setdefault(option, value)
            problem, group = problem or group._error, group._group
        given = options.pop("name", None)
        name = given or self._default_name()
        try:
            if problem := problem or self._misfit(options):
                raise ValueError(problem)
            timing, trigger = resolve(self._timing(name, options))
        except ValueError as error:
            raise self._origin.error(name, error) from None
        if "locks" in options:
            options["locks"] = _each_once(options["locks"])
        if "pings" in options:
            options["pings"] = tuple(sorted(set(options["pings"])))
        functions = options and {k: options.pop(k) for k in Hooks._fields if k in options}
        hooks = Hooks(**functions) if functions else _NO_HOOKS
        policy = Policy(**options) if options else _PLAIN
        return Task(
            name, self._work, timing, trigger, policy, hooks, self._origin, given is not None
        )

    def _misfit(self, options: dict[str, Any]) -> str | None:
        """What is wrong with a function's arguments. Entries may bring those that it lacks."""
        if not isinstance(work := self._work, Call):
            return None
        problem = signature_error(work.fn, len(work.args), work.kwargs)
        if problem and ON_DEMAND in options.get("frequency", ()):
            problem = partial_signature_error(work.fn, len(work.args), work.kwargs)
        return problem and f"its arguments do not fit ({problem}); write call(fn, argument, ...)"

    def _timing(self, name: str, options: dict[str, Any]) -> Timing:
        """Take the options about time out of `options`, which leaves the policy and the hooks."""
        frequencies = options.pop("frequency", ())
        if not frequencies:
            raise ValueError('it has no frequency; add one, such as .daily() or .every("5m")')
        if len(frequencies) > 1:
            given = join_words(f"{frequency.method}()" for frequency in frequencies)
            mend = "keep one, or make two tasks"
            if {frequency.method for frequency in frequencies} == {"follows"}:
                mend = 'name them in one call, as in follows("load", "rates")'
            raise ValueError(f"it has more than one frequency, {given}; {mend}")
        zone = options.pop("timezone", None) or self._zone or machine_zone()
        if not options:
            return Timing(frequencies[0], zone)
        spread = round(options.pop("spread", 0) * 1000)
        if isinstance(untimed := frequencies[0].untimed, AtStart) and untimed.boot:
            spread = 0  # so that a whole crontab can be spread, even with @reboot in it
        return Timing(
            frequencies[0],
            zone,
            tuple(sorted(set().union(*options.pop("at", ())))),
            tuple(sorted(set().union(*options.pop("weekdays", ())))),
            tuple(sorted(options.pop("between", ()))),
            tuple(sorted(options.pop("unless_between", ()))),
            options.pop("starting", None),
            options.pop("until", None),
            _offset(name, spread) if spread else 0,
            options.pop("business_days", None),
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise _UnknownMethod(
                self._so_far(f"there is no .{name}().{nearest_method(name, TaskBuilder)}")
            )


class _UnknownMethod(ScheduleError, AttributeError):
    pass


def _each_once(locks: tuple[Lock, ...]) -> tuple[Lock, ...]:
    """By name, with the longest wait: no task then waits for itself, or two for each other."""
    return tuple({lock.name: lock for lock in sorted(locks)}.values())


def _offset(name: str, spread: int) -> int:
    # Multiplying scatters the checksums of similar names, which alone would bunch up.
    return (crc32(name.encode()) * 2_654_435_761 % 2**32) * spread >> 32


@explain_wrong_arguments
class TaskFactory(ABC):
    """The methods that say what a task does."""

    __slots__ = ()

    @abstractmethod
    def _new(self, work: Work, naming: _Naming, origin: SourceLocation) -> TaskBuilder: ...

    @abstractmethod
    def group(self) -> Group:
        """Settings for several tasks. A task's own win; hooks, filters and locks add up."""

    @overload
    def call(self, fn: Callable[..., object], /) -> TaskBuilder: ...  # entries may bring arguments

    @overload
    def call[**P](
        self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskBuilder: ...

    def call(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> TaskBuilder:
        """Call `fn(*args, **kwargs)`, which may be `async def`."""
        return self._call(Call(fn, args, kwargs or _NO_KEYWORDS), fn)

    def job(self, job: Job) -> TaskBuilder:
        """Call `job.handle()`."""
        handle = getattr(job, "handle", None)
        builder = self._call(Call(handle or print, (), _NO_KEYWORDS), job)
        if isinstance(job, type):
            builder._error = f"job() takes an instance; write {job.__name__}()"
        elif handle is None:
            builder._error = f"{quoted(job)} has no handle(); subclass Job, or use call()"
        return builder

    def command(self, line: str | Sequence[str]) -> TaskBuilder:
        """Run one of the app's commands inside the daemon."""
        text, argv, problem = _command_line(line)
        if isinstance(line, str) and not problem:
            try:
                argv = tuple(shlex.split(line))
            except ValueError as error:
                problem = f"its command line cannot be split ({error}); check its quotes"
        builder = self._new(Command(argv), (name_of_text, text), caller(3)[0])
        builder._error = problem
        return builder.on_every_server() if argv[:1] == ("cache:clear",) else builder

    def shell(
        self,
        line: str | Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, object] | None = None,
    ) -> TaskBuilder:
        """Run a program. Text goes to /bin/sh; a list never does. `env` adds to the daemon's."""
        text, argv, problem = _command_line(line)
        if isinstance(line, str):
            argv = ("/bin/sh", "-c", line)
        try:
            work = Shell(argv, _folder(cwd), _variables(env), takes_words=not isinstance(line, str))
        except ValueError as error:
            work, problem = Shell(argv), problem or str(error)
        builder = self._new(work, (name_of_text, text), caller(3)[0])
        builder._error = problem
        return builder

    def crontab(self, path: Path, system: bool = False) -> Group:
        """Add each line of a crontab, or of a folder of them. `system` ones have a user column."""
        from nexrun.crontab.reader import read_crontabs

        group = self.group()
        try:
            lines = read_crontabs(os.fspath(path), system)
        except ScheduleError as error:
            group._schedule._errors += str(error).split("\n")
            return group
        for line in lines:
            # A line cannot be given a name, so one that an earlier crontab took says where it is.
            file = line.origin.file
            taken = group._schedule._crontab_of.setdefault(line.name, file) != file
            name = f"{line.name} (in {file})" if taken else line.name
            builder = group._new(line.work, (str, name), line.origin)
            builder._add("frequency", lambda frequency: frequency, line.frequency)
            for method, argument in line.options.items():
                getattr(builder, method)(argument)
            if line.zone is not None:
                builder.timezone(line.zone)
            if line.frequency.untimed is not None:
                builder.on_every_server()
        return group

    def _call(self, work: Call, named: object) -> TaskBuilder:
        origin, module = caller(4)
        builder = self._new(work, (name_of_callable, named, module), origin)
        try:
            check_callable(work.fn)
        except ValueError as error:
            return builder._refuse(error)
        return builder


@explain_wrong_arguments
class Schedule(TaskFactory):
    """Collects tasks. `@app.schedule` hands one to your function."""

    def __init__(self, zone: tzinfo | None = None) -> None:
        self._zone = zone
        self._builders: list[TaskBuilder] = []
        self._open: list[Group] = []
        self._errors: list[str] = []
        self._crontab_of: dict[str, str] = {}

    def group(self) -> Group:
        return Group(self, self._open[-1] if self._open else None)

    def _new(self, work: Work, naming: _Naming, origin: SourceLocation) -> TaskBuilder:
        group = self._open[-1] if self._open else None
        builder = TaskBuilder(work, naming, origin, group, self._zone)
        self._builders.append(builder)
        return builder


@explain_wrong_arguments
class Group(TaskOptions, TaskFactory):
    """Shared settings, for tasks made through the group or inside its `with` block."""

    __slots__ = ("_group", "_schedule")

    def __init__(self, schedule: Schedule, outer: Group | None) -> None:
        super().__init__()
        self._schedule = schedule
        self._group = outer

    def group(self) -> Group:
        return Group(self._schedule, self)

    def _new(self, work: Work, naming: _Naming, origin: SourceLocation) -> TaskBuilder:
        with self:
            return self._schedule._new(work, naming, origin)

    def __enter__(self) -> Self:
        self._schedule._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._schedule._open.pop()


def collect(define: Callable[[Schedule], object], zone: tzinfo | None) -> list[Task]:
    """The tasks that `define` makes. All of its errors are reported at once."""
    schedule = Schedule(zone)
    try:
        define(schedule)
    except (TypeError, AttributeError) as error:
        if (problem := explain(error, Schedule, Group, TaskBuilder)) is None:
            raise
        place, latest = place_of(error), schedule._builders[-1:]
        if latest and latest[0]._origin == place:
            raise latest[0]._so_far(problem) from None
        raise ScheduleError(f"{place}: {problem}") from None
    tasks: dict[str, Task] = {}
    builders, errors = schedule._builders, schedule._errors
    builders.reverse()
    while builders:  # letting go of each builder keeps the peak of memory low
        try:
            task = builders.pop()._build()
            if (first := tasks.setdefault(task.name, task)) is not task:
                raise task.error(
                    f"the task at {first.origin} has the same name; give one its own with .name()"
                )
        except ScheduleError as error:
            errors.append(str(error))
    raise_all(errors)
    return list(tasks.values())


def caller(depth: int) -> tuple[SourceLocation, str]:
    frame = sys._getframe(depth)
    return _location(frame.f_code.co_filename, frame.f_lineno), frame.f_globals.get("__name__", "")


def _command_line(line: object) -> tuple[str, tuple[str, ...], str | None]:
    """Its text, its words if it is a list, and what is wrong with it."""
    argv = tuple(map(str, line)) if isinstance(line, list | tuple) else ()
    text = line if isinstance(line, str) else shlex.join(argv)
    if text.strip() and "\0" not in text and argv[:1] != ("",):
        return text, argv, None
    return repr(line), argv, f"{quoted(line)} is not a command line; give text or a list of words"


def _folder(cwd: Path | None) -> str | None:
    if cwd is None:
        return None
    if not isinstance(cwd, str | os.PathLike) or "\0" in str(cwd):
        raise ValueError(f"cwd= takes the path of a folder, not {quoted(cwd)}")
    return os.path.expanduser(cwd)


def _variables(env: Mapping[str, object] | None) -> Mapping[str, str]:
    if env is None:
        return _NO_KEYWORDS
    if not isinstance(env, Mapping):
        raise ValueError(f'env= takes a dict such as {{"NAME": "value"}}, not {type(env).__name__}')
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"env= cannot hold {quoted(name)}; use text, with no NUL and no =")
        if value is None:  # most likely os.getenv() of a variable that is not set
            raise ValueError(f"env= gives None for {quoted(name)}; give a value, or drop it")
    return {name: str(value) for name, value in env.items()}
