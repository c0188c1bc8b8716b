"""Where an app's state folder is, unless someone has named one."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

from nexrun.system.releases import release_of
from nexrun.system.state import LEDGER_URL, StateFolder

_NAME = ".nexrun"


def default_folder(app_file: str | None) -> str:
    if app_file is not None:
        lasting, used = _folders_of(app_file)
        return used[0] if used else lasting
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "nexrun")


def ambient_folder() -> StateFolder:
    """For an app that is being made: the folder that the CLI chose, or would choose for it."""
    if chosen := StateFolder.chosen:
        return chosen
    if path := os.environ.get("NEXRUN_STATE_DIR"):
        return StateFolder(path)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nexrun."):
        frame = frame.f_back
    file = frame and frame.f_globals.get("__file__")
    return StateFolder(default_folder(os.path.abspath(file) if file else None))


def lasting_folder(app_file: str) -> StateFolder:
    """The one that no deploy deletes."""
    return StateFolder(_folders_of(app_file)[0])


def folder_to_serve(app_file: str) -> StateFolder:
    """The app's default, which is first moved out of its release if it is in one."""
    from nexrun.system.logs import log

    lasting, used = _folders_of(app_file)
    if used and used[0] != lasting:
        (state := StateFolder(used[0])).claim()
        try:
            _move(used[0], lasting)
        except OSError as error:
            log.warning(
                f"the state folder {state} will be deleted with its release, and cannot be moved "
                f"to {lasting} ({error.strerror}); stop the daemon, and move it there"
            )
            return state
        finally:
            state.locks.release("serve")
    for other in used[1:]:
        log.warning(f"{other} has a history too, which is not used; {lasting} is")
    return StateFolder(lasting)


def _folders_of(app_file: str) -> tuple[str, list[str]]:
    """Where the app's state belongs; and the folders that have a ledger, the one to use first."""
    beside = Path(app_file).with_name(_NAME)
    release = None if os.path.islink(beside) else release_of(str(beside.parent))
    if release is None or not release.has_neighbours:
        return str(beside), []
    parts = (part.replace("-", "--") for part in release.inside.parts)
    lasting = release.link.with_name("-".join((_NAME, *parts)))
    own = release.folder / release.inside / _NAME
    others = [folder / release.inside / _NAME for folder in release.folder.parent.glob("*/")]
    distinct = {folder.resolve(): folder for folder in (*others, lasting)}.values()
    used = {folder: written for folder in distinct if (written := _last_written(folder))}

    def rank(folder: Path) -> tuple[object, ...]:
        is_served = len(used) > 1 and StateFolder(str(folder)).locks.holder("serve") is not None
        return is_served, folder == lasting, folder == own, used[folder]

    return str(lasting), list(map(str, sorted(used, key=rank, reverse=True)))


def _last_written(folder: Path) -> float:
    """0 if it has no ledger. One that is closed to us may have, so using it gives that error."""
    times = [0.0]
    for name in ("ledger.db", "ledger.db-wal", LEDGER_URL):
        try:
            times.append(os.path.getmtime(folder / name))
        except PermissionError:
            return 1
        except OSError:
            pass
    return max(times)


def _move(folder: str, to: str) -> None:
    if os.path.islink(folder):  # to a folder that the releases share
        os.symlink(os.path.realpath(folder), to)
        return
    os.rename(folder, to)
    with suppress(OSError):
        os.symlink(to, folder)  # for the processes that still have the old path
