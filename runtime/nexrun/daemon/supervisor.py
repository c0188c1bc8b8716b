"""`nexrun serve`: a small process that keeps one worker going, and swaps it at a reload.

A reload goes: the new worker loads; the old one's timers stop; the new one starts; the old one
retires. Both schedule for a moment, as peers on the ledger, so no slot falls between them.
"""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

from nexrun.daemon.autoreload import Watch
from nexrun.daemon.options import LEDGER_URL, Options, claim_folder
from nexrun.daemon.sockets import listen_for_http
from nexrun.daemon.systemd import Systemd
from nexrun.daemon.ward import Ward
from nexrun.errors import NexrunError
from nexrun.ledger.database import is_postgres
from nexrun.system import ipc, libc, vitals
from nexrun.system.logs import log
from nexrun.system.spawn import exit_text, kill_children
from nexrun.system.state import StateFolder
from nexrun.text import plural
from nexrun.triggers.durations import format_duration
from nexrun.version import __version__

if TYPE_CHECKING:
    from nexrun.daemon.lease import LeaseKeeper

STOP_MARGIN = 25.0
"""Beyond the stop timeout: time for clean-up, `on_stop` and the last alerts. Then comes KILL."""
_ORDER_PATIENCE, _START_PATIENCE = 5.0, 300.0
_BETWEEN_RELIEFS = 30.0  # a limit that the app passes by loading must not make it spin
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)


class Supervisor:
    def __init__(self, options: Options, state: StateFolder) -> None:
        self._options, self._state = options, state
        self._systemd = Systemd()
        self._watch = Watch()
        self._lease: LeaseKeeper | None = None
        self._wards: list[Ward] = []
        self._current: Ward | None = None
        self._coming: Ward | None = None
        self._awaited: tuple[Ward, float, str] | None = None  # an answer, until when, and to what
        self._askers: list[socket.socket] = []  # for the reload under way
        self._queued: list[socket.socket] | None = None  # for the one after it
        self._report: ipc.Message = {}
        self._blame: tuple[int, str, str] | None = None
        self._restart_at = self._back_off = self._relieve_at = 0.0
        self._served = self._stopping = False
        self._failure: str | None = None

    def serve(self) -> None:
        options, state = self._options, self._state
        if is_postgres(options.ledger):
            from nexrun.daemon.lease import LeaseKeeper

            self._lease = LeaseKeeper(options.ledger)
        claim_folder(state)
        self._shared = {"http": listen_for_http(options.http)} if options.http else {}
        self._shared["control"] = ipc.listen(state, ipc.CONTROL)
        own = ipc.listen(state, ipc.SUPERVISOR)
        signals = _signal_pipe()
        libc.adopt_orphans()
        log.writer.start()
        try:
            while self._wards or not self._stopping:
                self._advance()
                lines = {ward.line: ward for ward in self._wards}
                for ready in select.select([signals, own, *lines], [], [], self._timeout())[0]:
                    if ready is own:
                        self._attend(own.accept()[0])
                    elif ready is signals:
                        for number in signals.recv(256):
                            self._on_signal(number)
                    elif lines[ready] in self._wards:
                        self._listen_to(lines[ready])
                self._look_after()
        finally:
            kill_children()
            for name in (ipc.CONTROL, ipc.SUPERVISOR) if state.is_intact() else ():
                ipc.unlisten(state, name)
            if self._served:
                log.info("stopped")
            log.writer.flush(1)
        if self._failure is not None:
            raise NexrunError(self._failure)

    def _timeout(self) -> float:
        eager = self._options.watch or self._options.max_memory or self._lease or self._awaited
        waits = [0.5 if eager or self._stopping else 3.0, (self._systemd.watchdog or inf) / 3]
        if self._current is None and self._coming is None and not self._stopping:
            waits.append(max(0.0, self._restart_at - time.monotonic()))
        return min(waits)

    def _advance(self) -> None:
        """Take the next step of a start, a replacement or a reload, if it is due."""
        now = time.monotonic()
        if self._awaited is not None:
            ward, until, op = self._awaited
            if ward.unanswered and ward in self._wards and now < until:
                return
            self._awaited = None
            if op == "retire":
                self._answer_askers(self._report)
            elif self._coming is not None:
                self._coming.tell("start")
        wanted = self._queued is not None or (self._current is None and now >= self._restart_at)
        if wanted and self._coming is None and not self._stopping:
            self._askers, self._queued = self._askers + (self._queued or []), None
            if self._current is not None:
                self._systemd.reloading()
            fds = {name: listener.fileno() for name, listener in self._shared.items()}
            successor = self._current is not None
            self._coming = Ward(
                self._options, fds, fresh=not self._served, successor=successor, blame=self._blame
            )
            self._coming.kill_at = now + _START_PATIENCE
            self._wards.append(self._coming)

    def _listen_to(self, ward: Ward) -> None:
        for message in ward.hear():
            if message["op"] == "done":
                ward.unanswered -= 1
            elif message["op"] == "closed":
                ward.done = True  # its pulse has stopped, though it may stay for what lingers
            elif message["op"] == "failed":
                ward.error = message["error"]
            elif message["op"] == "loaded":
                self._order(self._current, "suspend")
            elif message["op"] == "ready" and not self._stopping:
                self._promote(ward, message)

    def _order(self, ward: Ward | None, op: str) -> None:
        """Give an order, and go on when it is done, or when the worker seems stuck."""
        if ward is not None:
            ward.tell(op)
        if (awaited := ward or self._coming or self._current) is not None:
            self._awaited = (awaited, time.monotonic() + _ORDER_PATIENCE, op)

    def _promote(self, ward: Ward, message: ipc.Message) -> None:
        old, self._current, self._coming = self._current, ward, None
        ward.ready, ward.kill_at, self._blame = True, inf, None
        tasks = plural(message["tasks"], "task")
        facts = {"tasks": message["tasks"], "pid": os.getpid(), "worker": ward.pid}
        if self._served:
            log.info("reloaded" if old else "the worker was replaced", **facts)
        else:
            self._state.write(LEDGER_URL, self._options.ledger)
            http = self._shared.get("http")
            where = {"http": "{}:{}".format(*http.getsockname())} if http else {}
            log.info("started", **facts, **where, state=str(self._state), version=__version__)
        for warning in message["warnings"]:
            log.warning(warning)
        self._served = True
        self._watch.add(message["files"])
        self._report = {"result": {"tasks": message["tasks"], "warnings": message["warnings"]}}
        self._systemd.notify(READY=1, STATUS=f"Scheduling {tasks}")
        self._order(old, "retire")
        if old is not None and old.bloated:
            self._ask_to_stop(old)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._reap()
        elif number == signal.SIGHUP:
            self._queued = self._queued or []
        else:
            if not self._stopping:
                self._stopping = True
                self._systemd.notify(STOPPING=1, STATUS="Waiting for runs to end")
                log.info("stopping: a second signal cancels the runs that are going")
                self._askers += self._queued or []
                self._answer_askers({"error": "the daemon is stopping"})
            for ward in self._wards:
                self._ask_to_stop(ward)

    def _ask_to_stop(self, ward: Ward) -> None:
        with suppress(ProcessLookupError):
            os.kill(ward.pid, signal.SIGTERM)
        seconds = STOP_MARGIN / 2 if ward.asked else self._options.stop_timeout + STOP_MARGIN
        ward.asked, ward.kill_at = True, min(ward.kill_at, time.monotonic() + seconds)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for ward in [ward for ward in self._wards if ward.pid == ended[0]]:
                    self._listen_to(ward)
                    self._wards.remove(ward)
                    self._ended(ward, os.waitstatus_to_exitcode(ended[1]))
                    ward.close()

    def _ended(self, ward: Ward, code: int) -> None:
        if holder := ward.vitals.holder():
            died = f"its worker died while it had the loop: {exit_text(code)}"
            self._blame = ward.blame or (holder[0], "interrupted", died)
        if code and ward.ready and not ward.killed:
            culprit = {"during": ward.culprit()} if ward.held() and holder else {}
            log.error(f"the worker died: {exit_text(code)}", worker=ward.pid, **culprit)
        if ward is self._coming:
            self._coming = None
            self._did_not_start(ward.error or f"the worker ended while starting: {exit_text(code)}")
        elif ward is self._current:
            self._current = None
        else:
            return
        if self._current is None and not self._stopping:
            steady = ward.ready and time.monotonic() - ward.born > 60
            self._back_off = 0.1 if steady else min(30.0, self._back_off * 2 or 0.1)
            self._restart_at = time.monotonic() + self._back_off
            self._systemd.notify(
                STATUS=f"Replacing the worker in {format_duration(self._back_off)}"
            )

    def _did_not_start(self, error: str) -> None:
        if self._stopping:
            return
        if not self._served:
            self._stopping, self._failure = True, error
        elif self._current is None:
            log.error("the new worker did not start, and will be tried again", exception=error)
        else:
            log.error("the reload failed, and the old code goes on", exception=error)
            self._current.tell("resume")
            self._systemd.notify(READY=1)
            error = f"the reload failed, and the old code goes on: {error}"
        self._answer_askers({"error": error})

    def _look_after(self) -> None:
        if self._systemd.watchdog:
            self._systemd.notify(WATCHDOG=1)
        if not self._stopping and not self._state.is_intact():
            self._failure = (
                f"the state folder {self._state} was removed or replaced, so nothing would keep a "
                "second daemon from doubling runs; start again"
            )
            log.error(self._failure)
            self._on_signal(signal.SIGTERM)
        if self._options.watch and self._watch.changed():
            self._queued = self._queued or []
        if self._lease is not None:
            self._lease.attend([ward for ward in self._wards if not ward.done])
        for ward in [ward for ward in self._wards if not ward.killed]:
            if hang := ward.hang():
                ward.kill(*hang)
            elif time.monotonic() > ward.kill_at:
                ward.kill(
                    "interrupted",
                    f"kept the worker from {'stopping' if ward.asked else 'starting'}",
                )
            elif self._lease is not None and not ward.done and self._lease.must_end(ward):
                ward.kill("interrupted", "held the loop while this host was losing its locks")
            elif self._options.max_memory and ward.ready:
                self._weigh(ward, self._options.max_memory)

    def _weigh(self, ward: Ward, limit: int) -> None:
        """A worker over the limit is replaced gently, unless it goes on to half as much again."""
        used = ward.memory()
        how_much = f"{used >> 20} MB, past --max-memory"
        if used > limit * 1.5 and time.monotonic() - ward.born > 1:
            ward.kill("interrupted", f"took the worker to {how_much}")
        elif used > limit and ward is self._current and time.monotonic() > self._relieve_at:
            log.error(
                f"the worker uses {how_much}, and is replaced", last_run=ward.vitals.last_task()
            )
            self._relieve_at = time.monotonic() + _BETWEEN_RELIEFS
            ward.bloated, self._queued = True, self._queued or []

    def _attend(self, client: socket.socket) -> None:
        try:
            client.settimeout(0.5)
            client.sendall(ipc.encode({"hello": 1}))
            request = ipc.decode(client.makefile("rb").readline(4096))
        except (OSError, NexrunError) as error:
            _reply(client, {"error": str(error)})
            return
        if request["op"] == "reload" and not self._stopping:
            self._queued = [*(self._queued or []), client]
            return
        if request["op"] == "kill" and isinstance(runs := request.get("runs"), list):
            for ward in self._wards:
                if (holder := ward.vitals.holder()) and holder[0] in runs:
                    ward.vitals.numbers[vitals.KILL] = holder[0]
        stopping = request["op"] == "reload"
        _reply(
            client,
            {"error": "the daemon is stopping"} if stopping else {"result": self._state_in_words()},
        )

    def _state_in_words(self) -> str:
        ward = self._current or self._coming
        if ward is not None and ward.ready and ward.held() > 0.5:
            held = format_duration(ward.held())
            return f"the daemon's loop has been held for {held} by {ward.culprit()}"
        if self._stopping:
            return "the daemon is stopping"
        if ward is not None and ward.ready:
            return "the daemon is too busy to answer"
        return "the daemon's worker is being replaced" if self._served else "the daemon is starting"

    def _answer_askers(self, message: ipc.Message) -> None:
        while self._askers:
            _reply(self._askers.pop(), message)


def _reply(client: socket.socket, message: ipc.Message) -> None:
    with suppress(OSError), client:
        client.sendall(ipc.encode(message))


def _signal_pipe() -> socket.socket:
    """Signals only leave their number here, for the main loop to read."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    return reader
