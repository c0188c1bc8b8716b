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

    @property
    def has_neighbours(self) -> bool:
        """Only in a folder called `releases` are the others known to be the same app."""
        return self.folder.parent.name == "releases"


def release_of(path: str) -> Release | None:
    """The release that holds this path, whether or not the link still points at it."""
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        for link in (folder.parent.parent / "current", folder.parent / "current"):
            if not os.path.islink(link) or not os.path.exists(folder):
                continue
            found, target = Release(link, folder, real.relative_to(folder)), link.resolve()
            # Whoever owns the link chooses the code that the next reload runs.
            is_trusted = link.lstat().st_uid in (0, os.geteuid(), folder.stat().st_uid)
            is_its = target == folder or (found.has_neighbours and target.parent == folder.parent)
            if is_trusted and is_its:
                return found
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
        if isinstance(paths := getattr(module, "__dict__", {}).get("__path__"), list):
            paths[:] = each(paths)
