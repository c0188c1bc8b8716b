"""What a frequency and the options that narrow it add up to, whatever their order."""

from datetime import date, datetime, tzinfo
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from nexrun.text import join_words
from nexrun.triggers.business_days import BusinessRule
from nexrun.triggers.days import (
    EVERY_DAY,
    BusinessDays,
    Days,
    date_of,
    day_number,
    only_on,
    weekday_names,
)
from nexrun.triggers.times import clock_text, first_instant, last_instant
from nexrun.triggers.trigger import (
    Bounded,
    Calendar,
    Interval,
    LocalInterval,
    Once,
    Trigger,
    Untimed,
    Windows,
)
from nexrun.triggers.zones import DAY, to_datetime, to_instant

_WHOLE_DAY: Windows = ((0, DAY - 1),)
_FOREVER = 2**53
_MAX_ROLL_DAYS = 15_000  # more than `closed` can hold
# Any instant does to see whether a schedule ever comes due: the calendar repeats itself.
_SOME_INSTANT = 1_767_225_600_000


class Frequency(NamedTuple):
    """One frequency. `times` is None where it means midnight, unless `at` says otherwise."""

    method: str
    english: str = ""
    days: Days = EVERY_DAY
    times: tuple[int, ...] | None = None
    fixed: bool = True
    period: int = 0
    once: date | None = None
    untimed: Untimed | None = None
    cron: tuple[str, ...] = ()

    def __hash__(self) -> int:
        # Hashing up to 1,440 times would be most of the cost of defining a task.
        return hash((self.english, self.cron, self.once, self.times and self.times[:4]))


class Timing(NamedTuple):
    frequency: Frequency
    zone: tzinfo
    at: tuple[int, ...] = ()
    weekdays: tuple[int, ...] = ()
    between: Windows = ()
    unless_between: Windows = ()
    starting: date | None = None
    until: date | None = None
    shift: int = 0
    business: BusinessRule | None = None


@lru_cache(maxsize=4096)
def resolve(timing: Timing) -> tuple[Timing, Trigger]:
    """The trigger. The timing comes back too, so that equal tasks share one copy of each."""
    frequency, zone = timing.frequency, timing.zone
    if frequency.untimed is not None:
        if timing != Timing(frequency, zone):
            raise ValueError(
                f"{frequency.method}() has no time to narrow or spread; use .when() instead, "
                "or take it out of the group that does so"
            )
        return timing, frequency.untimed
    trigger = _narrowed(timing)
    first = 0 if timing.starting is None else first_instant(timing.starting, zone)
    last = _FOREVER if timing.until is None else last_instant(timing.until, zone)
    if first > last:
        raise ValueError(
            f"it starts on {timing.starting}, after it ends on {timing.until}; swap or correct them"
        )
    if timing.shift or first or last < _FOREVER:
        trigger = Bounded(trigger, timing.shift, first, last)
    since = first or (0 if timing.until or frequency.once else _SOME_INSTANT)
    if timing.business is not None and not frequency.once:
        since = max(since, timing.business.span[0] * DAY - DAY)
    if trigger.after(since - 1) is None:
        bound = first or (last if timing.until else since)
        raise ValueError(beyond_calendar(trigger, bound, bound) or _never(timing))
    return timing, trigger


def calendar_of(trigger: Trigger) -> tuple[BusinessRule, tzinfo] | None:
    inner = trigger.inner if isinstance(trigger, Bounded) else trigger
    if isinstance(inner, Calendar | LocalInterval) and isinstance(inner.days, BusinessDays):
        return inner.days.rule, inner.zone
    return None


def beyond_calendar(trigger: Trigger, first: float, last: float) -> str | None:
    """The error, if its calendar cannot tell which slots lie from `first` through `last`.

    A trigger has no slots out there, so whoever shows or runs them must ask this too.
    """
    if (found := calendar_of(trigger)) is None or not found[0].calendar.flags:
        return None
    (rule, zone), shift = found, 0
    if isinstance(trigger, Bounded):
        first, last, shift = max(first, trigger.first), min(last, trigger.last), trigger.shift
    begins, ends = map(date_of, rule.span)
    known = first_instant(begins, zone) + shift, last_instant(ends, zone) + shift
    if first > last or known[0] <= first <= last <= known[1]:
        return None
    return _unknown_days(rule)


def _unknown_days(rule: BusinessRule) -> str:
    begins, ends = map(date_of, rule.span)
    return (
        f"the calendar {rule.calendar.name!r} knows working days only from {begins} to {ends}; "
        "stay within those, or upgrade the holidays package"
    )


def _never(timing: Timing) -> str:
    frequency = timing.frequency
    what = repr(" ".join(frequency.cron)) if frequency.cron else f"{frequency.method}()"
    limits = [f"only {weekday_names(timing.weekdays)}"] if timing.weekdays else []
    for method, windows in (("between", timing.between), ("unless_between", timing.unless_between)):
        limits += [f"{method} {clock_text(a)} and {clock_text(b)}" for a, b in windows]
    for method, moment in (("starting", timing.starting), ("until", timing.until)):
        limits += [f"{method} {moment}"] if moment else []
    limits += ["business_days()"] if timing.business else []
    if limits:
        mend = "change a limit" + ", or give roll=" * bool(timing.business)
        return f"it would never run: {what} has no slot with {join_words(limits)}; {mend}"
    return f"it would never run: {what} names no day that exists; correct the day or the month"


def _narrowed(timing: Timing) -> Trigger:
    frequency, zone, business = timing.frequency, timing.zone, timing.business
    if timing.at and (frequency.times is not None or frequency.period or frequency.once):
        raise ValueError(
            f"{frequency.method}() already says at what time it runs; "
            "drop .at(), or use it with daily(), weekly(), monthly(), quarterly() or yearly()"
        )
    days = frequency.days
    if timing.weekdays:
        days = only_on(EVERY_DAY if frequency.method == "weekly" else days, timing.weekdays)
    windows = _windows(timing.between, timing.unless_between)
    if frequency.once is not None:
        slot = first_instant(frequency.once, zone)
        any_moment = LocalInterval(zone, days, False, Interval(1), windows)
        if any_moment.after(slot - 1) != slot:
            return Once(-1)
        return Once(_on_business_day(slot, zone, business) if business else slot)
    chosen = BusinessDays(days, business) if business else days
    if frequency.period:
        if business and business.roll and DAY % frequency.period:
            raise ValueError(
                "roll= keeps a slot's time of day, and this interval has other times each day; "
                "drop roll=, or use an interval that divides 24 hours, or weekly() or the like"
            )
        interval, narrowed = (
            Interval(frequency.period),
            (chosen, windows) != (EVERY_DAY, _WHOLE_DAY),
        )
        return LocalInterval(zone, chosen, False, interval, windows) if narrowed else interval
    times = timing.at or frequency.times or (0,)
    if windows != _WHOLE_DAY:
        times = tuple(time for time in times if any(a <= time <= b for a, b in windows))
    return Calendar(zone, chosen, frequency.fixed, times)


def _on_business_day(slot: int, zone: tzinfo, rule: BusinessRule) -> int:
    """A single slot, kept or rolled; or -1."""
    moment = to_datetime(slot, zone)
    day, (first, last) = day_number(moment), rule.span
    rolled = rule.next_day(lambda start: day if start <= day else None, day - _MAX_ROLL_DAYS)
    if not first <= day <= last or (rolled is None and rule.roll):
        raise ValueError(_unknown_days(rule))
    if rolled is None or rolled == day:
        return -1 if rolled is None else slot
    return to_instant(datetime.combine(date_of(rolled), moment.time()), zone)


def _windows(between: Windows, unless_between: Windows) -> Windows:
    """The parts of the day inside any of `between` and none of `unless_between`."""
    if not between and not unless_between:
        return _WHOLE_DAY

    def inside(time: int, spans: Windows) -> bool:
        return any(a <= time <= b if a <= b else not b < time < a for a, b in spans)

    edges = sorted({0, DAY}.union(*((a, b + 1) for a, b in between + unless_between)))
    return tuple(
        (opens, closes - 1)
        for opens, closes in pairwise(edges)
        if inside(opens, between or _WHOLE_DAY) and not inside(opens, unless_between)
    )
