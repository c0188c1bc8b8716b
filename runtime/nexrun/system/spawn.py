"""Child processes that cannot outlive their parent."""

import fcntl
import os
import signal
from contextlib import suppress
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from tempfile import TemporaryFile
from types import ModuleType, SimpleNamespace
from typing import IO, Any

from nexrun.system.libc import LINUX
from nexrun.system.threads import original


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
    """A program in a session of its own. The caller reaps it. Options are those of `Popen`."""

    def __init__(self, argv: tuple[str, ...], **options: Any) -> None:
        self._lifeline = os.pipe()
        try:
            process = _subprocess().Popen(argv, start_new_session=True, **options)
        except BaseException:
            self._cut()
            raise
        process.returncode = 0  # so that Popen never waits for it
        self.pid: int = process.pid
        if LINUX:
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
        for end in self._lifeline:
            os.close(end)


def memory_file() -> IO[bytes]:
    """A nameless file to hand to a child. On Linux it needs no disk, which may be full."""
    if LINUX:
        return open(os.memfd_create("nexrun"), "r+b")
    return TemporaryFile()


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
    """In words, an exit code, which is negative for a signal."""
    if code >= 0:
        return f"exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hints = {"SIGKILL": " (by an operator, or for lack of memory)", "SIGSEGV": " (a segfault)"}
    return f"killed by {name}{hints.get(name, '')}"
