"""Running a program without holding the loop, and leaving nothing of it behind."""

import codecs
import errno
import os
import pwd
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gevent
from gevent.event import Event

from nexrun.protocol.messages import Environment, Result
from nexrun.system import process_tags
from nexrun.system.spawn import ProcessGroup, memory_file, watch_exit
from nexrun.tasks.work import Shell
from nexrun.timers.real import real_clock

GRACE_SECONDS = 2.0
"""Between TERM and KILL."""
_REST_GRACE_SECONDS = 0.1  # for its descendants, once the program itself has ended
_KILL_TIMEOUT_SECONDS = 0.5  # not even KILL ends a process that is stuck in the kernel
_SHEBANG = "; it exists, so its #! line names a missing interpreter, or ends in CRLF"

_lingering: list[ProcessGroup] = []
"""Groups whose program ended by itself but left something running. That ends with the daemon."""


class CannotStart(Exception):
    pass


def failure(reason: str, code: int = 1) -> Result:
    """To `retry(on=)`, it is an `Exception`."""
    types = ("builtins.Exception", "builtins.BaseException")
    return Result("failed", reason, "", types, code if code > 0 else 128 - code)


class ChildProcess:
    """Its stdout and stderr go to `on_output` as one stream. `on_exit` follows `exit_code`."""

    def __init__(self, on_output: Callable[[str], object], on_exit: Callable[[], object]) -> None:
        self.exit_code: int | None = None
        self._output = _OutputPipe(on_output)
        self._on_exit = on_exit
        self._group: ProcessGroup | None = None
        self._timer = 0

    def start(self, program: Shell, environment: Environment, pass_fds: Sequence[int] = ()) -> None:
        self._watch(_start(program, environment, self._output.write_fd, pass_fds))

    def terminate(self) -> None:
        if self.exit_code is not None or self._timer:
            return
        if (group := self._group) is None:
            self._end(-signal.SIGTERM)
            return
        strays = group.strays()
        for number in (signal.SIGTERM, signal.SIGCONT):
            group.signal(number)
            process_tags.send_signal(strays, number)
        self._timer = real_clock().call_later(GRACE_SECONDS, self._kill, group)

    def _watch(self, group: ProcessGroup) -> None:
        self._group, self._stop_watching = group, watch_exit(group.pid, self._exited)

    def _kill(self, group: ProcessGroup) -> None:
        group.kill()
        self._timer = real_clock().call_later(_KILL_TIMEOUT_SECONDS, self._end, -signal.SIGKILL)

    def _exited(self, code: int) -> None:
        assert self._group is not None
        if self._timer:
            real_clock().cancel(self._timer)
            self._await_rest(self._group, code, real_clock().monotonic() + _REST_GRACE_SECONDS)
            return
        _lingering.append(self._group)
        for group in [group for group in _lingering if not group.signal(0)]:
            _lingering.remove(group)
            group.close()
        self._end(code)

    def _await_rest(self, group: ProcessGroup, code: int, deadline: float) -> None:
        if not (group.signal(0) or group.members()):
            group.close()
        elif real_clock().monotonic() > deadline:
            group.kill()
        else:
            real_clock().call_later(0.02, self._await_rest, group, code, deadline)
            return
        self._end(code)

    def _end(self, code: int) -> None:
        if self.exit_code is None:
            self.exit_code = code
            self._output.drain()
            self._on_exit()


def run_to_end(program: Shell, environment: Environment, on_output: Callable[[str], object]) -> int:
    """For a greenlet. Whatever is thrown into it ends the program first."""
    exited = Event()
    child = ChildProcess(on_output, exited.set)
    child.start(program, environment)
    try:
        exited.wait()
    except BaseException:
        child.terminate()
        exited.wait()
        raise
    return child.exit_code or 0


class _OutputPipe:
    """Hands on what is written to `write_fd`, as it comes, until every writer has closed it."""

    def __init__(self, on_text: Callable[[str], object]) -> None:
        self._fd, self.write_fd = os.pipe()
        os.set_blocking(self._fd, False)
        self._on_text = on_text
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._watcher: Any = gevent.get_hub().loop.io(self._fd, 1)
        self._watcher.start(self._read)

    def drain(self) -> None:
        """Read what a program that has ended can have left in it: a pipe holds up to 1 MB."""
        for _ in range(17):
            if not self._read():
                return

    def _read(self) -> bool:
        if self._watcher is None:
            return False
        try:
            data = os.read(self._fd, 65536)
        except BlockingIOError:
            return False
        if text := self._decode(data, not data):
            self._on_text(text)
        if not data:
            self._watcher.close()
            self._watcher = None
            os.close(self._fd)
        return bool(data)


def _start(
    program: Shell, environment: Environment, output_fd: int, pass_fds: Sequence[int]
) -> ProcessGroup:
    variables = {**environment.variables, **program.env} if program.inherit else dict(program.env)
    cwd = os.path.join(environment.cwd or "", program.cwd) if program.cwd else environment.cwd
    with ExitStack() as stack:
        stack.callback(os.close, output_fd)
        try:
            stack.callback(os.close, stdin := memory_file(program.stdin))
            if identity := _identity(program.user):  # or it could not open /dev/stdout
                for fd in (stdin, output_fd):
                    os.fchown(fd, identity["user"], identity["group"])
            return ProcessGroup.start(
                program.argv,
                cwd=cwd,
                env=variables,
                umask=environment.umask,
                stdin=stdin,
                stdout=output_fd,
                stderr=output_fd,
                pass_fds=pass_fds,
                **identity,
            )
        except OSError as error:
            culprit = f": {error.filename}" if error.filename else ""
            file = os.path.join(cwd or "", program.argv[0])
            if error.errno == errno.ENOENT and os.path.isfile(file):
                culprit += _SHEBANG if os.sep in program.argv[0] else "; write ./ before its name"
            raise CannotStart(f"it could not start: {error.strerror}{culprit}") from None
        except ValueError as error:  # text that this locale cannot encode
            raise CannotStart(f"it could not start: {error}") from None


def _identity(user: str | None) -> dict[str, Any]:
    if user is None:
        return {}
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise CannotStart(f"it could not start: there is no user {user!r}") from None
    if account.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(user, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
