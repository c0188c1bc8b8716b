"""Loading the user's app: patch first, import, and check."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import TYPE_CHECKING

from nexrun.app_location import AppLocation
from nexrun.errors import NexrunError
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


def patch() -> None:
    from gevent import monkey

    if not monkey.is_module_patched("socket"):
        if "ssl" in sys.modules:
            raise NexrunError(
                "ssl was imported before gevent could patch it, probably by a sitecustomize or "
                ".pth file; HTTPS would fail in jobs, so remove that import"
            )
        monkey.patch_all()


def load(
    target: AppLocation | None, state: StateFolder, crontabs: Crontabs = (), to_serve: bool = False
) -> "Registry":
    """Timers that the app sets stay frozen until the daemon starts; elsewhere they are dropped."""
    patch()
    from nexrun import timers
    from nexrun.registry import Registry

    timers.registry.freeze()
    StateFolder.chosen = state
    try:
        app = Registry() if target is None else _app_in(_import(target), target)
    except NexrunError:
        raise
    except (Exception, SystemExit) as error:
        raise LoadFailed(target, error) from None

    def add_crontabs(schedule: "Schedule") -> None:
        for path, system in crontabs:
            schedule.crontab(path, system)

    if crontabs:
        app.schedule(add_crontabs)
    app.check_commands(app.tasks.values())
    if not to_serve:
        timers.clear_all()
        timers.registry.thaw()
    return app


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


def _app_in(module: ModuleType, target: AppLocation) -> "Registry":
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
