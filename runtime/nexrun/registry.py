"""What an app declares: its settings, tasks, commands and hooks."""

import inspect
import json
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Protocol

import click

from nexrun.cache import Cache
from nexrun.command_names import COMMANDS
from nexrun.config import (
    Limits,
    changed_variables,
    own_variables,
    parse_app_name,
    parse_count,
    parse_size,
    setting,
)
from nexrun.errors import NexrunError, ScheduleError
from nexrun.system.state import StateFolder
from nexrun.system.state_location import ambient_folder
from nexrun.tasks.builder import Schedule, caller, collect
from nexrun.tasks.click_arguments import usage_error
from nexrun.tasks.options import parse_http_url
from nexrun.tasks.pipelines import link, parents_of
from nexrun.tasks.signatures import check_callable, signature_error
from nexrun.tasks.task import Task
from nexrun.tasks.usage_errors import checked_definer
from nexrun.tasks.work import Command
from nexrun.text import did_you_mean, plural, quoted
from nexrun.triggers.trigger import OnDemand
from nexrun.triggers.zones import parse_zone

if TYPE_CHECKING:
    from nexrun.worker.event_hooks import Event
    from nexrun.worker.run import Run

Definer = Callable[[Schedule], object]

_SETTINGS = {"name", "timezone", "alerts", "heartbeat", "cache_size", *Limits._fields}
_FORGOTTEN: Any = None  # lets `@app.schedule()` get as far as a clear message


class TaskSink(Protocol):
    """The running worker, to which changes apply at once."""

    def add(self, tasks: Sequence[Task]) -> None: ...
    def remove(self, name: str) -> None: ...


class Registry:
    def __init__(
        self,
        *,
        name: str | None = None,
        timezone: str | tzinfo | None = None,
        alerts: Iterable[str] | str | None = None,
        heartbeat: str | None = None,
        max_runs: int | None = None,
        max_processes: int | None = None,
        max_copies: int | None = None,
        cache_size: int | str | None = None,
        ledger_size: int | str | None = None,
    ) -> None:
        """Each setting that is left out is read from its NEXRUN_* variable."""
        given = {name for name, value in locals().items() if value is not None}
        self._variables = own_variables()
        self._from_variables = {f"NEXRUN_{name.upper()}" for name in _SETTINGS - given}
        try:
            self.timezone: tzinfo | None = setting("timezone", timezone, parse_zone, None)
        except NexrunError as error:
            raise ScheduleError(str(error)) from None
        self.name: str = setting("name", name, parse_app_name, "")
        self.alerts: list[str] = setting("alerts", alerts, _urls, [])
        self.heartbeat: str | None = setting("heartbeat", heartbeat, parse_http_url, None)
        usual = Limits()
        self.limits = Limits(
            setting("max_runs", max_runs, parse_count, usual.max_runs),
            setting("max_processes", max_processes, parse_count, usual.max_processes),
            setting("max_copies", max_copies, parse_count, usual.max_copies),
            setting("ledger_size", ledger_size, parse_size, usual.ledger_size),
        )
        self.state: StateFolder | None = ambient_folder()
        self.cache = Cache(
            lambda: self.state, setting("cache_size", cache_size, parse_size, 64 << 20)
        )
        self.tasks: dict[str, Task] = {}
        self.commands: dict[str, click.Command] = {"cache:clear": self._cache_clear()}
        self.in_daemon: set[str] = set()
        self.start_hooks: list[Callable[[], object]] = []
        self.stop_hooks: list[Callable[[], object]] = []
        self.event_hooks: list[Callable[[Event], object]] = []
        self.run_wrappers: list[Callable[[Run], Iterator[object]]] = []
        self.sink: TaskSink | None = None
        self._declared: set[str] = set()
        self._followers: dict[str, None] = {}  # every name that one has had

    def schedule(self, define: Definer = _FORGOTTEN) -> Definer:
        """Hand `define` a Schedule. In a running daemon, its tasks replace those of their names."""
        tasks = collect(checked_definer(define, caller(2)[0]), self.timezone)
        self._followers.update({task.name: None for task in tasks if parents_of(task)})
        if self.sink is not None:
            self._check_commands(tasks)
            new = {task.name: task for task in tasks}
            tasks = list((new | link(ChainMap(new, self.tasks), self._followers)).values())
            self.sink.add(tasks)
        elif twin := next((task for task in tasks if task.name in self.tasks), None):
            raise twin.error(
                f"the task at {self.tasks[twin.name].origin} has the same name; "
                "tell them apart with .name()"
            )
        self.tasks.update({task.name: task for task in tasks})
        return define

    def unschedule(self, name: str) -> bool:
        """Remove a task, and say whether there was one. Its runs go on to their end."""
        for follower in filter(None, map(self.tasks.get, self._followers)):
            if name in parents_of(follower):
                raise follower.error(f"it follows {name!r}; unschedule it first")
        if self.sink is not None:
            self.sink.remove(name)
        return self.tasks.pop(name, None) is not None

    def command(
        self, name: str, *, in_daemon: bool = False, **options: Any
    ) -> Callable[[Callable[..., object]], click.Command]:
        """Register a function, or a finished click command, as `nexrun NAME`."""
        if not isinstance(name, str) or not name or name[0] == "-" or len(name.split()) != 1:
            raise NexrunError(
                f'a command needs a one-word name, such as "db:seed", not {quoted(name)}'
            )
        if name in COMMANDS or name in self._declared:
            owner = "nexrun itself" if name in COMMANDS else "another of the app's commands"
            raise NexrunError(f"the command name {name!r} is taken by {owner}; choose another")

        def register(fn: Callable[..., object]) -> click.Command:
            made = fn if isinstance(fn, click.Command) else click.command(name, **options)(fn)
            self.commands[name] = made
            self._declared.add(name)
            if in_daemon:
                self.in_daemon.add(name)
            return made

        return register

    def on_start[F: Callable[..., object]](self, fn: F) -> F:
        """Call `fn` in each new worker, before its tasks are scheduled."""
        self.start_hooks.append(_hook(fn, 0, "@app.on_start"))
        return fn

    def on_stop[F: Callable[..., object]](self, fn: F) -> F:
        """Call `fn` when a worker's last run has ended."""
        self.stop_hooks.append(_hook(fn, 0, "@app.on_stop"))
        return fn

    def on_event[F: Callable[..., object]](self, fn: F) -> F:
        """Call `fn(event)` for each event, in order, apart from the runs."""
        self.event_hooks.append(_hook(fn, 1, "@app.on_event"))
        return fn

    def around_run[Wrapper: Callable[["Run"], Iterator[object]]](self, fn: Wrapper) -> Wrapper:
        """Wrap each attempt of a Python task in `fn(run)`, a generator that yields once."""
        is_generator: bool = inspect.isgeneratorfunction(fn)
        if not is_generator or signature_error(fn, 1):
            raise NexrunError(
                "@app.around_run takes a plain def with one parameter, the run, "
                "and a yield where the attempt is to happen"
            )
        self.run_wrappers.append(fn)
        return fn

    def late_variables(self) -> list[str]:
        """Those that it has read, and that have been changed since."""
        return [name for name in changed_variables(self._variables) if name in self._from_variables]

    def finish_loading(self) -> None:
        """A task may stand above its command, or above a task that it follows."""
        self._check_commands(self.tasks.values())
        self.tasks.update(link(self.tasks, self._followers))

    def _check_commands(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if isinstance(task.work, Command):
                name, argv = task.work.argv[0], task.work.argv
                if name not in self.commands:
                    hint = did_you_mean(name, self.commands) or " Define it with @app.command."
                    raise task.error(f"the app has no command {quoted(name)}.{hint}")
                complete = not isinstance(task.trigger, OnDemand)
                if problem := usage_error(self.commands[name], argv, complete):
                    raise task.error(f"{problem} (see nexrun {name} --help)")

    def _cache_clear(self) -> click.Command:
        @click.command("cache:clear")
        @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        def cache_clear(as_json: bool) -> None:
            """Empty the app's cache."""
            count = self.cache.clear()
            if as_json:
                report = {"cleared": count, "state_dir": self.state and str(self.state)}
                click.echo(json.dumps(report, indent=2))
            else:
                entries = plural(count, "entry", "entries")
                click.echo(f"Cleared {entries} from the cache in {self.state or 'memory'}")

        return cache_clear


def _urls(given: Iterable[str] | str) -> list[str]:
    return given.split() if isinstance(given, str) else [str(url).strip() for url in given]


def _hook[F: Callable[..., object]](fn: F, count: int, what: str) -> F:
    try:
        check_callable(fn)
    except ValueError as error:
        raise NexrunError(f"{what}: {error}") from None
    if problem := signature_error(fn, count):
        raise NexrunError(f"{what} calls its function with {plural(count, 'argument')} ({problem})")
    return fn
