"""Deploys that put each release in a folder of its own, and point a `current` link at it."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

_PATH_VARIABLES = ("PATH", "PYTHONPATH", "VIRTUAL_ENV")


class Release(NamedTuple):
    link: Path
    folder: Path
    inside: Path
    """The rest of the path that was asked about."""

    @property
    def is_current(self) -> bool:
        return self.link.resolve() == self.folder

    def all(self) -> list[Path]:
        """Only in a folder called `releases` are its neighbours known to be the same app."""
        parent = self.folder.parent
        return list(parent.glob("*/")) if parent.name == "releases" else [self.folder]


def release_of(path: str) -> Release | None:
    """The release that holds this path, whether or not the link still points at it."""
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        for link in (folder.parent.parent / "current", folder.parent / "current"):
            if os.path.islink(link):
                target = Path(os.path.realpath(link))
                is_neighbour = folder.parent.name == "releases" and target.parent == folder.parent
                if target == folder or is_neighbour:
                    return Release(link, folder, real.relative_to(folder))
    return None


def through_link(path: str) -> str:
    """An absolute path, spelled so that it will lead to the next release too.

    The kernel and a virtual environment's scripts know only real folders. The link is `current`, or
    any by which the shell came to the working folder.
    """
    folder, name = (path, "") if os.path.isdir(path) else os.path.split(path)
    if (release := release_of(folder)) and release.is_current:
        return str(release.link / release.inside / name)
    typed = os.environ.get("PWD", "/")
    if Path(path).is_relative_to(real := os.path.realpath(typed)):
        return str(Path(typed, os.path.relpath(path, real)))
    return path


def pinned(file: str) -> str:
    """In the release that is current now. Its own name stays, as a `python` is itself a link."""
    return os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))


def outlive_this_release() -> None:
    """Make this process's later imports and programs independent of the release that started it."""

    def each(paths: list[str]) -> list[str]:
        return [through_link(path) if os.path.isabs(path) else path for path in paths]

    for name in os.environ.keys() & _PATH_VARIABLES:
        os.environ[name] = os.pathsep.join(each(os.environ[name].split(os.pathsep)))
    sys.executable, sys.path[:] = through_link(sys.executable), each(sys.path)
    for module in list(sys.modules.values()):
        if isinstance(paths := vars(module).get("__path__"), list):
            paths[:] = each(paths)
