"""What a task does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Job(ABC):
    """A unit of work for `schedule.job()`. One instance serves all of its task's runs."""

    @abstractmethod
    def handle(self) -> object:
        """Do the work. It may be `async def`. Raising fails the run."""


class Call(NamedTuple):
    fn: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Command(NamedTuple):
    """One of the app's click commands, with its arguments."""

    argv: tuple[str, ...]


class Mail(NamedTuple):
    """Where a crontab line's output goes. `asked` tells MAILTO from cron's default."""

    to: str
    sender: str
    subject: str
    asked: bool


class Shell(NamedTuple):
    """A program. `env` adds to the daemon's environment, unless `inherit` is off."""

    argv: tuple[str, ...]
    cwd: str | None = None
    env: Mapping[str, str] = {}
    inherit: bool = True
    stdin: bytes = b""
    user: str | None = None
    mail: Mail | None = None


Work = Call | Command | Shell
