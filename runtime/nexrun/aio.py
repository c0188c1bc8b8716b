"""`async def` under gevent: one asyncio loop, shared by all, in a greenlet of its own."""

import os
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import copy_context
from functools import cache
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from greenlet import getcurrent, greenlet, settrace

from nexrun.system.logs import log
from nexrun.system.tracebacks import stack_text

if TYPE_CHECKING:
    import asyncio

runner: greenlet | None = None
"""The loop's greenlet, once there is one."""

step_hooks: list[Callable[[], object]] = []
"""Called in a coroutine's context before each of its steps."""

poll_hooks: list[Callable[[], object]] = []
"""Called whenever the loop has gone through all that was ready."""
polling = False
"""If its greenlet waits and this is false, a coroutine has made a blocking call."""
waiting: set[greenlet] = set()
"""The greenlets that are in `wait`."""
wrappers: list[Callable[[Awaitable[Any]], Awaitable[Any]]] = []
abandoned: list[object] = []

_MAX_CANCELLATIONS = 2
_plain = False


def use_plain_asyncio() -> None:
    """For a process that gevent has not patched: each wait is an `asyncio.run`."""
    global _plain
    _plain = True


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`, and await it if it is `async def`."""
    result = fn(*args, **kwargs)
    return wait(result) if isawaitable(result) else result


def wait(awaitable: Awaitable[Any]) -> Any:
    """Await it in the caller's context. What is thrown into the caller cancels it first."""
    if _plain:
        import asyncio

        return asyncio.run(_awaited(awaitable))
    for wrapper in wrappers:
        awaitable = wrapper(awaitable)
    waiting.add(me := getcurrent())
    try:
        return _wait_in_shared_loop(awaitable)
    finally:
        waiting.discard(me)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _wait_in_shared_loop(awaitable: Awaitable[Any]) -> Any:
    from gevent.event import Event

    loop, steps, done = _loop(), _Steps(awaitable), Event()
    task = loop.create_task(steps, context=copy_context())
    task.add_done_callback(lambda _: done.set())
    loop.call_soon_threadsafe(lambda: None)  # wakes the loop
    thrown: list[BaseException] = []
    taken = 0  # its steps before the first throw
    while not done.is_set():
        try:
            done.wait()
        except BaseException as error:
            taken = taken if thrown else steps.taken
            thrown.append(error)
            loop.call_soon_threadsafe(task.cancel)
            if len(thrown) <= _MAX_CANCELLATIONS:
                continue
            if steps.taken > taken:
                steps.abandon()
                log.error("a coroutine that ignores cancellation was abandoned")
            else:
                at = stack_text(runner.gr_frame if runner else None)
                log.error("a coroutine's end waits for other code that blocks asyncio", stack=at)
            raise
    if thrown:
        raise thrown[0].with_traceback(steps.error.__traceback__ if steps.error else None)
    if steps.error is not None:
        raise steps.error
    return task.result()


class _Steps(Coroutine[Any, Any, Any]):
    """Stands between a task and its coroutine, so that not even SystemExit reaches the loop."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self._steps: Generator[Any, Any, Any] | None = awaitable.__await__()
        self.error: BaseException | None = None
        self.taken = 0

    def abandon(self) -> None:
        abandoned.append(self._steps)
        self._steps = None

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, error: Any, *_: Any) -> Any:
        return self._step("throw", error)

    def _step(self, how: str, value: Any) -> Any:
        self.taken += 1
        for hook in step_hooks:
            hook()
        try:
            if self._steps is not None:
                return getattr(self._steps, how)(value)
        except StopIteration:
            raise
        except BaseException as error:
            self.error = error
        raise StopIteration

    def close(self) -> None:
        self._steps = None

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("only its task drives it")


ENTRY = _Steps._step.__code__


@cache
def _loop() -> asyncio.AbstractEventLoop:
    global runner
    import asyncio

    import gevent
    from gevent.selectors import GeventSelector

    class Selector(GeventSelector):
        def select(self, timeout: float | None = None) -> Any:
            global polling
            for hook in poll_hooks:
                hook()
            polling = True
            try:
                if timeout == 0:
                    gevent.sleep(0)  # a loop that is always ready must not starve the hub
                return super().select(timeout)
            finally:
                polling = False

    def run() -> None:
        while True:
            try:
                loop.run_forever()
            except SystemExit, KeyboardInterrupt, gevent.Timeout:
                continue  # from a task that a job left behind

    adapt_asyncio()
    loop = asyncio.SelectorEventLoop(Selector())
    runner = gevent.spawn_raw(run)
    return loop


@cache
def adapt_asyncio() -> None:
    from asyncio import unix_events

    _separate_loops()
    for name in ("_PidfdChildWatcher", "_ThreadedChildWatcher"):
        setattr(unix_events, name, _ChildWatcher)


class _ChildWatcher:
    """gevent reaps every child, so asyncio's own watchers would miss it, or block in `waitid`."""

    def add_child_handler(self, pid: int, callback: Callable[..., object], *args: object) -> None:
        from asyncio import get_running_loop

        import gevent

        def wait(loop: asyncio.AbstractEventLoop) -> None:
            try:
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            except ChildProcessError:
                code = 255  # as asyncio reports a child that someone else has waited for
            if not loop.is_closed():
                loop.call_soon_threadsafe(callback, pid, code, *args)

        gevent.spawn(wait, get_running_loop())


def _separate_loops() -> None:
    """asyncio keeps one running loop and task for a thread. Keep them for each greenlet instead."""
    from asyncio.events import _get_running_loop, _set_running_loop
    from asyncio.tasks import _swap_current_task  # type: ignore[attr-defined]

    from gevent import get_hub

    hub = get_hub()
    waiting: dict[greenlet, Any] = {}

    def swap(event: str, pair: tuple[greenlet, greenlet]) -> None:
        # Only the hub's switches count: some libraries share a loop among their own greenlets.
        if pair[1] is hub:
            if (loop := _get_running_loop()) is not None:
                waiting[pair[0]] = loop, _swap_current_task(loop, None)
                _set_running_loop(None)
        elif pair[1] in waiting:
            loop, task = waiting.pop(pair[1])
            _set_running_loop(loop)
            _swap_current_task(loop, task)
        if before is not None:
            before(event, pair)

    before: Callable[..., object] | None = settrace(swap)


os.register_at_fork(after_in_child=_loop.cache_clear)
