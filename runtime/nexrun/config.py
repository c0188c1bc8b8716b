"""Settings: an argument if one is given, else a NEXRUN_* variable, else a default."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nexrun.errors import NexrunError
from nexrun.text import quoted

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])i?)?b?", re.ASCII)


class Limits(NamedTuple):
    max_runs: int = 1000
    max_processes: int = 64
    max_copies: int = 100
    ledger_size: int = 1024**3


def environment() -> str:
    return os.environ.get("NEXRUN_ENV", "").strip().lower() or "production"


def setting[T](
    name: str,
    given: object,
    parse: Callable[[Any], T],
    default: T,
    variables: Mapping[str, str] = os.environ,
) -> T:
    source = f"App({name}=)"
    if given is None:
        source = f"NEXRUN_{name.upper()}"
        if not (given := variables.get(source, "").strip()):
            return default
    try:
        return parse(given)
    except ValueError as error:
        raise NexrunError(f"{source}: {error}") from None


def own_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("NEXRUN_")}


def changed_variables(before: Mapping[str, str]) -> list[str]:
    """The NEXRUN_* variables that are no longer as `own_variables` found them."""
    return sorted({name for name, _ in before.items() ^ own_variables().items()})


def parse_app_name(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9_-]{1,50}", name := str(value).strip().lower()):
        raise ValueError(f"{quoted(value)} is not a name of up to 50 letters, digits, - and _")
    return name


def parse_count(value: object) -> int:
    if not re.fullmatch(r"0*[1-9]\d{0,8}", str(value), re.ASCII):
        raise ValueError(f"{quoted(value)} is not a whole number from 1 up")
    return int(str(value))


def parse_size(value: object) -> int:
    """Bytes. K, M, G and T are powers of 1024, as in systemd."""
    found = _SIZE.fullmatch(str(value).strip().lower())
    size = found and int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    if not size or size < 64 * 1024:
        raise ValueError(f'{quoted(value)} is not a size of 64K or more; write "512M" or "2G"')
    return size
