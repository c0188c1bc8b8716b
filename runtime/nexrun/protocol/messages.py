"""Every message between the scheduler and a process with the app's code. All are plain data.

A *ticket* stands for one run in one worker. The scheduler issues it, and may use it again once
the worker has given it back. Moments are seconds of `time.monotonic`, which both share.
"""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any, Literal, NamedTuple, get_args

from nexrun.config import Limits
from nexrun.output import Excerpt
from nexrun.system.logs import LogSettings
from nexrun.tasks.spec import TaskSpec
from nexrun.tasks.work import Shell, with_arguments
from nexrun.triggers.durations import format_duration
from nexrun.triggers.zones import to_datetime

Action = Literal["attach", "filters", "before", "attempt", "last hooks"]
"""`attach` calls nothing: it only ties a run to the task's hooks as they are now."""
LOAD_TIMEOUT_SECONDS = 300.0
"""For a worker to start, and for an isolated run to load the app."""
Op = Literal["status", "timers", "pause timers", "resume timers", "command"]


class Result(NamedTuple):
    """How an attempt, or a run, ended."""

    outcome: str
    reason: str | None = None
    traceback: str = ""
    error_types: tuple[str, ...] = ()
    """The names of the exception's class and of its bases."""
    exit_code: int = 1


SUCCEEDED = Result("succeeded", exit_code=0)


def deadline_passed(timeout: float | None) -> Result:
    reason = f"it passed its deadline of {format_duration(timeout or 0)}"
    return Result("timed_out", reason, "", ("gevent.timeout.Timeout", "builtins.BaseException"))


class RunInfo(NamedTuple):
    id: int
    task: str
    slot: int
    zone: tzinfo
    attempt: int
    key: str | None = None
    arguments: str = ""
    """Its entry's, as JSON."""

    def variables(self) -> dict[str, str]:
        """What the process of a shell or isolated run is told."""
        return {
            "NEXRUN_KEY": self.key or "",
            "NEXRUN_TASK": self.task,
            "NEXRUN_RUN_ID": str(self.id),
            "NEXRUN_ATTEMPT": str(self.attempt),
            "NEXRUN_SCHEDULED_FOR": to_datetime(self.slot, self.zone).isoformat(),
        }

    def told_to(self, program: Shell) -> Shell:
        if self.arguments:
            program = with_arguments(program, self.arguments)
        return program._replace(env={**self.variables(), **program.env})


class AppSettings(NamedTuple):
    limits: Limits
    timezone: tzinfo | None
    alerts: list[str]
    heartbeat: str | None
    name: str


# From the scheduler.


class Load(NamedTuple):
    """A new worker's first message. It answers `Loaded` or `Failed`."""

    app: str | None
    state_dir: str
    crontabs: Sequence[tuple[str, bool]]
    chosen: Sequence[str]
    """Which of NEXRUN_APP and NEXRUN_STATE_DIR an option has settled."""
    log: LogSettings
    watch: bool


class Begin(NamedTuple):
    """Start the timers and call `on_start`. The answer is `Ready` or `Failed`."""

    shared_ledger: bool
    log: LogSettings
    watch: bool = False


class Serving(NamedTuple):
    """Tells a program that embeds the app that its tasks are scheduled."""


class StartRuns(NamedTuple):
    """The first attempts of plain runs, to begin at that moment."""

    at: float
    runs: list[tuple[int, str, int, int]]
    """Each run's ticket, task, id and slot."""
    entries: Mapping[int, tuple[str | None, str, str]] = {}
    """By ticket: the key, the arguments, and the name of the zone if it is not the task's."""


class Step(NamedTuple):
    """The next step of any other run. Unless it only attaches, the answer is `StepDone`."""

    ticket: int
    run: RunInfo
    action: Action
    result: Result | None
    """For the last hooks."""
    followed: bool
    """Someone waits for its output, so all of it is sent at once."""


class Cancel(NamedTuple):
    ticket: int
    reason: str


class Detach(NamedTuple):
    """No further step will come for this run."""

    ticket: int


MAX_QUEUED_EVENTS = 50_000
"""On either side, for a worker or a hook that does not take them."""


class Notify(NamedTuple):
    """An event, for `@app.on_event`."""

    kind: str
    task: str | None
    reason: str | None
    run: RunInfo | None
    result: Result | None


class Request(NamedTuple):
    """The worker sends an `Answer` with the same id."""

    id: int
    op: Op
    argv: Sequence[str] = ()


class MoreOutput(NamedTuple):
    """A command's terminal has caught up."""

    request: int


class CancelCommands(NamedTuple):
    reason: str


class Drain(NamedTuple):
    """Drop the timers: no new run will come."""


class Exit(NamedTuple):
    """Call `on_stop`, and end."""


class LoadIsolated(NamedTuple):
    """The first message to an isolated process or a fork server. The answer is `Waiting`.

    If loading fails, it is `StepDone` instead.
    """

    app: str | None
    state_dir: str
    path: list[str]
    pickled_works: list[bytes]
    """Unpickled ahead, for the modules that this imports."""
    log: LogSettings


class RunIsolated(NamedTuple):
    """Begin the attempt. The answer is `StepDone`."""

    pickled_work: bytes | None
    run: RunInfo
    variables: Mapping[str, str | None]
    """To set, or with None to remove."""
    timeout: float | None
    deadline: float


# From a worker.


class Loaded(NamedTuple):
    settings: AppSettings
    variables: Mapping[str, str]
    """Its environment, where the app may have set options of `serve`."""


class Embed(NamedTuple):
    """The first message to a scheduler that a program has started as its child."""

    role: str
    app: str | None
    state_dir: str
    ledger: str
    settings: AppSettings
    log: LogSettings
    run_at_start: bool


class Environment(NamedTuple):
    """What this worker's shell and isolated runs start from. It is never stored or shown."""

    variables: Mapping[str, str]
    cwd: str | None
    umask: int
    path: list[str]
    python: str = ""


class Ready(NamedTuple):
    tasks: list[TaskSpec]
    has_event_hooks: bool
    files: list[str]
    """What `--watch` watches."""


class Failed(NamedTuple):
    """The start has failed. The scheduler of an embedded app sends this too."""

    error: str


class AddTasks(NamedTuple):
    tasks: list[TaskSpec]


class RemoveTask(NamedTuple):
    name: str


class Progress(NamedTuple):
    steps_reached: int
    """How many steps it has got to in all, whether or not it took them."""
    succeeded: list[int]
    """Tickets of runs with nothing else to tell. Their times are on the status page."""
    returned: list[int]
    """Tickets of runs that were recalled or detached, or whose task it no longer has."""


class Started(NamedTuple):
    """Sent only where a ping or an event hook waits for it."""

    ticket: int


class Printed(NamedTuple):
    ticket: int
    stream: str
    text: Excerpt


class StepDone(NamedTuple):
    ticket: int
    result: Result | None
    """None if the filters or `before` hooks let the run go on."""
    hooks_called: bool = False
    """The last hooks have been called too, and the ticket is given back."""
    output: Excerpt | None = None


class Unfit(NamedTuple):
    """Code that could not be ended is left in this worker, which should be replaced."""

    reason: str
    reply: StepDone | None = None
    """For a cut run that waits for its threads, in case they end only with the worker."""


class Waiting(NamedTuple):
    """An isolated process has the app. So says a fork server too, and each child of it."""

    pid: int


class Exited(NamedTuple):
    """From a fork server, about a child."""

    pid: int
    code: int


class Write(NamedTuple):
    """For the daemon's stdout or stderr. With one writer, lines are never torn."""

    fd: int
    data: bytes


class Answer(NamedTuple):
    request: int
    value: Any
    error: str | None = None


class CommandOutput(NamedTuple):
    request: int
    stream: str
    text: str
    waits: bool
    """The command prints no more until `MoreOutput`."""


class Stop(NamedTuple):
    """An embedded app stops; or a worker has been sent SIGTERM, and asks to be replaced."""

    timeout: float = 0
    reason: str = ""


ToWorker = (
    Load | Begin | Serving | StartRuns | Step | Cancel | Detach | Notify | Request | MoreOutput
    | CancelCommands | Drain | Exit | LoadIsolated | RunIsolated | Failed
)  # fmt: skip
ToScheduler = (
    Loaded | Environment | Ready | Failed | AddTasks | RemoveTask | Progress | Started | Printed
    | StepDone | Unfit | Waiting | Exited | Write | Answer | CommandOutput | Stop | Embed
)  # fmt: skip
Message = ToWorker | ToScheduler
KINDS: tuple[type[Message], ...] = get_args(Message)
