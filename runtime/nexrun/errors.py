"""Errors whose message is complete: they are shown to users without a traceback."""

import importlib.util


class NexrunError(Exception):
    """Something that the user can mend. The message names the cause and the mend."""


class ScheduleError(NexrunError, ValueError):
    """A mistake in the definition of a task."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in modules):
        raise NexrunError(
            f"{purpose} needs the '{extra}' extra: install nexrun again with it, "
            f"as in pip install '.[{extra}]'"
        )
