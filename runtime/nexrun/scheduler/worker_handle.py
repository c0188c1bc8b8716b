"""One worker, as the scheduler sees it: its runs, its questions, and whether it is held."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, Protocol

from nexrun.errors import Unavailable
from nexrun.protocol import status_page
from nexrun.protocol.messages import (
    Action,
    Answer,
    CommandOutput,
    Detach,
    Environment,
    Op,
    Request,
    Result,
    StartRuns,
    Step,
    ToWorker,
)
from nexrun.protocol.status_page import StatusPage
from nexrun.scheduler.run import Run
from nexrun.system.libc import watchdog_signal
from nexrun.timers.clock import Clock, Waiter

_NO_RUN = "a timer callback or other code"


class Link(Protocol):
    def send(self, message: ToWorker) -> None: ...


class Hold(NamedTuple):
    """What operators are told. `loop` is "loop", or "asyncio loop" if only coroutines wait."""

    loop: str
    seconds: float
    run: Run | None

    @property
    def holder(self) -> str:
        return str(self.run or _NO_RUN)


class WorkerHandle:
    """`pid` is 0 for a worker in this process, as in a simulation, which nobody need watch."""

    def __init__(self, clock: Clock, link: Link, page: StatusPage, pid: int = 0) -> None:
        self.link, self.page, self.pid = link, page, pid
        self.runs: dict[int, Run | None] = {}
        """By ticket. None for a run that has left, until the worker gives its ticket back."""
        self.environment = Environment({}, None, -1, [])
        self.app: str | None = None
        """What an isolated run must load to get this worker's tasks."""
        self.last_task = ""
        self.load_seconds = 1.0
        """How long it took to load the app. This guess stands for a program that embeds it."""
        self.unfit: str | None = None
        """Why it has asked to be replaced."""
        self.requests: dict[int, Callable[[Answer | CommandOutput], object]] = {}
        self.report = {"timers": 0, "abandoned": 0}
        """Its last answer to `probe`."""
        self._clock = clock
        self._free_tickets: list[int] = []
        self._unsent: dict[float, list[tuple[int, str, int, int]]] = {}
        self._unsent_entries: dict[int, tuple[str | None, str, str]] = {}
        self._steps_due = self._steps_reached = 0
        self._due_since: deque[tuple[int, float]] = deque()  # `_steps_due`, and when it got there
        self._last_request = 0
        self._commands: set[int] = set()
        self._probed_at, self._last_lag_seconds = inf, 0.0

    @property
    def backlog(self) -> int:
        """Steps that are due, and that it has not said it has got to."""
        return max(0, self._steps_due - self._steps_reached)

    def backlog_since(self) -> float:
        return self._due_since[0][1] if self._due_since else inf

    def note_steps_reached(self, count: int) -> None:
        self._steps_reached = max(self._steps_reached, count)
        while self._due_since and self._due_since[0][0] <= self._steps_reached:
            self._due_since.popleft()

    def attach(self, run: Run) -> None:
        ticket = self._free_tickets.pop() if self._free_tickets else len(self.runs) + 1
        self.runs[ticket], run.worker, run.ticket = run, self, ticket
        self.page.started[ticket] = self.page.succeeded[ticket] = 0.0

    def send_step(self, run: Run, action: Action, result: Result | None) -> None:
        """First attempts of plain runs gather until `flush`, and go in one message."""
        ticket, page = run.ticket, self.page
        page.marks[ticket] = page.armed
        if action == "attempt" and run.attempt == 1 and run.on_output is None:
            if (batch := self._unsent.get(run.start_at)) is None:
                batch = self._unsent[run.start_at] = []
                self._clock.soon(self.flush)
            batch.append((ticket, run.spec.name, run.id, run.slot))
            if (entry := run.entry) is not None:
                self._unsent_entries[ticket] = entry.key, entry.arguments, entry.zone
        else:
            self.flush()
            followed = run.on_output is not None
            self.link.send(Step(ticket, run.info(), action, result, followed))
            if action != "attach":
                self._count_due(1)

    def flush(self) -> None:
        batches, self._unsent = self._unsent, {}
        entries, self._unsent_entries = self._unsent_entries, {}
        for at, runs in batches.items():
            theirs = (
                {run[0]: entries[run[0]] for run in runs if run[0] in entries} if entries else {}
            )
            self.link.send(StartRuns(at, runs, theirs))
            if at > self._clock.monotonic():
                self._clock.call_at(at, self._count_due, len(runs))
            else:
                self._count_due(len(runs))

    def leave(self, run: Run) -> None:
        """The run is this worker's no longer, though its ticket is until it comes back."""
        self.runs[run.ticket], run.worker = None, None
        if self.page.numbers[status_page.CANCEL] == run.ticket:
            self.page.numbers[status_page.CANCEL] = 0

    def detach(self, run: Run) -> None:
        """For a run between two steps."""
        self.leave(run)
        self.link.send(Detach(run.ticket))

    def interrupt(self, holder: Run, reason: str) -> None:
        """Cancel the run that has the loop, where no message can be read."""
        self.page.request_cancel(holder.ticket, reason)
        with suppress(ProcessLookupError):
            os.kill(self.pid, watchdog_signal())

    def take_back(self, ticket: int) -> Run | None:
        """Free a ticket that the worker has given back. Returns its run, if it had one still."""
        if (run := self.runs[ticket]) is not None:
            self.leave(run)
        del self.runs[ticket]
        self._free_tickets.append(ticket)
        return run

    @property
    def has_commands(self) -> bool:
        return bool(self._commands)

    def ask(self, op: Op, on_reply: Callable[[Any], object], argv: Sequence[str] = ()) -> None:
        id = self._last_request = self._last_request + 1
        self.requests[id] = on_reply
        if op == "command":
            self._commands.add(id)
        self.link.send(Request(id, op, argv))

    def request(self, op: Op, timeout: float) -> Any:
        """The same for a greenlet, which waits for the answer."""
        answers: list[Answer] = []
        waiter = Waiter(self._clock)

        def on_answer(answer: Answer) -> None:
            answers.append(answer)
            waiter.wake()

        self.ask(op, on_answer)
        if not waiter.wait(timeout):
            raise Unavailable(f"the worker's loop is held by {self.describe_holder()}")
        if answers[0].error is not None:
            raise Unavailable(answers[0].error)
        return answers[0].value

    def on_reply(self, reply: Answer | CommandOutput) -> None:
        on_reply = self.requests[reply.request]
        if isinstance(reply, Answer):
            del self.requests[reply.request]
            self._commands.discard(reply.request)
        on_reply(reply)

    def probe(self) -> None:
        """Ask for a sign of life, unless the last request for one is still open."""
        if self._probed_at == inf:
            self._probed_at = self._clock.monotonic()
            self.ask("status", self._on_probe_answered)

    @property
    def probing(self) -> bool:
        return self._probed_at < inf

    def held_seconds(self) -> float:
        """For how long its loop has not turned.

        The page tells of code that has the loop. Only a probe tells of a process that is frozen,
        or whose GIL another thread has.
        """
        now = self._clock.monotonic()
        return now - min(self.page.numbers[status_page.HELD_SINCE] or now, self._probed_at, now)

    def lag_seconds(self) -> float:
        """How long its loop took to answer the last probe, or has been held."""
        return max(self._last_lag_seconds, self.held_seconds())

    def holder(self) -> Run | None:
        """The run whose code has the loop, or had it when the worker died."""
        numbers = self.page.numbers
        ticket = int(numbers[status_page.HOLDER]) if numbers[status_page.HELD_SINCE] else 0
        return self.runs.get(ticket)

    def describe_holder(self) -> str:
        return str(self.holder() or _NO_RUN)

    def hold(self) -> Hold:
        """Its loop's hold, or else that of its asyncio loop."""
        numbers, seconds = self.page.numbers, self.held_seconds()
        if seconds > status_page.HELD_SECONDS or not (
            since := numbers[status_page.ASYNCIO_HELD_SINCE]
        ):
            return Hold("loop", seconds, self.holder())
        holder = self.runs.get(int(numbers[status_page.ASYNCIO_HOLDER]))
        return Hold("asyncio loop", self._clock.monotonic() - since, holder)

    def _on_probe_answered(self, answer: Answer) -> None:
        self._last_lag_seconds, self._probed_at = self._clock.monotonic() - self._probed_at, inf
        self.report = answer.value or self.report

    def _count_due(self, count: int) -> None:
        self._steps_due += count
        if self._steps_due > self._steps_reached:
            self._due_since.append((self._steps_due, self._clock.monotonic()))
