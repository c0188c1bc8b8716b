"""Running a program to its end without holding the loop, and leaving nothing of it behind."""

import codecs
import errno
import os
import pwd
import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gevent
from gevent.event import Event

from nexrun.system.spawn import ProcessGroup, exit_text, memory_file
from nexrun.tasks.work import Shell

GRACE = 2.0
"""Seconds between TERM and KILL."""

_SHEBANG = "; it exists, so its #! line names a missing interpreter, or ends in CRLF"

_lingering: list[ProcessGroup] = []
"""Groups whose program ended well but left something running. That ends with the daemon."""


class ProcessFailed(Exception):
    """A program could not start, exited with an error, or was killed. `code` is its exit code."""

    def __init__(self, text: str, code: int = 1) -> None:
        super().__init__(text)
        self.code = code


class Pipe:
    """Hands on what is written to `inlet`, as it comes, until every writer has closed it."""

    def __init__(self, take: Callable[[str], object]) -> None:
        self._fd, self.inlet = os.pipe()
        os.set_blocking(self._fd, False)
        self._take = take
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._watcher: Any = gevent.get_hub().loop.io(self._fd, 1)
        self._watcher.start(self.read)

    def read(self) -> bool:
        if self._watcher is None:
            return False
        try:
            data = os.read(self._fd, 65536)
        except BlockingIOError:
            return False
        if text := self._decode(data, not data):
            self._take(text)
        if not data:
            self._watcher.close()
            self._watcher = None
            os.close(self._fd)
        return bool(data)

    def drain(self) -> None:
        """Read what a program that has ended can have left in it."""
        for _ in range(17):
            if not self.read():
                return


def run_program(work: Shell, output: Pipe, *others: Pipe) -> None:
    """Its stdout and stderr go to `output`; it inherits the inlets of `others`."""
    loop, ended = gevent.get_hub().loop, Event()
    loop.install_sigchld()
    group = _start(work, output, others)
    watcher = loop.child(group.pid, ref=True)
    watcher.start(ended.set)
    try:
        ended.wait()
    except BaseException:
        _end(group, ended)
        raise
    else:
        _lingering.append(group)
        _forget_empty_groups()
    finally:
        status = watcher.rstatus
        watcher.close()
        for pipe in (output, *others):
            pipe.drain()
    if code := os.waitstatus_to_exitcode(status):
        raise ProcessFailed(exit_text(code), code if code > 0 else 128 - code)


def _start(work: Shell, output: Pipe, others: tuple[Pipe, ...]) -> ProcessGroup:
    with ExitStack() as stack:
        for pipe in (output, *others):
            stack.callback(os.close, pipe.inlet)
        stdin = stack.enter_context(memory_file())
        stdin.write(work.stdin)
        stdin.seek(0)
        try:
            return ProcessGroup(
                work.argv,
                cwd=work.cwd,
                env={**os.environ, **work.env} if work.inherit and work.env else _own_env(work),
                stdin=stdin,
                stdout=output.inlet,
                stderr=output.inlet,
                pass_fds=[pipe.inlet for pipe in others],
                **_identity(work.user),
            )
        except OSError as error:
            culprit = f": {error.filename}" if error.filename else ""
            if error.errno == errno.ENOENT and os.path.isfile(
                os.path.join(work.cwd or "", work.argv[0])
            ):
                culprit += _SHEBANG if os.sep in work.argv[0] else "; write ./ before its name"
            raise ProcessFailed(f"it could not start: {error.strerror}{culprit}", 127) from None


def _own_env(work: Shell) -> dict[str, str] | None:
    return None if work.inherit else dict(work.env)


def _identity(user: str | None) -> dict[str, Any]:
    if user is None:
        return {}
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise ProcessFailed(f"it could not start: there is no user {user!r}", 127) from None
    if account.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(user, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}


def _end(group: ProcessGroup, ended: Event) -> None:
    try:
        group.signal(signal.SIGTERM)
        group.signal(signal.SIGCONT)
        if ended.wait(GRACE):
            for _ in range(10):  # a moment for the rest of the group to clean up too
                if group.signal(0):
                    gevent.sleep(0.01)
    finally:
        group.close()
    ended.wait(0.5)


def anything_lingers() -> bool:
    return any(group.signal(0) for group in _lingering)


def _forget_empty_groups() -> None:
    for group in [group for group in _lingering if not group.signal(0)]:
        _lingering.remove(group)
        group.close()
