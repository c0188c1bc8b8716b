"""Lines that other crons read otherwise, or that cannot mean what Debian's cron makes of them.

Each check raises with the cause and what to write. Without them, such a line would load, and then
run at the wrong times or fail each time.
"""

import re
import shutil
import unicodedata
from contextlib import suppress

from nexrun.crontab.users import find_user
from nexrun.text import quoted
from nexrun.triggers.cron import ALIASES, parse_cron

_DAY = "(?:sun|mon|tue|wed|thu|fri|sat)"
_NUMERIC_FIELD = r"[\d*?][\d*?,/#~L-]*"
_FIELD = re.compile(rf"{_NUMERIC_FIELD}|{_DAY}(?:[,/#-](?:{_DAY}|\d))*L?", re.I)
_ALIAS = "|".join(("@reboot", *ALIASES))
_LINE_IN_A_VALUE = re.compile(rf"\S+\s+(?:{_ALIAS}|(?=.*\*)(?:{_NUMERIC_FIELD}\s+){{4}}\S+)\s+\S")
_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#.*""")
_INVISIBLE = re.compile(r"[\xa0\u2007\u202f\u200b\u2060\ufeff]")
_DATE_FORMAT_BEGUN = re.compile(r"""\bdate\b[^|;&)`]{0,200}?\s\+[^|;&)`]{0,200}$""")
# What follows a % when that begins a format or an escape in a URL; or is plainly more command.
_NOT_INPUT = re.compile(
    r"(?![IA] \w|(?i:[yn]\n)+$)[-_^]?[A-Za-z](?![A-Za-z])|\{|\d[\dA-Fa-f]|[A-F]{2}(?![A-Za-z])"
    r"| -|.*(?:&&|>>|2>|> ?/)"
)


def check_schedule(schedule: str, rest: str, path: str) -> None:
    """`rest` is what follows five fields or an alias, and `path` the line's PATH."""
    if schedule.startswith("@"):
        _check_alias(schedule.lower(), rest)
        return
    fields, words = schedule.split(), rest.split(None, 2)
    if any(field.endswith(",") for field in fields) or rest.startswith(","):
        raise ValueError("a list has a space beside its comma; remove the space")
    if len(fields) == 5 and fields[4].startswith(("/", "./", "~/", "$")):
        raise ValueError(
            "the command begins where the day of the week should be; give 5 time fields"
        )
    is_schedule = all(_FIELD.fullmatch(field) for field in fields[:2])
    while is_schedule and len(fields) < 7 and words and _FIELD.fullmatch(words[0]):
        if words[0].isalpha() and (find_user(words[0]) or shutil.which(words[0], path=path)):
            break
        fields.append(words.pop(0))
    if len(fields) > 5:
        raise ValueError(f"the line has {len(fields)} time fields, not 5; {_equivalent(fields)}")
    for place, field in enumerate(fields):
        # In a day field, a lone "?" is "*", as for supercronic.
        if re.fullmatch(r"\d*~\d*(/\d+)?|\?.+", field) or (field == "?" and place not in (2, 4)):
            raise ValueError(
                f"{quoted(field)} asks for a random time, which would move at each reload; "
                "write a fixed one, and RANDOM_DELAY=MINUTES above it to spread the runs"
            )
    for field, unit, size in zip(fields, ("minute", "hour"), (60, 24), strict=False):
        if (step := re.fullmatch(r"\*/(\d{1,9})", field, re.ASCII)) and int(step[1]) > size:
            raise ValueError(
                f"{quoted(field)} only matches {unit} 0, since a step starts again after {size} "
                f'{unit}s; write 0, or in an app .every("{step[1]}{unit[0]}")'
            )


def check_command(command: str, stdin: str) -> None:
    """`stdin` is what followed a bare %."""
    unquoted = _QUOTED_OR_COMMENT.sub("", command)
    if found := _INVISIBLE.search(unquoted):
        name = unicodedata.name(found[0]).lower()
        raise ValueError(
            f"the command has a {name} (U+{ord(found[0]):04X}), at which a shell does not split "
            "words; type a plain space, or put quotes around it"
        )
    is_open = any(mark in unquoted for mark in "'\"") or unquoted.count("`") % 2
    if stdin and (
        is_open
        or unquoted.count("(") > unquoted.count(")")
        or unquoted.count("${") > unquoted.count("}")
        or _DATE_FORMAT_BEGUN.search(unquoted)
        or (_NOT_INPUT.match(stdin) and not re.search(r"(?<!\S)#", command))
    ):
        raise ValueError(
            "a bare % ends the command, here in the middle; write each % as \\% "
            "(BusyBox and supercronic do not need that), or give input through a pipe"
        )


def check_variable(name: str, value: str) -> None:
    if _LINE_IN_A_VALUE.match(value):
        raise ValueError(
            f"the whole line would only set {quoted(name)}; put the schedule and its command on "
            "the next line or, if this is all one value, put quotes around it"
        )


def _check_alias(alias: str, rest: str) -> None:
    if alias == "@every":
        span = found[0] if (found := re.match(r"[\dhms.]{2,20}(?!\S)", rest)) else "5m"
    elif found := re.fullmatch(r"@(\d{1,9})|@every_second", alias):
        span = f"{found[1] or 1}s"
    elif re.match(r"\d\d?:\d\d\s|(?:[\d*][\d*,/-]*\s+){2}", rest):
        raise ValueError(
            f"{quoted(alias)} is a whole schedule; give it, or five time fields, not both"
        )
    else:
        return
    count, unit = span[:-1], span[-1]
    size, line = {"m": (60, "*/{} * * * *"), "h": (24, "0 */{} * * *")}.get(unit, (0, ""))
    fits = size and count.isdecimal() and int(count) and size % int(count) == 0
    five = f"write {line.format(count)}, or " * bool(fits)
    raise ValueError(
        f'a crontab has no intervals such as {alias}; {five}use .every("{span}") in an app'
    )


def _equivalent(fields: list[str]) -> str:
    """supercronic's sixth field is a year. With seven, or in Quartz and Spring, seconds lead."""
    second, five = fields[0], " ".join(fields[1:6])
    if second.isdecimal():
        by_seconds = f"write {five}"
    else:
        step = second.partition("/")[2] or (1 if second == "*" else "N")
        by_seconds = f'use .every("{step}s") in an app'
    if len(fields) == 7:
        return f"it has seconds first and a year last, so {by_seconds}"
    readings = {
        f"if the last is a year, write {' '.join(fields[:5])}": (
            re.match(r"\*|\d{4}", fields[5]) and _parses(fields[:5])
        ),
        f"if the first is seconds, {by_seconds}": _parses(fields[1:]),
    }
    return "; ".join(text for text, fits in readings.items() if fits) or "remove one"


def _parses(fields: list[str]) -> bool:
    with suppress(ValueError):
        return bool(parse_cron(" ".join(fields)))
    return False
