"""What `App` accepts, and what it says about the rest."""

import json

import pytest
from click.testing import CliRunner

from nexrun import App, NexrunError, ScheduleError
from nexrun.operations.ledger_api import pick
from nexrun.testing import simulate


async def coroutine(schedule):
    pass


def generator(schedule):
    yield


async def async_generator(schedule):
    yield


def bare():
    pass


@pytest.mark.parametrize(
    ("declare", "mend"),
    [
        (lambda app: app.schedule(coroutine), "drop the async"),
        (lambda app: app.schedule(lambda s: coroutine(s)), "drop the async"),
        (lambda app: app.schedule(generator), "remove its yield"),
        (lambda app: app.schedule(async_generator), "remove its yield"),
        (lambda app: app.schedule(bare), "def bare(schedule):"),
        (lambda app: app.schedule(), "without parentheses"),
    ],
)
def test_a_function_that_cannot_define_tasks_is_refused(declare, mend):
    with pytest.raises(ScheduleError) as caught:
        declare(App())
    assert str(caught.value).startswith(f"{__file__}:{declare.__code__.co_firstlineno}: ")
    assert mend in str(caught.value)


def test_cache_clear_reports_in_json():
    app = App()
    app.state = None
    app.cache.set("a", 1)
    done = CliRunner().invoke(app.commands["cache:clear"], ["--json"])
    assert json.loads(done.stdout) == {"cleared": 1, "state_dir": None}


def test_a_short_name_that_fits_two_tasks_is_ambiguous():
    with pytest.raises(NexrunError, match=r"'z' is ambiguous: it could be 'a\.z' or 'b\.z'"):
        pick("z", ["b.z", "a.z", "c"], "the app")


def test_a_simulation_refuses_what_is_no_outcome_or_name():
    app = App(timezone="UTC")
    app.schedule(lambda schedule: schedule.call(bare).daily())
    with simulate(app) as sim:
        with pytest.raises(NexrunError, match="Did you mean 'succeeded'"):
            sim.runs(outcome="success")
        with pytest.raises(NexrunError, match=r"task's name.*Did you mean 'bare'"):
            sim.fake(bare)


async def async_wrapper(run):
    yield


def wrapper_without_the_run():
    yield


@pytest.mark.parametrize("fn", [lambda run: None, async_wrapper, wrapper_without_the_run])
def test_around_run_refuses_what_cannot_wrap_an_attempt(fn):
    with pytest.raises(NexrunError, match="one parameter, the run, and a yield"):
        App().around_run(fn)
