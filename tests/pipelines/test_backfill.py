from functools import partial

import pytest

from nexrun.errors import NexrunError
from nexrun.operations import kills
from tests.pipelines.helpers import diamond, plan_backfill, progress, run_for, start_backfill
from tests.scheduler.rig import START, Rig

MINUTE = 60_000
PAST = [START - n * MINUTE for n in (5, 4, 3, 2, 1)]
STEPS = ("extract", "load", "rates", "report")
LEDGERS = pytest.mark.parametrize("hosts", [["one"], ["one", "two"]], ids=["one host", "fleet"])


@pytest.fixture
def rigs(tmp_path):
    return partial(Rig, tmp_path)


def past(rig, task):
    return [slot for slot in rig.slots(task) if slot < START]


def test_slots_run_oldest_first_and_one_at_a_time_each_with_its_followers(rigs):
    order = []
    rig = rigs(partial(diamond, takes=1, fails=lambda run: order.append(run.scheduled_for)))
    id = start_backfill(rig, rig.serve(), "extract", PAST[0], PAST[-1])
    rig.advance(17)
    assert [past(rig, name) for name in STEPS] == [PAST] * 4 and order == sorted(order)
    assert progress(rig, id) == ["succeeded", 5, 5, 0, 0]


def test_it_goes_on_from_the_steps_that_have_no_success_unless_all_are_asked_for(rigs):
    broken = {("load", 57), ("extract", 58)}
    rig = rigs(partial(diamond, fails=lambda run: (run.task, run.scheduled_for.minute) in broken))
    daemon = rig.serve()
    fill = partial(start_backfill, rig, daemon, "extract", PAST[0], PAST[-1])
    id = fill()
    rig.advance(5)
    assert progress(rig, id) == ["failed", 5, 5, 2, 4]
    broken.clear()
    rig.started.clear()
    *_, plans = plan_backfill(rig, daemon, "extract", PAST[0], PAST[-1])
    assert [plan.steps for plan in plans] == [[], [], ["load", "report"], list(STEPS), []]
    id = fill()
    rig.advance(5)
    assert progress(rig, id) == ["succeeded", 2, 2, 0, 0]
    assert [past(rig, name) for name in STEPS] == [PAST[3:4], PAST[2:4], PAST[3:4], PAST[2:4]]
    rig.started.clear()
    broken.add(("rates", 55))
    id = fill(everything=True)
    rig.advance(5)
    assert [past(rig, name) for name in STEPS] == [PAST, PAST, PAST, PAST[1:]]
    assert progress(rig, id) == ["failed", 5, 5, 1, 1]


def test_a_follower_is_filled_only_where_its_parents_have_succeeded(rigs):
    def define(task):
        task("north").every_minute()
        task("south").every_minute()
        task("sum").follows("north", "south")

    rig = rigs(define)
    daemon = rig.serve()
    run_for(rig, daemon, "south", PAST[1])
    start_backfill(rig, daemon, "north", PAST[0], PAST[2])
    rig.advance(5)
    assert past(rig, "sum") == [PAST[1]]
    assert rig.rows("sum")[-1].reason == "'south' has not run for this slot"
    *_, plans = plan_backfill(rig, daemon, "sum", PAST[0], PAST[3])
    assert [(plan.steps, plan.lacking) for plan in plans] == [
        *(([], ["south"]), ([], []), ([], ["south"]), ([], ["north", "south"]))
    ]
    start_backfill(rig, daemon, "south", PAST[0], PAST[2])
    rig.advance(5)
    start_backfill(rig, daemon, "sum", PAST[2], PAST[3], everything=True)
    rig.advance(5)
    assert past(rig, "sum") == [PAST[1], PAST[0], PAST[2], PAST[2]]


def test_filters_apply(rigs):
    rig = rigs(
        lambda task: task("job").every_minute().when(lambda run: run.scheduled_for.minute % 2)
    )
    id = start_backfill(rig, rig.serve(), "job", PAST[0], PAST[-1])
    rig.advance(5)
    assert past(rig, "job") == PAST[::2] and progress(rig, id) == ["succeeded", 5, 5, 0, 2]


@LEDGERS
@pytest.mark.parametrize(
    "limit",
    [
        lambda task: task.without_overlapping(),
        lambda task: task.without_overlapping("replace"),
        lambda task: task.without_overlapping("queue"),
        lambda task: task.lock("l"),
        lambda task: task.max_copies(1),
    ],
    ids=["skip", "replace", "queue", "lock", "copies"],
)
def test_it_costs_the_live_schedule_no_slot(rigs, limit, hosts):
    rig = rigs(lambda task: limit(task("job", takes=0.7).every("5s")), shared=len(hosts) > 1)
    daemons = [rig.serve(host) for host in hosts]
    id = start_backfill(rig, daemons[0], "job", START - 200_000, START - 1)
    rig.advance(98)
    assert progress(rig, id) == ["succeeded", 40, 40, 0, 0]
    live = [row for row in rig.rows("job") if row.slot > START]
    assert [row.outcome for row in live] == ["succeeded"] * 19
    assert max(row.started - row.slot for row in live) < 2500
    assert rig.most_inside["job", ""] == 1 or len(hosts) > 1


def test_it_does_not_repeat_a_live_slot_that_is_still_under_way(rigs):
    rig = rigs(partial(diamond, takes=10))
    daemon = rig.serve()
    rig.advance(65)
    id = start_backfill(rig, daemon, "extract", START + 1, START + MINUTE)
    rig.advance(40)
    assert [rig.slots(name) for name in STEPS] == [[START + MINUTE]] * 4
    assert progress(rig, id) == ["succeeded", 1, 1, 0, 0]


def test_it_does_not_repeat_a_slot_that_the_next_daemon_catches_up(rigs):
    rig = rigs(lambda task: task("job", takes=3).every_minute().catch_up("1h", every=True))
    daemon = rig.serve()
    daemon.stop()
    rig.advance(300)
    id = start_backfill(rig, daemon, "job", START + 1, START + 5 * MINUTE)
    rig.serve()
    rig.advance(40)
    assert rig.slots("job") == [START + n * MINUTE for n in range(1, 6)]
    assert progress(rig, id)[0] == "succeeded"


def test_pruning_makes_it_refuse_only_where_the_outcome_is_unknown(rigs):
    broken = {10, 11}
    rig = rigs(
        lambda task: (
            task("job", fails=lambda run: run.scheduled_for.timestamp() - START / 1000 in broken)
            .every_second()
            .keep(runs=1)
        )
    )
    daemon = rig.serve()
    rig.advance(150)
    with pytest.raises(NexrunError, match=r"whether 'job' succeeded for 18 slots .* --all"):
        plan_backfill(rig, daemon, "job", START + 1000, START + 20_000)
    broken.clear()
    for first, last, count in ((10_000, 11_000, 2), (-300_000, -1000, 300)):
        id = start_backfill(rig, daemon, "job", START + first, START + last)
        rig.advance(150)
        assert progress(rig, id) == ["succeeded", count, count, 0, 0]
        assert not [row for row in rig.rows("job") if (row.slot, row.kind) == (START + last, 4)]
        *_, plans = plan_backfill(rig, daemon, "job", START + first, START + last)
        assert [plan.steps for plan in plans] == [[]] * count


@pytest.mark.parametrize("everything", [False, True])
def test_it_goes_on_from_a_queued_step_that_was_run_by_hand(rigs, everything):
    rig = rigs(diamond)
    daemon = rig.serve()
    with rig.ledger() as ledger:
        ledger.pause("load", None, "")
    id = start_backfill(rig, daemon, "extract", PAST[0], PAST[0], everything=everything)
    rig.advance(2)
    run_for(rig, daemon, "load", PAST[0])
    assert [past(rig, name) for name in STEPS] == [PAST[:1]] * 4
    assert progress(rig, id) == ["succeeded", 1, 1, 0, 0]


def test_a_stopped_host_does_not_hold_it_up(rigs):
    def define(task):
        task("load").every_minute()
        task("flush").follows("load").on_every_server()

    rig = rigs(define, shared=True)
    rig.serve("two").stop()
    id = start_backfill(rig, rig.serve("one"), "load", PAST[0], PAST[-1])
    rig.advance(5)
    assert progress(rig, id)[0] == "succeeded" and rig.slots("flush", "one") == PAST


def test_an_old_slot_that_a_crash_cuts_keeps_its_row(rigs):
    rig = rigs(lambda task: task("job", takes=5).daily())
    daemon = rig.serve()
    id = start_backfill(rig, daemon, "job", START - 100 * 1440 * MINUTE, START - 98 * 1440 * MINUTE)
    rig.advance(1)
    daemon.kill()
    rig.serve()
    rig.advance(100)
    assert rig.rows("job")[0].reason == "the daemon died during the run"
    assert progress(rig, id) == ["failed", 2, 2, 1, 0]


def test_a_kill_ends_it_and_its_run(rigs):
    rig = rigs(partial(diamond, takes=2))
    daemon = rig.serve()
    id = start_backfill(rig, daemon, "extract", PAST[0], PAST[-1])
    rig.advance(9.5)
    with rig.ledger() as ledger:
        ledger.daemons = lambda: [daemon.scheduler.writer.me]
        assert len(kills.kill_from_outside(ledger, str(id))) == 3
    daemon.scheduler.membership.poll()
    rig.advance(30)
    assert progress(rig, id)[:3] == ["cancelled", 5, 1]
    assert [row.outcome for row in rig.rows("load")] == ["succeeded", "cancelled"]
    assert past(rig, "extract") == PAST[:2] and past(rig, "report") == PAST[:1]
    assert not rig.db.query("SELECT 1 FROM joins WHERE waits = 1")


def test_it_ends_when_its_task_leaves_the_code(rigs):
    rig = rigs(partial(diamond, takes=2))
    daemon = rig.serve()
    id = start_backfill(rig, daemon, "extract", PAST[0], PAST[-1])
    rig.advance(3)
    rig.define = lambda task: task("other").daily()
    daemon.start_worker()
    rig.advance(10)
    assert progress(rig, id)[0] == "cancelled" and not rig.db.query("SELECT 1 FROM backfill_slots")
