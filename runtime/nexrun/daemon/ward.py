"""A worker, as its supervisor sees it."""

import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import Any

from nexrun.daemon.options import Options
from nexrun.system import ipc, vitals
from nexrun.system.logs import log
from nexrun.system.spawn import ProcessGroup, memory_file
from nexrun.system.vitals import Vitals
from nexrun.triggers.durations import format_duration

PAST_DEADLINE = 10.0
"""How long a run may hold the loop beyond its deadline before the worker is replaced."""
WITHOUT_DEADLINE = 600.0
_BETWEEN_PULSES = 4.5


class Ward:
    def __init__(self, options: Options, fds: dict[str, int], **brief: Any) -> None:
        self.line, theirs = socket.socketpair()
        with theirs, memory_file() as page:
            os.ftruncate(page.fileno(), vitals.SIZE)
            self.vitals = Vitals(page.fileno())
            fds = fds | {"vitals": page.fileno()}
            argv = (sys.executable, "-P", "-m", "nexrun.daemon", "worker", str(theirs.fileno()))
            self.group = ProcessGroup(argv, pass_fds=[theirs.fileno(), *fds.values()])
        self.pid = self.group.pid
        self.born = time.monotonic()
        self.ready = self.done = self.asked = self.bloated = self.killed = False
        self.error = ""
        self.blame: tuple[int, str, str] | None = None  # a run, its outcome, and the reason
        self.unanswered = 0
        self.kill_at = inf
        self._heard = b""
        self.tell("brief", options=options._asdict(), fds=fds, **brief)

    def tell(self, op: str, **fields: Any) -> None:
        self.unanswered += op in ("suspend", "resume", "retire")
        with suppress(OSError):
            self.line.sendall(ipc.encode({"op": op, **fields}))

    def hear(self) -> Iterator[ipc.Message]:
        with suppress(OSError):
            while data := self.line.recv(1 << 20, socket.MSG_DONTWAIT):
                self._heard += data
        *lines, self._heard = self._heard.split(b"\n")
        return (ipc.decode(line + b"\n") for line in lines)

    def held(self) -> float:
        """Seconds for which the loop has not turned."""
        numbers, now = self.vitals.numbers, time.monotonic()
        without_pulse = now - numbers[vitals.PULSE] - _BETWEEN_PULSES if self.ready else 0.0
        return max(now - (numbers[vitals.HELD_SINCE] or now), without_pulse)

    def culprit(self) -> str:
        holder = self.vitals.holder()
        return f"run {holder[0]} of {holder[1]!r}" if holder else "a timer callback or other code"

    def hang(self) -> tuple[str, str] | None:
        """If the loop has been held for too long: the outcome for its holder, and the reason."""
        if self.done:
            return None
        held, now = self.held(), time.monotonic()
        deadline = self.vitals.numbers[vitals.DEADLINE] if self.vitals.holder() else inf
        if deadline < inf:
            if held > PAST_DEADLINE / 2 and now > deadline + PAST_DEADLINE:
                return (
                    "timed_out",
                    f"held the loop {format_duration(now - deadline)} past its deadline",
                )
        elif held > WITHOUT_DEADLINE:
            return "interrupted", f"held the loop for {format_duration(held)}"
        return None

    def kill(self, outcome: str, offence: str) -> None:
        log.error(f"the worker is killed: {self.culprit()} {offence}", worker=self.pid)
        if holder := self.vitals.holder():
            self.blame = (holder[0], outcome, f"it {offence}, so its worker was killed")
        self.killed = True
        self.group.signal(signal.SIGKILL)

    def memory(self) -> int:
        with suppress(OSError), open(f"/proc/{self.pid}/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
        return 0

    def close(self) -> None:
        self.group.close()
        self.line.close()
