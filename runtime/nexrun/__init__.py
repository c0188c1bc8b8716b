"""A persistent Python runtime that replaces cron. Importing it patches and starts nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

from nexrun.version import __version__

if TYPE_CHECKING:
    from nexrun import timers
    from nexrun.app import App
    from nexrun.cache import Cache
    from nexrun.client.async_client import AsyncClient
    from nexrun.client.client import Client, Entry
    from nexrun.errors import NexrunError, ScheduleError
    from nexrun.tasks.builder import Schedule
    from nexrun.tasks.work import Job
    from nexrun.timers import after, clear, tick
    from nexrun.worker.event_hooks import Event
    from nexrun.worker.run import Run, current_run

__all__ = [
    "App",
    "AsyncClient",
    "Cache",
    "Client",
    "Entry",
    "Event",
    "Job",
    "NexrunError",
    "Run",
    "Schedule",
    "ScheduleError",
    "__version__",
    "after",
    "clear",
    "current_run",
    "tick",
    "timers",
]

# Loaded on first use, so that `nexrun status` never pays for gevent.
_HOMES = {
    "App": "app",
    "AsyncClient": "client.async_client",
    "Cache": "cache",
    "Client": "client.client",
    "Entry": "client.client",
    "Event": "worker.event_hooks",
    "Job": "tasks.work",
    "NexrunError": "errors",
    "Run": "worker.run",
    "Schedule": "tasks.builder",
    "ScheduleError": "errors",
    "after": "timers",
    "clear": "timers",
    "current_run": "worker.run",
    "tick": "timers",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "timers":
            return import_module("nexrun.timers")
        if name not in _HOMES:
            raise AttributeError(f"module 'nexrun' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"nexrun.{_HOMES[name]}"), name)
        return value
