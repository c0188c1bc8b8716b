"""A persistent Python runtime that replaces cron. Importing it patches and starts nothing."""

from nexrun.version import __version__

# Lazy, so that `nexrun status` never pays for gevent.
lazy import nexrun.timers as timers
lazy from nexrun.app import App
lazy from nexrun.cache import Cache
lazy from nexrun.client.async_client import AsyncClient
lazy from nexrun.client.client import Client, Entry
lazy from nexrun.errors import NexrunError, ScheduleError
lazy from nexrun.tasks.builder import Schedule
lazy from nexrun.tasks.work import Job
lazy from nexrun.timers import after, clear, tick
lazy from nexrun.worker.event_hooks import Event
lazy from nexrun.worker.run import Run, current_run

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
