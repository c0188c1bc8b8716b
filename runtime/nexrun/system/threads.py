"""Real threads, whether or not gevent has patched the standard library."""

import signal
import sys
from _queue import Empty, SimpleQueue
from collections.abc import Callable
from importlib import import_module
from typing import Any

__all__ = ["Empty", "SimpleQueue", "original", "start_thread"]


def original(module: str, name: str) -> Any:
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(import_module(module), name)


def start_thread(fn: Callable[[], object]) -> None:
    """The thread takes no signals: they must interrupt the main thread, which handles them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        original("_thread", "start_new_thread")(fn, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
