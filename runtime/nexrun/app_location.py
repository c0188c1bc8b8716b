"""Which app is meant, and where its state is, found without importing it."""

import os
from importlib.machinery import PathFinder
from typing import NamedTuple

from nexrun.errors import NexrunError
from nexrun.system.releases import through_link
from nexrun.system.state import StateFolder
from nexrun.system.state_location import default_folder

DEFAULT = "app.py"


class AppLocation(NamedTuple):
    """`source` is an absolute file or a module. `folder` is made importable."""

    source: str
    name: str
    folder: str
    file: str | None

    def __str__(self) -> str:
        return f"{self.source}:{self.name}" if self.name else self.source

    def through_link(self) -> AppLocation:
        """So that it means whichever release is current."""
        file = self.file and through_link(self.file)
        source = file if file and self.source == self.file else self.source
        return AppLocation(source, self.name, through_link(self.folder), file)


def locate(given: str | None) -> AppLocation | None:
    """None if no app is named and the working folder has none."""
    if given is None and not os.path.isfile(DEFAULT):
        return None
    source, colon, name = (given or DEFAULT).rpartition(":")
    if not colon or not name.isidentifier():
        source, name = given or DEFAULT, ""
    if source.endswith(".py") or os.sep in source or source.startswith("."):
        file = os.path.abspath(os.path.expanduser(source))
        file = os.path.join(file, DEFAULT) if os.path.isdir(file) else file
        if not os.path.isfile(file):
            raise NexrunError(f"there is no app file {file}; `nexrun init` writes one")
        return AppLocation(file, name, os.path.dirname(file), file)
    return AppLocation(source, name, os.getcwd(), _file_of(source, os.getcwd()))


def require(target: AppLocation | None) -> AppLocation:
    if target is None:
        raise NexrunError(
            f"there is no {DEFAULT} in {os.getcwd()}; write one with `nexrun init`, "
            "or name the app with --app"
        )
    return target


def state_of(target: AppLocation | None, given: str | None) -> StateFolder:
    if given:
        return StateFolder(given)
    if target is not None and target.file is None:  # an installed module
        return StateFolder(os.path.join(default_folder(None), target.source))
    return StateFolder(default_folder(target and target.file))


def _file_of(module: str, folder: str) -> str | None:
    path, origin = [folder], None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return None
        path, origin = list(spec.submodule_search_locations or []), spec.origin
    return origin
