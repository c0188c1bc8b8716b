"""The "what" and "how" words, and groups."""

from datetime import UTC, timedelta
from pathlib import Path

import pytest

from nexrun import Job
from nexrun.tasks.builder import collect
from nexrun.tasks.task import Filter, Hook, Hooks, Lock, Policy, Retry
from nexrun.tasks.work import Call, Command, Shell


def plain():
    pass


def with_run(run):
    pass


class Cleanup(Job):
    async def handle(self):
        pass


def test_call_keeps_its_arguments(build):
    def send(to, *, fn, name=None):
        pass

    task = build(lambda schedule: schedule.call(send, "ann", fn=1, name=2).daily())
    assert task.work == Call(send, ("ann",), {"fn": 1, "name": 2})
    assert task.policy == Policy()
    assert task.policy.timeout is None


def test_job(build):
    job = Cleanup()
    assert build(lambda schedule: schedule.job(job).daily()).work == Call(job.handle, (), {})


@pytest.mark.parametrize("line", ["mail:send --to 'a b'", ["mail:send", "--to", "a b"]])
def test_command(build, line):
    task = build(lambda schedule: schedule.command(line).daily())
    assert task.work == Command(("mail:send", "--to", "a b"))
    assert not task.policy.on_every_server


def test_the_cache_is_cleared_on_every_server(build):
    assert build(lambda schedule: schedule.command("cache:clear").daily()).policy.on_every_server


def test_only_text_goes_to_a_shell(build):
    text = build(lambda schedule: schedule.shell("a | b").daily())
    assert text.work == Shell(("/bin/sh", "-c", "a | b"))
    words = build(lambda s: s.shell([Path("/a"), "$b"], cwd=Path("/srv"), env={"N": 1}).daily())
    assert words.work == Shell(("/a", "$b"), "/srv", {"N": "1"}, takes_words=True)


OS, KEY = "builtins.OSError", "builtins.KeyError"


@pytest.mark.parametrize(
    ("chain", "fields"),
    [
        (lambda t: t.description("Why"), {"description": "Why"}),
        (lambda t: t.timeout("5m").timeout(timedelta(minutes=5)), {"timeout": 300}),
        (lambda t: t.without_overlapping(), {"overlap": "skip"}),
        (lambda t: t.without_overlapping("queue"), {"overlap": "queue"}),
        (lambda t: t.without_overlapping(policy="Replace"), {"overlap": "replace"}),
        (lambda t: t.max_copies(3), {"max_copies": 3}),
        (lambda t: t.lock("b").lock("a", wait="1m"), {"locks": (Lock("a", 60), Lock("b", 0))}),
        (lambda t: t.lock("a", wait=5).lock("a"), {"locks": (Lock("a", 5),)}),
        (lambda t: t.retry(3), {"retry": Retry(3, 1, 600, ("builtins.BaseException",))}),
        (lambda t: t.retry(1, backoff="1h", on=OSError), {"retry": (1, 3600, 3600, (OS,))}),
        (lambda t: t.retry(1, 0, (OSError, KeyError)), {"retry": (1, 0, 600, (OS, KEY))}),
        (lambda t: t.catch_up("6h"), {"catch_up": 21600}),
        (lambda t: t.catch_up(0), {"catch_up": 0}),
        (lambda t: t.catch_up(60, every=True), {"catch_up": 60, "catch_up_every": True}),
        (lambda t: t.isolated(), {"isolated": True}),
        (lambda t: t.on_every_server(), {"on_every_server": True}),
        (lambda t: t.keep(runs=5).keep(days=0.5), {"keep_runs": 5, "keep_days": 0.5}),
        (lambda t: t.environments("b", ["A"]), {"environments": ("a", "b")}),
        (lambda t: t.when(plain), {"filters": (Filter(Hook(plain, False), True),)}),
        (lambda t: t.skip(with_run), {"filters": (Filter(Hook(with_run, True), False),)}),
        (lambda t: t.before(plain).before(with_run), {"before": ((plain, 0), (with_run, 1))}),
        (lambda t: t.after(with_run), {"after": (Hook(with_run, True),)}),
        (lambda t: t.on_success(plain), {"on_success": (Hook(plain, False),)}),
        (lambda t: t.on_failure(with_run), {"on_failure": (Hook(with_run, True),)}),
        (lambda t: t.ping("https://a.test").ping("https://a.test"), {"pings": ("https://a.test",)}),
        (lambda t: t.expect_success_every("26h"), {"expect_success": 93600}),
    ],
)
def test_how(build, chain, fields):
    task = build(lambda schedule: chain(schedule.call(plain).daily()))
    hooks = {name: value for name, value in fields.items() if name in Hooks._fields}
    policy = {name: value for name, value in fields.items() if name not in hooks}
    assert (task.policy, task.hooks) == (Policy(**policy), Hooks(**hooks))


def test_environments_ignore_case(build):
    task = build(lambda schedule: schedule.call(plain).daily().environments("Staging"))
    assert [task.policy.runs_in(name) for name in ("staging", "Staging", "production")] == [1, 1, 0]
    assert build(lambda schedule: schedule.call(plain).daily()).policy.runs_in("anything")


@pytest.mark.parametrize(("failed", "full"), [(1, 2), (2, 4), (3, 8), (4, 10), (10**6, 10)])
def test_backoff_doubles_up_to_its_cap(failed, full):
    delays = {Retry(3, 2, 10, ()).delay(failed) for _ in range(20)}
    assert len(delays) > 1
    assert all(0.75 * full <= delay <= full for delay in delays)


def test_a_group_reaches_its_block_and_its_own_tasks_only():
    def define(schedule):
        with schedule.group().hourly().timeout(5) as group:
            schedule.shell("inside")
        schedule.shell("outside").daily()
        group.shell("through")
        group.isolated()

    tasks = collect(define, UTC)
    assert [(task.name, task.policy.timeout, task.policy.isolated) for task in tasks] == [
        ("inside", 5, True),
        ("outside", None, False),
        ("through", 5, True),
    ]


def test_the_innermost_setting_wins_and_hooks_add_up(build):
    def define(schedule):
        outer = schedule.group().hourly().weekdays().timeout(1).retry(1).before(plain).lock("db")
        with outer, schedule.group().timeout(2).timezone("Asia/Tokyo"):
            schedule.call(plain).daily().sundays().retry(3).before(with_run).lock("db")

    task = build(define)
    assert (task.timing.frequency.method, task.timing.weekdays) == ("daily", (0,))
    assert (task.policy.timeout, task.policy.retry.times, str(task.zone)) == (2, 3, "Asia/Tokyo")
    assert [hook.fn for hook in task.hooks.before] == [plain, with_run]
    assert task.policy.locks == (Lock("db", 0),)


def test_a_groups_mistake_is_reported_for_its_tasks(refusal):
    assert "task 'x': 'soon'" in refusal(lambda s: s.group().timeout("soon").shell("x").daily())


def test_annotations_that_only_a_type_checker_knows_are_not_evaluated(build):
    def job(account: Account, *, full: Flag = False):  # noqa: F821
        pass

    def hook(run: Run):  # noqa: F821
        pass

    task = build(lambda schedule: schedule.call(job, full=True).on_demand().after(hook))
    assert task.hooks.after[0].takes_run


def test_on_one_server_is_said_to_be_the_default(refusal):
    message = refusal(lambda schedule: schedule.shell("a").daily().on_one_server())
    assert "That is the default" in message and "on_every_server" not in message
