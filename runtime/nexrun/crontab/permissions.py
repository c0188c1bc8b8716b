"""Whether this process may run the tasks it has read. No line ever runs as the wrong user."""

import os
import shlex
import shutil
import stat

from nexrun.crontab.users import find_user, unix_user
from nexrun.tasks.task import Task, raise_all
from nexrun.tasks.work import Shell
from nexrun.text import quoted


def check_permissions(tasks: list[Task]) -> None:
    """Raise one ScheduleError for all unknown users, other users, and unsafe crontabs."""
    errors = []
    shells: set[str] = set()
    files: set[str] = set()
    for task in tasks:
        if not isinstance(task.work, Shell):
            continue
        if task.work.user is not None and (problem := _wrong_user(task.work.user)):
            errors.append(str(task.error(problem)))
        if not task.work.inherit and (shell := task.work.argv[0]) not in shells:
            shells.add(shell)
            if not shutil.which(shell, path=task.work.env["PATH"]):
                errors.append(f"{task.origin}: SHELL is {quoted(shell)}, which is no program here")
        if os.geteuid() == 0 and not task.work.inherit and task.origin.file not in files:
            files.add(task.origin.file)
            if problem := _open_to_others(task.origin.file):
                errors.append(f"{task.origin}: root will not run this crontab: {problem}")
    raise_all(errors)


def _wrong_user(user: str) -> str | None:
    entry = find_user(user)
    if entry is None:
        return (
            f"there is no user {user!r} on this machine; create it or, if the file has no user "
            "column, read it with --crontab, or without system=True"
        )
    if os.geteuid() not in (0, entry.pw_uid):
        return (
            f"it must run as {user!r}, but nexrun runs as {unix_user(None).name!r}; "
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
        sanitize = stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) and mode & stat.S_ISVTX)
        if mode & (stat.S_IWGRP | stat.S_IWOTH) and not sanitize:
            return f"others can write to {path}; run: chmod go-w {shlex.quote(path)}"
    return None
