"""Threads and executors in a worker: their work belongs to the run that started or submitted it."""

import sys
import threading
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import wraps
from typing import Any
from weakref import WeakSet

from greenlet import getcurrent, greenlet

from nexrun import aio
from nexrun.system.imports import when_imported
from nexrun.system.tracebacks import is_users_file
from nexrun.worker.background import Background
from nexrun.worker.run import running_run

idle_pool_threads: WeakSet[greenlet] = WeakSet()


def track_threads() -> None:
    start = threading.Thread.start

    @wraps(start)
    def start_and_track(thread: threading.Thread) -> None:
        # A daemon thread that a library starts on first use, as Sentry does, serves all runs.
        counts = not thread.daemon or is_users_file(sys._getframe(1).f_code.co_filename)
        if counts and (background := _background()) is not None:
            background.threads.add(thread)
        start(thread)

    threading.Thread.start = start_and_track  # type: ignore[assignment,method-assign]
    when_imported("concurrent.futures.thread", _track_thread_pools)
    when_imported("concurrent.futures.process", _track_process_pools)


def _background() -> Background | None:
    run = running_run()
    return run.scope.background() if run is not None and run.scope is not None else None


def _track_thread_pools() -> None:
    kind = sys.modules["concurrent.futures.thread"].ThreadPoolExecutor
    submit = kind.submit

    @wraps(submit)
    def submit_for_run(pool: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        background, context = _background(), copy_context()
        # The pool's threads start in an empty context, since they outlive their first user.
        future = Context().run(submit, pool, context.run, _call, background, fn, args, kwargs)
        return future if background is None else background.add_future(future)

    kind.submit = submit_for_run


def _call(background: Background | None, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    working = set() if background is None else background.pool_threads
    idle_pool_threads.discard(me := getcurrent())
    working.add(me)
    for hook in aio.step_hooks if running_run() else ():  # as for a coroutine, with no switch
        hook()
    try:
        return fn(*args, **kwargs)
    finally:
        working.discard(me)
        idle_pool_threads.add(me)


POOL_ENTRY = _call.__code__


def _track_process_pools() -> None:
    kind = sys.modules["concurrent.futures.process"].ProcessPoolExecutor
    make, submit = kind.__init__, kind.submit

    @wraps(make)
    def make_for_run(pool: Any, *args: Any, **kwargs: Any) -> None:
        make(pool, *args, **kwargs)
        pool._nexrun_run = running_run()

    @wraps(submit)
    def submit_for_run(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        # This starts its processes. A cut kills them only if the pool is that run's own.
        context = copy_context() if pool._nexrun_run is running_run() else Context()
        future, background = context.run(submit, pool, *args, **kwargs), _background()
        return future if background is None else background.add_future(future)

    kind.__init__, kind.submit, kind._nexrun_run = make_for_run, submit_for_run, None
