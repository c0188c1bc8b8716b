"""Processes that jobs start in a worker. Each has its attempt's tag, so that a cut can end it."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from nexrun.system import process_tags
from nexrun.system.file_limit import with_original_file_limit
from nexrun.system.imports import when_imported
from nexrun.worker.run import running_run

_worker_pid = 0


def tag_child_processes() -> None:
    """`subprocess`, patched by gevent, forks and then calls `execv`."""
    global _worker_pid
    _worker_pid = os.getpid()
    tags: list[int | None] = [None]
    os.register_at_fork(
        before=lambda: tags.__setitem__(0, _tag()), after_in_child=lambda: _apply(tags[0])
    )
    for name in ("execv", "execve"):
        setattr(os, name, with_original_file_limit(getattr(os, name)))
    os.supports_fd.add(os.execve)
    for name in ("system", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _tagging(with_original_file_limit(getattr(os, name))))
    when_imported("multiprocessing.process", _tag_multiprocessing)
    when_imported("multiprocessing.pool", _track_pools)


def _tag() -> int | None:
    """In a forked child it is None: there, all inherit that child's own."""
    if (run := running_run()) is None or run.scope is None or os.getpid() != _worker_pid:
        return None
    return run.scope.background().process_tag()


def _apply(tag: int | None, pid: int = 0) -> None:
    if tag is not None:
        process_tags.apply(tag, pid)


def _tagging(start: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(start)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (tag := _tag()) is None:
            return start(*args, **kwargs)
        with process_tags.applied(tag):
            return start(*args, **kwargs)

    return wrapper


def _tag_multiprocessing() -> None:
    """Its "spawn" and "forkserver" do not fork here. Their helper processes belong to no run."""
    kind = sys.modules["multiprocessing.process"].BaseProcess
    start = kind.start

    @wraps(start)
    def start_and_tag(process: Any) -> None:
        start(process)
        _apply(_tag(), process.pid)

    kind.start = start_and_tag


def _track_pools() -> None:
    """A shared one is refused: a deadline could neither end the work in it, nor wait for it."""
    pools = sys.modules["multiprocessing.pool"]
    make, check = pools.Pool.__init__, pools.Pool._check_running

    @wraps(make)
    def make_for_run(pool: Any, *args: Any, **kwargs: Any) -> None:
        pool._nexrun_run = running_run()
        make(pool, *args, **kwargs)
        if (run := running_run()) is not None and run.scope is not None:
            run.scope.background().pools.add(pool)

    def check_owner(pool: Any) -> None:
        check(pool)
        run = running_run()
        if run not in (None, pool._nexrun_run) and not isinstance(pool, pools.ThreadPool):
            raise RuntimeError(
                "runs in the worker cannot share a multiprocessing.Pool; "
                "make it inside the job, or give the task .isolated()"
            )

    pools.Pool.__init__, pools.Pool._check_running = make_for_run, check_owner
    pools.Pool._nexrun_run = None
