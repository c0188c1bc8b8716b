"""The fork server of `isolated(preload=True)`: it loads the app once, and forks each attempt."""

import atexit
import gc
import os
import select
import signal
import socket
import sys
import threading
import weakref
from _io import _IOBase
from _socket import socket as RawSocket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from nexrun.errors import NexrunError
from nexrun.protocol.channel import Connection
from nexrun.protocol.messages import Exited, StepDone, Waiting
from nexrun.registry import Registry
from nexrun.system import process_tags
from nexrun.system.threads import original
from nexrun.worker import fork_safety
from nexrun.worker.isolated_main import load_or_report, wait_and_attempt
from nexrun.worker.outcome import result_of
from nexrun.worker.process_setup import forget_hub

_set_handler = signal.signal  # taken before the app can have gevent patch it


def main(fd: int, requests_fd: int) -> None:
    os.set_inheritable(requests_fd, False)
    connection, requests = Connection(fd), RawSocket(fileno=requests_fd)
    requests.setblocking(True)
    seeds, before = fork_safety.RandomSeeds(), fork_safety.threads_and_connections()
    if (app := load_or_report(connection)) is None:
        return
    app.cache.close()
    if problem := fork_safety.problem_since(before):
        connection.send(StepDone(0, result_of(NexrunError(problem))))
        os._exit(1)  # without waiting for such a thread
    _ForkServer(app, connection, requests, seeds).serve()


class _ForkServer:
    def __init__(
        self,
        app: Registry,
        connection: Connection,
        requests: RawSocket,
        seeds: fork_safety.RandomSeeds,
    ) -> None:
        self._app, self._connection, self._requests, self._seeds = app, connection, requests, seeds
        gc.collect()
        seeds.find_numpy_generators()
        self._files = _flush_files(gc.get_objects())
        # Such as that of a TemporaryDirectory. They are this process's to call, not a child's.
        self._finalizers = list(weakref.finalize._registry)  # type: ignore[attr-defined]
        self._files_being_read = fork_safety.files_being_read()
        gc.freeze()  # a child's collections would copy every page

    def serve(self) -> None:
        """Until the scheduler closes `requests`, and the last child has ended."""
        self._wake_fds = woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _set_handler(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        poller = original("select", "poll")()
        for fd in (woken, self._requests.fileno()):
            poller.register(fd, select.POLLIN)
        self._connection.send(Waiting(os.getpid()))
        while True:
            if woken in dict(poller.poll()):
                os.read(woken, 4096)
                self._report_exits(os.WNOHANG)
                continue
            tag, fds, _, _ = socket.recv_fds(self._requests, 32, 2)  # type: ignore[arg-type]
            if not tag:
                break
            with suppress(OSError):  # the scheduler sees its channel close
                if not original("os", "fork")():
                    self._become_child(int(tag), *fds)
            for fd in fds:
                original("os", "close")(fd)
        self._report_exits(0)

    def _report_exits(self, options: int) -> None:
        """Each is reaped only once it is reported, or our death in between would lose it."""
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | options):
                code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                self._connection.send(Exited(ended.si_pid, code))
                os.waitid(os.P_PID, ended.si_pid, os.WEXITED)

    def _become_child(self, tag: int, channel_fd: int, output_fd: int) -> NoReturn:
        code = 1
        try:
            os.setsid()
            process_tags.apply(tag)
            _set_handler(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            self._requests.close()
            forget_hub()
            for fd in (1, 2):
                os.dup2(output_fd, fd)
            for fd in (output_fd, *self._wake_fds):
                os.close(fd)
            self._seeds.renew()
            fork_safety.reopen(self._files_being_read)
            if (result := wait_and_attempt(self._app, Connection(channel_fd))) is not None:
                self._finish()
            code = result or 0
        finally:
            os._exit(code)

    def _finish(self) -> None:
        """As Python does at its exit, but for freeing every object, which would copy its page."""
        threading._shutdown()  # type: ignore[attr-defined]
        for finalizer in self._finalizers:
            finalizer.atexit = False
        atexit._run_exitfuncs()
        _flush_files([*gc.get_objects(), *self._files, sys.stdout, sys.stderr])


def _flush_files(objects: Sequence[object]) -> list[Any]:
    files: list[Any] = [found for found in objects if issubclass(type(found), _IOBase)]
    for file in files:
        with suppress(Exception):
            file.flush()
    return files
