"""Crontab files as shell tasks. Reading never depends on our rights: permissions.py has those."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, tzinfo
from typing import NamedTuple

from nexrun.crontab.dialects import check_command, check_schedule
from nexrun.crontab.host import boot, crontab_files
from nexrun.crontab.syntax import (
    parse_addresses,
    split_flags,
    split_input,
    split_schedule,
    split_variable,
)
from nexrun.crontab.users import refuse_user_column, split_user, unix_user
from nexrun.tasks.frequencies import cron_frequency
from nexrun.tasks.naming import name_of_text, without_passwords
from nexrun.tasks.task import SourceLocation, raise_all
from nexrun.tasks.work import Mail, Shell
from nexrun.text import printable, quoted, redact, shorten, storable
from nexrun.triggers.timing import Frequency, Timing, resolve
from nexrun.triggers.trigger import AtStart
from nexrun.triggers.zones import parse_zone

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_LINE_LEN = 30_000  # even in four-byte characters, it fits Linux's 128 KiB for one argument
# That of Debian's cron, and then what Ubuntu's inherits.
_PATH = "/usr/bin:/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin:/snap/bin"
_DEFAULTS = {"SHELL": "/bin/sh", "PATH": _PATH}
_TIMING_VARIABLES = {"RANDOM_DELAY": ("spread", "minutes"), "CRON_WITHIN": ("catch_up", "seconds")}


class CrontabEntry(NamedTuple):
    name: str
    work: Shell
    origin: SourceLocation
    frequency: Frequency
    zone: tzinfo | None
    schedule: str
    options: dict[str, str]
    """Methods of the task's builder, each with its argument."""


def read_crontabs(path: str, system: bool) -> list[CrontabEntry]:
    """The lines of a crontab, or of a folder of them. Every bad line is reported at once."""
    lines, errors = [], []
    for file in crontab_files(os.path.abspath(os.path.expanduser(path))):
        reader = _Reader(system)
        try:
            texts = _text_lines(file)
        except ValueError as error:
            errors.append(printable(f"{file}: {error}"))
            continue
        for number, text in enumerate(texts, 1):
            try:
                if line := reader.read(text, SourceLocation(file, number)):
                    lines.append(line)
            except ValueError as error:
                is_continued = number > 1 and texts[number - 2].endswith("\\")
                cause = (
                    "a line cannot be continued with \\; join the two" if is_continued else error
                )
                errors.append(printable(f"{file}:{number}: {cause}"))
    raise_all(errors)
    return _with_distinct_names(lines)


def _text_lines(file: str) -> list[str]:
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"the crontab cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"a crontab may hold at most {MAX_FILE_BYTES >> 20} MiB; split it")
    if b"\0" in data:
        raise ValueError("it holds NUL bytes, so it is UTF-16 or not text; save it as UTF-8")
    # As under cron, bytes that are not UTF-8 reach the command unchanged.
    text = data.decode("utf-8-sig", "surrogateescape")
    return [line.lstrip().rstrip(" \t\r") for line in text.split("\n" if "\n" in text else "\r")]


class _Reader:
    """Reads one file from the top: a variable holds for the lines below it."""

    def __init__(self, system: bool) -> None:
        self._system = system
        self._variables = dict(_DEFAULTS)
        self._addresses: dict[str, str] = {}
        self._zone: tzinfo | None = None
        self._options: dict[str, str] = {}

    def read(self, text: str, origin: SourceLocation) -> CrontabEntry | None:
        if not text or text.startswith("#"):
            return None
        if len(text) > MAX_LINE_LEN:
            raise ValueError(f"a line may hold {MAX_LINE_LEN:,} characters; move it into a script")
        if variable := split_variable(text):
            self._set(*variable)
            return None
        schedule, rest = split_schedule(text)
        # With a field too few, the command's start is read as one, and quoted in the error.
        shown = split_schedule(redact(without_passwords(text)))[0]
        check_schedule(shown, rest, self._variables["PATH"])
        frequency, user = _frequency(shown), None
        if rest and self._system:
            user, rest = split_user(rest)
        flags, rest = split_flags(rest)
        work = self._work(rest, user, only_failures="n" in flags)
        options = {} if frequency.untimed else dict(self._options)
        options |= {"without_overlapping": "skip"} if "s" in flags else {}
        name = name_of_text(work.argv[2])
        return CrontabEntry(name, work, origin, frequency, self._zone, schedule, options)

    def _set(self, name: str, value: str) -> None:
        if name == "CRON_TZ":
            try:
                self._zone = parse_zone(value) if value else None
            except ValueError as error:
                raise ValueError(f"CRON_TZ: {error}") from None
        elif name in ("MAILTO", "MAILFROM"):
            self._addresses[name] = parse_addresses(name, value)
        elif name in _TIMING_VARIABLES:
            method, unit = _TIMING_VARIABLES[name]
            if not re.fullmatch(r"[0-9]{0,9}", value):
                raise ValueError(f"{name} must be a whole number of {unit}, not {quoted(value)}")
            self._options.pop(method, None)
            self._options |= {method: f"{value} {unit}"} if value.strip("0") else {}
        elif name == "CONTENT_TYPE" and not (value.isascii() and value.isprintable()):
            raise ValueError("CONTENT_TYPE must be plain ASCII, such as text/html; charset=utf-8")
        elif name == "PATH":
            value = re.sub(r"\$PATH\b|\$\{PATH\}", lambda _: self._variables[name], value)
            if len(value) > MAX_LINE_LEN:
                raise ValueError(f"PATH may hold {MAX_LINE_LEN:,} characters")
        elif name in ("SHELL", "HOME") and not value:
            raise ValueError(f"{name} is empty; give it a path, or drop the line")
        self._variables[name] = value

    def _work(self, text: str, user: str | None, only_failures: bool) -> Shell:
        command, stdin = split_input(text)
        if not command.strip():
            raise ValueError("the command is missing; write one after the schedule")
        check_command(command, stdin)
        if not self._system:
            refuse_user_column(command, self._variables["PATH"])
        owner, home = unix_user(user)
        env = {"HOME": home, **self._variables, "LOGNAME": owner}
        # Many system accounts have no home folder, and cron runs their lines all the same.
        homeless = "HOME" not in self._variables and not os.path.isdir(home)
        return Shell(
            argv=(env["SHELL"], "-c", command),
            cwd="/" if homeless else env["HOME"],
            env=env,
            inherit=False,
            stdin=stdin.encode(errors="surrogateescape"),
            user=user,
            mail=self._mail(owner, command, only_failures),
        )

    def _mail(self, owner: str, command: str, only_failures: bool) -> Mail | None:
        to = self._addresses.get("MAILTO", owner)
        if not to:
            return None
        host = os.uname().nodename.partition(".")[0]
        shown = shorten(printable(storable(without_passwords(command))), 200)
        sender = self._addresses.get("MAILFROM") or owner
        subject, asked = f"Cron <{owner}@{host}> {shown}", "MAILTO" in self._addresses
        return Mail(to, sender, subject, asked, only_failures)


def _frequency(schedule: str) -> Frequency:
    if schedule.lower() == "@reboot":
        return Frequency("at_start", "Once for each boot", untimed=AtStart(boot=boot()))
    frequency = cron_frequency("* * * * *" if schedule.lower() == "@every_minute" else schedule)
    resolve(Timing(frequency, UTC))  # so that 30 February is reported with the other bad lines
    return frequency


def _with_distinct_names(lines: list[CrontabEntry]) -> list[CrontabEntry]:
    """Tell lines of one command apart by what they say, and never by where they stand."""
    details: dict[SourceLocation, list[str]] = defaultdict(list)

    def alike() -> Iterator[list[CrontabEntry]]:
        groups = defaultdict(list)
        for line in lines:
            groups[line.name, *details[line.origin]].append(line)
        return (group for group in groups.values() if len(group) > 1)

    def add(detail: Callable[[CrontabEntry], str], always: bool = False) -> None:
        for group in alike():
            if always or len(set(map(detail, group))) > 1:
                for line in group:
                    details[line.origin].append(detail(line))

    add(lambda line: shorten(line.schedule, 40), always=True)
    add(lambda line: f"as {line.work.user}")
    add(lambda line: f"in {os.path.basename(line.origin.file)}")
    for group in alike():
        group.sort(key=_content)
        for number, line in enumerate(group[1:], 2):
            details[line.origin].append(f"#{number}")
    return [
        line._replace(name=f"{line.name} ({', '.join(more)})")
        if (more := details[line.origin])
        else line
        for line in lines
    ]


def _content(line: CrontabEntry) -> tuple[object, ...]:
    return line.schedule, line.work.argv, line.work.stdin, sorted(line.work.env.items())
