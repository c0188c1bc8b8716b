"""The process of an isolated attempt, fresh or forked, from its start to its exit.

It loads the app before it is told which run it is for, so that it can be started ahead.
"""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from nexrun.output import RunOutput
from nexrun.protocol import messages
from nexrun.protocol.channel import BufferedConnection
from nexrun.protocol.messages import LOAD_TIMEOUT_SECONDS, Environment, LoadIsolated, Result
from nexrun.scheduler.processes import GRACE_SECONDS, CannotStart, ChildProcess, failure
from nexrun.scheduler.run import Run
from nexrun.system import process_tags
from nexrun.system.logs import log
from nexrun.system.spawn import ProcessGroup, socket_pair, worker_command
from nexrun.tasks.spec import Isolated
from nexrun.tasks.work import Shell
from nexrun.timers.real import real_clock
from nexrun.triggers.durations import format_duration

_MAX_EARLY_OUTPUT_PARTS = 1000


class IsolatedProcess(ChildProcess):
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.loading = True
        self.result: Result | None = None
        """What it has said of its attempt, or of its failure to load."""
        ours, self._their_fd = socket_pair()
        self._connection = BufferedConnection(ours)
        super().__init__(self._print, self._on_ended)
        self._connection.listen(self._receive, self._on_close)
        self._run_output: Callable[[], RunOutput] | None = None
        self._early_output: list[str] = []
        self._on_change: Callable[[], object] = lambda: None
        self._load_timer = 0

    def load(self, request: LoadIsolated, role: str = "isolated", fds: Sequence[int] = ()) -> None:
        """Start a fresh interpreter."""
        fds, command = [self._their_fd, *fds], worker_command(self.environment.python, role)
        try:
            self.start(Shell((*command, *map(str, fds))), self.environment, fds)
        except BaseException:
            self._connection.close()
            raise
        finally:
            os.close(self._their_fd)
        self._connection.send(request)
        self._load_timer = real_clock().call_later(LOAD_TIMEOUT_SECONDS, self._give_up_loading)

    def assign(self, output: Callable[[], RunOutput], on_change: Callable[[], object]) -> None:
        """It now belongs to a run. `on_change` is called when loading ends, and at its exit."""
        self._run_output, self._on_change = output, on_change
        for text in self._early_output:
            self._print(text)

    def begin(self, run: Run, environment: Environment, deadline: float) -> None:
        program = run.spec.program
        assert isinstance(program, Isolated)
        info, wanted, given = run.info(), environment.variables, self.environment.variables
        changed = () if wanted is given else wanted.items() ^ given.items()
        variables = {name: wanted.get(name) for name, _ in changed} | info.variables()
        timeout = run.spec.policy.timeout
        self._connection.send(
            messages.RunIsolated(program.pickled_work, info, variables, timeout, deadline)
        )

    def discard(self) -> None:
        """It is not needed. It exits by itself, so that the app's `atexit` functions are called."""
        self._connection.close()
        real_clock().call_later(GRACE_SECONDS, self.terminate)

    def _receive(self, message: Any) -> None:
        match message:
            case messages.Waiting():
                real_clock().cancel(self._load_timer)
                self.loading = False
                self._on_change()
            case messages.Write():
                log.write_line(message.data)
            case messages.Printed() if self._run_output is not None:
                self._run_output().extend(message.stream, message.text)
            case messages.StepDone(result=Result() as result):
                self.result = self.result or result
                if self.loading:  # a thread that the import started may keep it from exiting
                    real_clock().cancel(self._load_timer)
                    self._load_timer = real_clock().call_later(GRACE_SECONDS, self.terminate)

    def _print(self, text: str) -> None:
        if self._run_output is not None:
            self._run_output().printed("stdout", text)
        elif len(self._early_output) < _MAX_EARLY_OUTPUT_PARTS:
            self._early_output.append(text)

    def _give_up_loading(self) -> None:
        span = format_duration(LOAD_TIMEOUT_SECONDS)
        self.result = failure(f"the app did not load within {span}")
        self.terminate()

    def _on_close(self) -> None:
        """The exit follows."""

    def _on_ended(self) -> None:
        self._connection.drain()
        self._connection.close()
        real_clock().cancel(self._load_timer)
        if self.loading and not (self.result or self.exit_code):
            self.result = failure("its process ended before it had loaded the app")
        self.loading = False
        self._on_change()


class ForkServer(IsolatedProcess):
    """For `preload=True`: it loads the app once, and forks a child for each request.

    It tells us of their exits. If it is killed, they become our own children.
    """

    def __init__(self, environment: Environment, request: LoadIsolated) -> None:
        super().__init__(environment)
        self.children: set[ForkedProcess] = set()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.load(request, "preload", [theirs.fileno()])

    def request_fork(self, tag: range, fds: Sequence[int]) -> None:
        try:
            socket.send_fds(self._requests, [b"%d" % tag.start], fds)
        except OSError as error:
            raise CannotStart(f"it could not be forked: {error.strerror}") from None

    def why_no_child(self) -> Result:
        self._connection.drain()
        return self.result or failure("the process that preloads the app could not fork, or ended")

    def discard(self) -> None:
        """It exits after its last child."""
        self._requests.close()

    def _receive(self, message: Any) -> None:
        if not isinstance(message, messages.Exited):
            super()._receive(message)
        else:
            for child in list(self.children):
                child.on_reaped(*message)

    def _on_ended(self) -> None:
        super()._on_ended()
        self._requests.close()


class ForkedProcess(IsolatedProcess):
    def __init__(self, server: ForkServer) -> None:
        super().__init__(server.environment)
        self._server, self._tag = server, process_tags.for_child()
        fds = (self._their_fd, self._output.write_fd)
        try:
            server.request_fork(self._tag, fds)
        finally:
            for fd in fds:
                os.close(fd)
        server.children.add(self)

    def terminate(self) -> None:
        if self.loading:
            self._connection.drain()  # its pid may be waiting there
        super().terminate()

    def on_reaped(self, pid: int, code: int) -> None:
        if self.loading:
            self._connection.drain()
        if self._group is not None and self._group.pid == pid:
            self._stop_watching()
            self._exited(code)

    def _on_ended(self) -> None:
        self._server.children.discard(self)
        super()._on_ended()

    def _receive(self, message: Any) -> None:
        if isinstance(message, messages.Waiting):
            self._watch(ProcessGroup(message.pid, self._tag))
        super()._receive(message)

    def _on_close(self) -> None:
        if self._group is None:
            self.result = self._server.why_no_child()
            self._end(1)
