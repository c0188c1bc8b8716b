"""Child processes that cannot outlive their parent."""

import fcntl
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from nexrun.errors import NexrunError
from nexrun.system.threads import original
from nexrun.version import __version__


@cache
def _subprocess() -> ModuleType:
    """A private copy. gevent's runs Python after forking, where the parent's jobs could run too."""
    import subprocess

    spec = spec_from_file_location("subprocess", subprocess.__file__)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    # gevent's `close` waits for the hub, while Popen waits for the close.
    module.os = SimpleNamespace(**vars(os) | {"close": original("os", "close")})  # type: ignore[attr-defined]
    return module


class ProcessGroup:
    """A program in a session of its own. Options are those of `Popen`. Call `watch_exit` next."""

    def __init__(self, argv: tuple[str, ...], **options: Any) -> None:
        self._lifeline = list(os.pipe())
        _lifelines.update(self._lifeline)
        try:
            process = _subprocess().Popen(argv, start_new_session=True, **options)
        except BaseException:
            self._cut()
            raise
        process.returncode = 0  # so that Popen never waits for it
        self.pid: int = process.pid
        # When either end closes, as at our death, the kernel signals the other's owner.
        for end in self._lifeline:
            fcntl.fcntl(end, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def signal(self, number: int) -> bool:
        """Whether any process of the group was left to receive it."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
            return True
        return False

    def close(self) -> None:
        """Kill whatever is left."""
        self.signal(signal.SIGKILL)
        self._cut()

    def _cut(self) -> None:
        while self._lifeline:
            if (end := self._lifeline.pop()) in _lifelines:
                _lifelines.remove(end)
                os.close(end)


class Child(NamedTuple):
    """A worker or a scheduler that has just been started, and what joins it to this process."""

    group: ProcessGroup
    channel_fd: int
    page_fd: int


def start_child(argv: Sequence[str], more_fds: Sequence[int] = (), **options: Any) -> Child:
    """Its descriptors are added to `argv`. It needs no gevent, so `serve` can call it first."""
    (ours, theirs), page_fd = socket_pair(), memory_file()
    fds = [theirs, page_fd, *more_fds]
    try:
        return Child(ProcessGroup((*argv, *map(str, fds)), pass_fds=fds, **options), ours, page_fd)
    except BaseException:
        os.close(ours)
        os.close(page_fd)
        raise
    finally:
        os.close(theirs)


def socket_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair()
    return ours.detach(), theirs.detach()


def worker_command(role: str) -> tuple[str, ...]:
    """How a process with the app's code is started."""
    return (sys.executable, "-P", "-u", "-m", "nexrun.worker", __version__, role)


def start_worker(variables: Mapping[str, str]) -> Child:
    try:
        return start_child(worker_command("serve"), env=variables)
    except OSError as error:
        raise NexrunError(f"the worker could not be started: {error}") from None


def watch_exit(pid: int, on_exit: Callable[[int], object]) -> None:
    """Have gevent's hub reap a child that was just started. A signal's exit code is negative."""
    from gevent import get_hub

    loop: Any = get_hub().loop
    watcher = loop.child(pid, ref=True)

    def ended() -> None:
        status = watcher.rstatus
        watcher.close()
        on_exit(os.waitstatus_to_exitcode(status))

    watcher.start(ended)
    os.kill(os.getpid(), signal.SIGCHLD)  # it may have ended before the hub had a handler


def _close_lifelines_in_child() -> None:
    """A fork's copies would keep the groups alive after our death."""
    while _lifelines:
        original("os", "close")(_lifelines.pop())


_lifelines: set[int] = set()
os.register_at_fork(after_in_child=_close_lifelines_in_child)


def memory_file(content: bytes = b"") -> int:
    """A nameless file to hand to a child. It needs no disk, which may be full."""
    fd = os.memfd_create("nexrun")
    os.pwrite(fd, content, 0)
    return fd


def kill_children() -> None:
    """Including adopted ones that left their group, and in turn theirs."""
    with suppress(OSError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as file:
                children = [int(pid) for pid in file.read().split()]
            if not children:
                return
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def exit_text(code: int) -> str:
    """Describe an exit code, which is negative for a signal."""
    if code >= 0:
        return f"exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hints = {"SIGKILL": " (by an operator, or for lack of memory)", "SIGSEGV": " (a segfault)"}
    return f"killed by {name}{hints.get(name, '')}"
