"""Whether a run gets another attempt, and when."""

from math import ceil

from nexrun.ledger.models import past_attempt
from nexrun.protocol.messages import Result, StepDone
from nexrun.scheduler.run import Run, RunEnded
from nexrun.text import storable
from nexrun.triggers.times import moment_text, zone_text

_MAX_ATTEMPTS_KEPT = 50


def is_due(run: Run, reply: StepDone) -> bool:
    policy, result = run.spec.policy, reply.result
    if not (policy.retry and result and run.started) or (run.cancel_reason and not run.interrupted):
        return False
    if not run.may_retry:
        return False
    if result.outcome == "interrupted":
        return run.attempt <= policy.retries_after_cut
    failed = result.outcome in ("failed", "timed_out") and not reply.hooks_called
    wanted = not set(policy.retry.on).isdisjoint(result.error_types)
    return failed and wanted and run.attempt <= policy.retry.times


def plan(run: Run, failure: Result, now: float, at_least_seconds: float) -> float:
    """Note the attempt that has ended, and when the next is due. Returns the seconds until then."""
    assert run.spec.policy.retry is not None
    reason, traceback = storable(failure.reason or ""), storable(failure.traceback)
    started = run.attempt_started or run.started
    past = past_attempt(run.attempt, failure.outcome, reason, started, now, traceback)
    run.attempts = [*run.attempts[1 - _MAX_ATTEMPTS_KEPT :], past]
    delay = 0.0 if failure.outcome == "interrupted" else run.spec.policy.retry.delay(run.attempt)
    delay = max(delay, at_least_seconds)
    run.due, run.traceback, run.has_waited = int(now + delay * 1000), failure.traceback, True
    when = moment_text(ceil(run.due / 1000) * 1000, run.spec.zone, int(now))
    run.waiting = f"for attempt {run.attempt + 1}, due {when} {zone_text(run.due, run.spec.zone)}"
    return delay


def seconds_left(run: Run, now: float) -> float:
    """No longer than was planned, since the clock may have been set back meanwhile."""
    due = run.due or 0
    return (due - max(now, run.attempts[-1].get("finished") or due)) / 1000


def with_last_failure(run: Run, ending: Result) -> RunEnded:
    last = "attempt {attempt} {outcome}: {reason}".format(**run.attempts[-1])
    return RunEnded(ending.outcome, f"{ending.reason}; {last}")
