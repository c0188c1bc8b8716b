"""What `serve` was asked to do."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nexrun.config import parse_size, setting
from nexrun.system.logs import LEVELS, LogSettings, parse_level, wants_json
from nexrun.text import quoted
from nexrun.triggers.durations import parse_timeout

STOP_MARGIN_SECONDS = 25.0
"""Beyond the stop timeout: time for clean-up and `on_stop`. Then the worker is killed."""

_SWITCH = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)


class Options(NamedTuple):
    ledger: str
    http: str | None
    host: str | None
    stop_timeout: float
    max_memory: int | None
    watch: bool
    log: LogSettings

    @classmethod
    def resolve(cls, given: Mapping[str, Any], variables: Mapping[str, str]) -> Options:
        """An option wins over its variable. The app may set those as it loads."""

        def one(name: str, parse: Callable[[Any], Any], default: Any) -> Any:
            if given.get(name) is not None:
                return given[name]
            return setting(name, None, parse, default, variables)

        return cls(
            ledger=one("ledger", str, "").strip(),
            http=one("http", str, None),
            host=one("host", str, None),
            stop_timeout=one("stop_timeout", parse_timeout, 60.0),
            max_memory=one("max_memory", parse_size, None),
            watch=one("watch", _parse_switch, False),
            log=LogSettings(one("log_level", parse_level, LEVELS["info"]), wants_json(variables)),
        )

    def needing_restart(self, new: Options) -> list[str]:
        fixed = ("ledger", "http", "host")
        return [f"NEXRUN_{n.upper()}" for n in fixed if getattr(self, n) != getattr(new, n)]


def _parse_switch(text: str) -> bool:
    if (value := _SWITCH.get(text.lower())) is None:
        raise ValueError(f"{quoted(text)} is neither on nor off; write 1 or 0")
    return value
