"""Errors whose message is complete: they are shown to users without a traceback."""

import importlib.util


class NexrunError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class ScheduleError(NexrunError, ValueError):
    """An error in the definition of a task or an entry."""


class Refused(NexrunError):
    """What was asked cannot be done, though nothing is wrong with the daemon or the ledger."""


class NotFound(Refused):
    """No such task or run."""


class NotRunning(NexrunError):
    """No daemon has the state folder."""


class Unavailable(NexrunError):
    """The daemon is there, but cannot do it now: it is starting or stopping, or held."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in modules):
        raise NexrunError(
            f"{purpose} needs the '{extra}' extra: install nexrun again with it, "
            f"as in pip install '.[{extra}]'"
        )
