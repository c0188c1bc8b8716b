"""Loading the user's app: import it, and check it."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import TYPE_CHECKING

from nexrun.app_location import AppLocation, locate
from nexrun.config import changed_variables, own_variables
from nexrun.errors import NexrunError
from nexrun.system.patching import patch
from nexrun.system.state import StateFolder
from nexrun.system.tracebacks import full_text, summary
from nexrun.text import join_words

if TYPE_CHECKING:
    from nexrun.registry import Registry
    from nexrun.tasks.builder import Schedule

Crontabs = Sequence[tuple[str, bool]]
"""Paths, each with whether it has a user column."""


class AppError(NexrunError):
    """The user's code raised. The message holds its traceback."""


class LoadFailed(AppError):
    """`reason` is one line, for where a traceback would be cut before its point."""

    def __init__(self, target: AppLocation | None, error: BaseException) -> None:
        super().__init__(f"the app {target} failed to load:\n{full_text(error)}")
        self.reason = f"the app failed to load: {summary(error)}"


def load(
    target: AppLocation | None,
    state: StateFolder,
    crontabs: Crontabs = (),
    chosen: Sequence[str] = (),
    to_serve: bool = False,
) -> Registry:
    """Under gevent. `chosen` names the variables over which an option has won."""
    patch()
    from nexrun.worker import fork_safety
    from nexrun.worker.hold_warnings import watching_the_load
    from nexrun.worker.libraries.multiprocessing import make_multiprocessing_cooperate

    make_multiprocessing_cooperate()
    before = fork_safety.threads_and_connections()
    with watching_the_load():
        app = load_plain(target, state, crontabs, chosen, to_serve)
    if task := next((task for task in app.tasks.values() if task.policy.preload), None):
        app.cache.close()
        if problem := fork_safety.problem_since(before):
            raise task.error(problem)
    return app


def load_plain(
    target: AppLocation | None,
    state: StateFolder,
    crontabs: Crontabs = (),
    chosen: Sequence[str] = (),
    to_serve: bool = False,
) -> Registry:
    """Timers that the app sets stay frozen until the daemon starts; elsewhere they are dropped."""
    from nexrun import timers
    from nexrun.registry import Registry

    timers.registry.freeze()
    StateFolder.chosen, variables = state, own_variables()
    try:
        app = Registry() if target is None else _app_in(_import(target), target)
    except NexrunError:
        raise
    except (Exception, SystemExit) as error:
        raise LoadFailed(target, error) from None
    changed = [name for name in changed_variables(variables) if name not in chosen]
    _refuse_late_variables(app, changed, target, state, crontabs)

    def add_crontabs(schedule: Schedule) -> None:
        for path, system in crontabs:
            schedule.crontab(path, system)

    if crontabs:
        app.schedule(add_crontabs)
    app.finish_loading()
    if not to_serve:
        timers.clear_all()
        timers.registry.thaw()
    return app


def _refuse_late_variables(
    app: Registry,
    changed: list[str],
    target: AppLocation | None,
    state: StateFolder,
    crontabs: Crontabs,
) -> None:
    """The app may set nexrun's variables, as from a .env file, but not once they have been used."""
    if late := app.late_variables():
        raise NexrunError(
            f"{join_words(late)} was set after App() had read it, so it would not apply; "
            "set it, or call load_dotenv(), above App()"
        )
    for name in changed:
        value = os.environ.get(name)
        if value and (
            (name == "NEXRUN_STATE_DIR" and StateFolder(value).path != state.path)
            or (name == "NEXRUN_APP" and not _is_the_same_app(value, target))
            or (name in ("NEXRUN_CRONTAB", "NEXRUN_SYSTEM_CRONTAB") and not crontabs)
        ):
            raise NexrunError(
                f"the app sets {name} as it loads, which is too late to apply; "
                "set it in the environment in which nexrun is started, or give it as an option"
            )


def _is_the_same_app(given: str, target: AppLocation | None) -> bool:
    try:
        other = locate(given)
    except NexrunError:
        return False
    return other is not None and target is not None and other.file == target.file


def _import(target: AppLocation) -> ModuleType:
    if target.folder not in sys.path:
        sys.path.insert(0, target.folder)
    if not os.path.isabs(target.source):
        try:
            return importlib.import_module(target.source)
        except ModuleNotFoundError as error:
            if not f"{target.source}.".startswith(f"{error.name}."):
                raise
            raise NexrunError(
                f"there is no module {target.source!r} in {target.folder} or on Python's path; "
                "give --app a module or a file"
            ) from None
    name = os.path.basename(target.source).removesuffix(".py")
    spec = spec_from_file_location(name, target.source)
    if spec is None:
        raise NexrunError(f"the app file {target.source} must end in .py")
    if name in sys.modules or name in sys.stdlib_module_names:
        raise NexrunError(f"{target.source} would hide Python's module {name!r}; rename the file")
    module = sys.modules[name] = module_from_spec(spec)
    with open(target.source, "rb") as file:
        # Cached bytecode can miss an edit made within the same second.
        code = compile(file.read(), target.source, "exec", dont_inherit=True)
    exec(code, module.__dict__)
    return module


def _app_in(module: ModuleType, target: AppLocation) -> Registry:
    from nexrun.registry import Registry

    apps = {name: value for name, value in vars(module).items() if isinstance(value, Registry)}
    if (name := target.name or "app") in apps:
        return apps[name]
    if len(apps) == 1 and not target.name:
        return apps.popitem()[1]
    hint = (
        f"name one of {join_words(apps, 'or')}, as in --app FILE:NAME"
        if apps
        else "add app = App()"
    )
    raise NexrunError(f"{target.source} has no nexrun App called {name!r}; {hint}")
