"""A crontab's user column: who is meant, and whether a line has such a column at all."""

import os
import pwd
import re
import shutil
from typing import NamedTuple

from nexrun.tasks.naming import without_passwords
from nexrun.text import quoted

_USER = re.compile(r"\w[\w.@-]{0,255}\$?", re.ASCII)
_SHELL_WORDS = frozenset(
    ("bash", "cd", "command", "echo", "env", "exec", "for", "if", "sh", "sleep", "source", "test")
)
_START_OF_COMMAND = re.compile(r"(if|\[|cd) |test -[defrx] /|command -v ")


class UnixUser(NamedTuple):
    name: str
    home: str


def find_user(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def unix_user(user: str | None) -> UnixUser:
    """That user's account, or ours. One that is unknown here can still be listed."""
    if user is not None:
        entry = find_user(user)
        return UnixUser(user, entry.pw_dir if entry else "/")
    try:
        entry = pwd.getpwuid(os.geteuid())
    except KeyError:  # containers often run under a number that has no account
        return UnixUser(str(os.geteuid()), os.environ.get("HOME", "/"))
    return UnixUser(entry.pw_name, entry.pw_dir)


def split_user(text: str) -> tuple[str, str]:
    """The user and the command of a system crontab's line."""
    user, command = _first_word(text)
    if (
        command
        and re.fullmatch(r"\w+(:\w+|(:\w+)?/\w+)", user)
        and find_user(re.split("[:/]", user)[0])
    ):
        raise ValueError(f"{quoted(user)} names a group or a login class; give only the user")
    if not command or user in _SHELL_WORDS or not _USER.fullmatch(user):
        raise ValueError(
            f"the schedule must be followed by a user and a command, not {_shown(user, command)}; "
            "if the file has no user column, read it with --crontab, or without system=True"
        )
    return user, command


def refuse_user_column(text: str, path: str) -> None:
    """Catch a system crontab's line in a plain one, where the user would be run as a program."""
    word, rest = _first_word(text)
    if not rest or word in _SHELL_WORDS or not _USER.fullmatch(word):
        return
    # "mail" is an account almost everywhere, and a program that is often not installed.
    account = word != "mail" and rest[0] not in "-<>|&;" and find_user(word)
    if (account or _START_OF_COMMAND.match(rest)) and not shutil.which(word, path=path):
        raise ValueError(
            f"the command starts with {quoted(word)}, which looks like a user column and is no "
            "program in its PATH; read the file with --system-crontab or system=True, "
            "or give the program's full path"
        )


def _first_word(text: str) -> tuple[str, str]:
    word, *rest = text.split(None, 1)
    return word, "".join(rest)


def _shown(user: str, command: str) -> str:
    word = quoted(without_passwords(user))
    return f"the user {word}" if command else f"only {word}"
