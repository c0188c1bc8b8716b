"""An attempt of a Python task: its work, inside the app's `around_run` functions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from nexrun.registry import Registry
from nexrun.tasks.work import Call, Command, Work, with_arguments
from nexrun.worker.click_command import invoke
from nexrun.worker.deadlines import completed
from nexrun.worker.run import Run, RunContext


def call_for(app: Registry, run: RunContext, work: Work) -> Call:
    if run.arguments:
        work = with_arguments(work, run.arguments)
    call = Call(invoke, (app.commands, work.argv), {}) if isinstance(work, Command) else work
    assert isinstance(call, Call)
    if not app.run_wrappers:
        return call
    return Call(call_wrapped, (app.run_wrappers, run.public(), call), {})


def call_wrapped(
    wrappers: Sequence[Callable[[Run], Iterator[object]]], run: Run, call: Call
) -> None:
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(contextmanager(wrapper)(run))
        completed(call.fn(*call.args, **call.kwargs))
