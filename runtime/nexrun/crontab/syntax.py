"""The text of one crontab line, read as Debian's cron reads it."""

import re

from nexrun.crontab.dialects import check_variable
from nexrun.text import quoted

_VARIABLE = re.compile(r"""("[^"=]+"|'[^'=]+'|[^\s="']+)\s*=\s*(.*)""")
_SHELL_VARIABLE = re.compile(r"(export|set|setenv|declare)\s+\w+")
_FLAGS = re.compile(r"(?:-[nqs]+\s+)*")
_ADDRESS = re.compile(r"\w[\w.@%!:+=/'-]*", re.ASCII)


def split_variable(line: str) -> tuple[str, str] | None:
    """The name and value, if the line sets a variable. Nothing in the value is expanded."""
    if shell := _SHELL_VARIABLE.match(line):
        raise ValueError(f"a crontab is not a script: drop {shell[1]!r}, and write NAME=value")
    if not (found := _VARIABLE.fullmatch(line)):
        return None
    name, value = found[1].strip("\"'"), found[2]
    if value.startswith(('"', "'")):
        value, closed, rest = value[1:].partition(value[0])
        if rest or not closed:  # the value may be a secret, so it is not shown
            raise ValueError(
                f"the value of {quoted(name)} must end at its closing quote; "
                "close it, and put a comment on a line of its own"
            )
    else:
        check_variable(name, value)
    return name, value


def split_schedule(line: str) -> tuple[str, str]:
    """The five fields or the @alias, and the rest of the line."""
    line = line.removeprefix("-")  # with which cronie leaves a line out of its log
    count = 1 if line.startswith("@") else 5
    parts = line.split(None, count)
    return " ".join(parts[:count]), "".join(parts[count:])


def split_input(text: str) -> tuple[str, str]:
    """The command, which ends at the first bare %, and its input, where each % ends a line."""
    for token in re.finditer(r"\\.|%", text):
        if token[0] == "%":
            text, rest = text[: token.start()], text[token.end() :]
            break
    else:
        rest = ""
    # cron takes \\ for one backslash in the command, but not in the input.
    command = re.sub(r"\\([\\%])", r"\1", text)
    stdin = re.sub(r"(?<!\\)%", "\n", rest).replace("\\%", "%")
    return command, stdin.removesuffix("\n") + "\n" if stdin else ""


def split_flags(text: str) -> tuple[str, str]:
    """The options that cronie and the BSDs take before a command, and the command."""
    flags = found[0] if (found := _FLAGS.match(text)) else ""
    if (command := text[len(flags) :]).startswith("-"):
        raise ValueError("before its command, a line takes only the options -n, -q and -s")
    return flags, command


def parse_addresses(name: str, value: str) -> str:
    """MAILTO or MAILFROM, joined by bare commas, and safe as an argument and as a header."""
    addresses = [address.strip() for address in value.split(",") if address.strip()]
    if not all(map(_ADDRESS.fullmatch, addresses)):
        raise ValueError(
            f'{name} must be plain addresses with commas between them, or "", not {quoted(value)}'
        )
    return ",".join(addresses)
