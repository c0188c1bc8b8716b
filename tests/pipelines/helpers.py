from nexrun.ledger.models import EntryRef
from nexrun.operations import backfill
from nexrun.scheduler.run import Run
from nexrun.triggers.times import iso


def diamond(task, **work):
    task("extract", **work).every_minute()
    task("load", **work).follows("extract")
    task("rates", **work).follows("extract")
    task("report", **work).follows("load", "rates")


def story(rig, task):
    return [(row.slot, row.outcome, row.reason) for row in rig.rows(task)]


def run_for(rig, daemon, task, slot):
    """As `schedule:run --for`."""
    run = Run(daemon.scheduler.tasks[task], slot)
    rig.clock.spawn(daemon.scheduler.run_manually, run, EntryRef.of_step())
    rig.advance(2)


def plan_backfill(rig, daemon, task, first, last, everything=False):
    spec = daemon.scheduler.specs[task]
    bounds = iso(first, spec.zone), iso(last, spec.zone)
    with rig.ledger() as ledger:
        wanted = backfill.find_slots(spec, *bounds, ledger.now)
        key = backfill.key_in_ledger(ledger, wanted)
        return key, wanted, everything, backfill.plan(ledger, key, wanted, everything)


def start_backfill(rig, daemon, *what, **options):
    planned = plan_backfill(rig, daemon, *what, **options)
    with rig.ledger() as ledger:
        id = backfill.start(ledger, *planned)
    daemon.scheduler.entries.poll()
    return id


def progress(rig, id):
    with rig.ledger() as ledger:
        state = backfill.progress(ledger, id)
    return [state[key] for key in ("outcome", "slots", "done", "failed", "skipped")]
