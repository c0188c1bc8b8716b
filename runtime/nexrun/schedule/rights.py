"""Whether this process may run the tasks it has read. No line ever runs as the wrong user."""

import os
import shlex
import stat

from nexrun.schedule.crontab_users import account_of, find_user
from nexrun.schedule.task import Task, raise_all
from nexrun.schedule.work import Shell


def check_rights(tasks: list[Task]) -> None:
    """Raise one ScheduleError for all unknown users, other users, and unsafe crontabs."""
    mistakes = []
    seen: set[str] = set()
    for task in tasks:
        if not isinstance(task.work, Shell):
            continue
        if task.work.user is not None and (problem := _wrong_user(task.work.user)):
            mistakes.append(str(task.mistake(problem)))
        if os.geteuid() == 0 and not task.work.inherit and task.origin.file not in seen:
            seen.add(task.origin.file)
            if problem := _open_to_others(task.origin.file):
                mistakes.append(f"{task.origin}: root will not run this crontab: {problem}")
    raise_all(mistakes)


def _wrong_user(user: str) -> str | None:
    entry = find_user(user)
    if entry is None:
        return (
            f"there is no user {user!r} on this machine; create it or, if the file has no user "
            "column, read it with --crontab, or without system=True"
        )
    if os.geteuid() not in (0, entry.pw_uid):
        return (
            f"it must run as {user!r}, but nexrun runs as {account_of(None).name!r}; "
            "start nexrun as root or as that user"
        )
    return None


def _open_to_others(file: str) -> str | None:
    """How someone else could change the file: through itself, a link to it, or its folder."""
    real = os.path.realpath(file)
    folders = os.path.realpath(os.path.dirname(file)), os.path.dirname(real)
    for path in (real, file, *folders):
        try:
            status = os.lstat(path)
        except OSError as error:
            return f"the owner of {path} cannot be checked ({error.strerror}); use a plain file"
        if status.st_uid != 0:
            return (
                f"{path} belongs to another user; start nexrun as that user, "
                f"or run: chown -h root {shlex.quote(path)}"
            )
        # A link's own mode means nothing, and in a sticky folder only an owner replaces a file.
        mode = status.st_mode
        harmless = stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & stat.S_ISVTX)
        if mode & (stat.S_IWGRP | stat.S_IWOTH) and not harmless:
            return f"others can write to {path}; run: chmod go-w {shlex.quote(path)}"
    return None
