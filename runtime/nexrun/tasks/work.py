"""What a task does."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from nexrun.errors import NexrunError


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
    only_failures: bool = False


class Shell(NamedTuple):
    """A program. `env` adds to the daemon's environment, unless `inherit` is off."""

    argv: tuple[str, ...]
    cwd: str | None = None
    env: Mapping[str, str] = {}
    inherit: bool = True
    stdin: bytes = b""
    user: str | None = None
    mail: Mail | None = None
    takes_words: bool = False
    """It was given as a list, so no shell would read what is added to `argv`."""


Work = Call | Command | Shell


def with_arguments[W: Work](work: W, arguments: str) -> W:
    """The work with an entry's arguments, which are JSON, after its own."""
    args, kwargs = json.loads(arguments)
    if isinstance(work, Call):
        return cast(W, Call(work.fn, (*work.args, *args), {**work.kwargs, **kwargs}))
    if kwargs:
        raise NexrunError("a command takes no kwargs; give the entry its words as args")
    if args and isinstance(work, Shell) and not work.takes_words:
        raise NexrunError("a shell would read the entry's args; give shell() a list of words")
    words = [arg if isinstance(arg, str) else json.dumps(arg) for arg in args]
    if any("\0" in word for word in words):
        raise NexrunError("a command's words cannot hold a NUL character")
    assert isinstance(work, Command | Shell)
    return cast(W, work._replace(argv=(*work.argv, *words)))
