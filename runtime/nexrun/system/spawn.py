"""Child processes that cannot outlive their parent."""

import fcntl
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from types import SimpleNamespace
from typing import Any, NamedTuple

from nexrun.errors import NexrunError
from nexrun.system import libc, process_tags
from nexrun.system.file_limit import raise_file_limit, with_original_file_limit
from nexrun.system.releases import pinned, through_link
from nexrun.system.threads import original
from nexrun.version import __version__


@cache
def _subprocess() -> Any:
    """A private copy. gevent's runs Python after forking, where the parent's jobs could run too."""
    import subprocess

    spec = spec_from_file_location("subprocess", subprocess.__file__)
    assert spec is not None and spec.loader is not None
    module: Any = module_from_spec(spec)
    spec.loader.exec_module(module)
    # gevent's `close` waits for the hub, while Popen waits for the close.
    module.os = SimpleNamespace(**vars(os) | {"close": original("os", "close")})
    module._fork_exec = with_original_file_limit(module._fork_exec)
    return module


def _start(argv: Sequence[str], tag: int, **options: Any) -> int:
    with process_tags.applied(tag):
        process = _subprocess().Popen(argv, start_new_session=True, **options)
    process.returncode = 0  # so that Popen never waits for it
    return int(process.pid)


class ProcessGroup:
    """A program in a session of its own, and all that it starts. Call `watch_exit` next."""

    def __init__(self, pid: int, tag: range) -> None:
        self.pid, self._tag, self._born = pid, tag, time.monotonic()
        process_tags.reserve(tag, self)
        try:
            self._lifeline = list(os.pipe())
        except OSError:
            self.signal(signal.SIGKILL)
            raise
        _lifelines.update(self._lifeline)
        # When either end closes, as at our death, the kernel signals the other's owner.
        with suppress(ProcessLookupError):
            for end in self._lifeline:
                fcntl.fcntl(end, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    @classmethod
    def start(cls, argv: Sequence[str], **options: Any) -> ProcessGroup:
        """Options are those of `Popen`."""
        tag = process_tags.for_child()
        return cls(_start(argv, tag.start, **options), tag)

    def members(self) -> set[int]:
        """It and its descendants, as of a moment ago: many groups may be ended together."""
        return process_tags.find(self._tag, as_of=max(self._born, time.monotonic() - 0.01))

    def strays(self) -> set[int]:
        """Descendants that have left the group."""
        found = set()
        for pid in self.members():
            with suppress(ProcessLookupError):
                found |= {pid} if os.getpgid(pid) != self.pid else set()
        return found

    def signal(self, number: int) -> bool:
        """Whether any process of the group was left to receive it."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
            return True
        return False

    def kill(self) -> None:
        """Kill the group, and the strays too."""
        self.close()
        process_tags.kill(self._tag)

    def close(self) -> None:
        """Kill what is left of the group."""
        self.signal(signal.SIGKILL)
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
        group = ProcessGroup.start((*argv, *map(str, fds)), pass_fds=fds, **options)
        return Child(group, ours, page_fd)
    except BaseException:
        os.close(ours)
        os.close(page_fd)
        raise
    finally:
        os.close(theirs)


def socket_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair()
    return ours.detach(), theirs.detach()


def worker_command(python: str, role: str) -> tuple[str, ...]:
    """How a process with the app's code is started."""
    return (python, "-P", "-u", "-m", "nexrun.worker", __version__, role)


def start_worker(folder: str, variables: Mapping[str, str]) -> Child:
    """In the release that is current now, where it stays even if the link moves on."""
    if paths := variables.get("PYTHONPATH"):
        real = (os.path.realpath(p) if os.path.isabs(p) else p for p in paths.split(os.pathsep))
        variables = {**variables, "PYTHONPATH": os.pathsep.join(real)}
    try:
        with suppress(PermissionError):  # `sudo -u` may leave it in one that it cannot enter
            os.chdir(folder)
        variables = {**variables, "PWD": os.path.realpath(folder)}
        return start_child(worker_command(pinned(sys.executable), "serve"), env=variables)
    except OSError as error:
        raise NexrunError(f"the worker could not be started: {error}") from None


def become_supervisor() -> None:
    """From now on, no descendant of this process outlives it, even if it is killed."""
    libc.adopt_orphans()
    raise_file_limit()
    # A shell waits for our end of the pipe to close, since it takes a tenth of Python's memory.
    theirs, ours = os.pipe()
    _lifelines.add(ours)
    tags = map(str, (process_tags.ALL_CHILDREN.start, process_tags.ALL_CHILDREN.stop))
    killer = (sys.executable, "-I", "-S", through_link(process_tags.__file__), *tags)
    with suppress(OSError):  # with no shell, the lifelines still end the groups
        argv = ("/bin/sh", "-c", 'read _; exec "$@"', "nexrun-clean-up", *killer)
        nowhere = _subprocess().DEVNULL
        _start(argv, -1, cwd="/", stdin=theirs, stdout=nowhere, stderr=nowhere)
    os.close(theirs)


def watch_exit(pid: int, on_exit: Callable[[int], object]) -> Callable[[], object]:
    """Have gevent's hub reap a child that was just started. A signal's exit code is negative.

    Returns what to call if the exit is no longer wanted.
    """
    from gevent import get_hub

    loop: Any = get_hub().loop
    watcher = loop.child(pid, ref=True)

    def ended() -> None:
        status = watcher.rstatus
        watcher.close()
        on_exit(os.waitstatus_to_exitcode(status))

    watcher.start(ended)
    os.kill(os.getpid(), signal.SIGCHLD)  # it may have ended before the hub had a handler
    return watcher.close  # type: ignore[no-any-return]


def _close_lifelines_in_child() -> None:
    """A fork's copies would keep the groups alive after our death."""
    while _lifelines:
        original("os", "close")(_lifelines.pop())


_lifelines: set[int] = set()
os.register_at_fork(after_in_child=_close_lifelines_in_child)


def memory_file(content: bytes = b"") -> int:
    """A nameless file to hand to a child. It needs no disk, which may be full."""
    fd = libc.memfd_create(b"nexrun")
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
