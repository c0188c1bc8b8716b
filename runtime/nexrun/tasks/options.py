"""The options that narrow a frequency or say how a task runs, shared by tasks and groups."""

from collections.abc import Callable, Iterable
from datetime import date, tzinfo
from typing import Self, get_args
from urllib.parse import urlsplit

from nexrun.tasks.calendars import parse_business_days
from nexrun.tasks.frequencies import Day, FrequencyOptions, flatten, parse_weekdays
from nexrun.tasks.naming import parse_name
from nexrun.tasks.signatures import check_callable, signature_error
from nexrun.tasks.task import Filter, Hook, Lock, Overlap, Retry, type_name
from nexrun.tasks.usage_errors import explain_wrong_arguments
from nexrun.text import did_you_mean, join_words, quoted
from nexrun.triggers.business_days import Roll
from nexrun.triggers.durations import Duration, parse_duration, parse_timeout
from nexrun.triggers.times import Moment, Time, parse_moment, parse_time
from nexrun.triggers.zones import parse_zone

Callback = Callable[..., object]
Errors = type[BaseException] | tuple[type[BaseException], ...]


@explain_wrong_arguments
class TaskOptions(FrequencyOptions):
    __slots__ = ()

    def at(self, time: Time, *more: Time) -> Self:
        """Replace the midnight of `daily`, `weekly`, `monthly` and the like."""
        return self._add("at", lambda: tuple(map(parse_time, flatten((time, *more)))))

    def days(self, *days: Day | Iterable[Day]) -> Self:
        """Only on these days of the week: names, or cron's numbers."""
        return self._add("weekdays", parse_weekdays, *days)

    def weekdays(self) -> Self:
        return self.days("1-5")

    def weekends(self) -> Self:
        return self.days("6-7")

    def mondays(self) -> Self:
        return self.days(1)

    def tuesdays(self) -> Self:
        return self.days(2)

    def wednesdays(self) -> Self:
        return self.days(3)

    def thursdays(self) -> Self:
        return self.days(4)

    def fridays(self) -> Self:
        return self.days(5)

    def saturdays(self) -> Self:
        return self.days(6)

    def sundays(self) -> Self:
        return self.days(0)

    def business_days(
        self,
        calendar: str | None = None,
        *,
        closed: Iterable[str | date] | str | date = (),
        roll: Roll | None = None,
    ) -> Self:
        """Only on the working days of a country, a subdivision or a market; else Monday to Friday.

        With `roll`, a slot on another day moves to the next or the previous working day.
        """
        return self._set("business_days", parse_business_days, calendar, closed, roll)

    def between(self, start: Time, end: Time) -> Self:
        """Only slots from `start` through `end`, which may lie across midnight."""
        return self._add("between", _window, start, end)

    def unless_between(self, start: Time, end: Time) -> Self:
        return self._add("unless_between", _window, start, end)

    def starting(self, moment: Moment) -> Self:
        return self._set("starting", parse_moment, moment)

    def until(self, moment: Moment) -> Self:
        """No slot after this moment; a plain date includes its whole day."""
        return self._set("until", parse_moment, moment)

    def timezone(self, zone: str | tzinfo) -> Self:
        return self._set("timezone", parse_zone, zone)

    def spread(self, duration: Duration) -> Self:
        """Move every slot later by a stable part of `duration`, derived from the name."""
        return self._set("spread", parse_duration, duration)

    def when(self, fn: Callback) -> Self:
        """Skip the slot unless `fn` returns something true at that moment."""
        return self._add("filters", lambda: Filter(_hook(fn), True))

    def skip(self, fn: Callback) -> Self:
        """Skip the slot if `fn` returns something true at that moment."""
        return self._add("filters", lambda: Filter(_hook(fn), False))

    def environments(self, *names: str | Iterable[str]) -> Self:
        """Only where NEXRUN_ENV, by default "production", is one of these."""
        return self._set("environments", _environments, names)

    def description(self, text: str) -> Self:
        return self._set("description", str, text)

    def timeout(self, duration: Duration) -> Self:
        """The deadline of each attempt."""
        return self._set("timeout", parse_duration, duration)

    def without_overlapping(self, policy: Overlap = "skip") -> Self:
        """While a run is under way, skip new slots, queue one, or replace the run."""
        return self._set("overlap", _overlap, policy)

    def max_copies(self, count: int) -> Self:
        """How many runs of the task may go at once; further slots are skipped."""
        return self._set("max_copies", whole_number, "max_copies", count, 1)

    def lock(self, name: str, wait: Duration | None = None) -> Self:
        """Never run beside another holder of this lock. Skip the slot after `wait`, or at once."""
        return self._add("locks", lambda: Lock(parse_name(name), parse_timeout(wait or 0)))

    def retry(
        self, times: int, backoff: Duration = 1, on: Errors = BaseException, cap: Duration = "10m"
    ) -> Self:
        """Try up to `times` more times. The wait starts at `backoff` and doubles up to `cap`."""
        return self._set("retry", _retry, times, backoff, on, cap)

    def catch_up(self, window: Duration, every: bool = False) -> Self:
        """After downtime run the latest slot within `window` or, with `every`, each of them."""
        return self._set("catch_up", parse_timeout, window)._set("catch_up_every", bool, every)

    def isolated(self, *, preload: bool = False) -> Self:
        """Run as plain Python in a process of its own, which `preload` forks from a loaded one."""
        self._set("isolated", bool, True)
        return self._set("preload", bool, True) if preload else self

    def on_every_server(self) -> Self:
        """On a shared ledger, run on each host instead of on one."""
        return self._set("on_every_server", bool, True)

    def keep(self, runs: int | None = None, days: float | None = None) -> Self:
        """Keep this many successes in the ledger, and other outcomes for this many days."""
        if runs is not None:
            self._set("keep_runs", whole_number, "keep(runs=)", runs, 1)
        if days is not None:
            self._set("keep_days", _days, days)
        return self

    def before(self, fn: Callback) -> Self:
        """Call `fn` before the first attempt. If it raises, the run fails."""
        return self._add("before", _hook, fn)

    def after(self, fn: Callback) -> Self:
        """Call `fn` when the run has ended, whatever its outcome."""
        return self._add("after", _hook, fn)

    def on_success(self, fn: Callback) -> Self:
        return self._add("on_success", _hook, fn)

    def on_failure(self, fn: Callback) -> Self:
        """Call `fn` when the last attempt has failed or timed out."""
        return self._add("on_failure", _hook, fn)

    def ping(self, url: str) -> Self:
        """Report each run's start and end to a monitor that speaks healthchecks.io's protocol."""
        return self._add("pings", parse_http_url, url)

    def expect_success_every(self, duration: Duration) -> Self:
        """Alert when this long passes without a successful run."""
        return self._set("expect_success", parse_duration, duration)


def whole_number(what: str, value: object, least: int) -> int:
    if type(value) is not int or not least <= value <= 10**9:
        raise ValueError(f"{what} takes a whole number from {least} up, not {quoted(value)}")
    return value


def parse_http_url(url: object) -> str:
    text = url.strip() if isinstance(url, str) else ""
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise ValueError("the monitor's URL must be complete, and start with http:// or https://")


def _days(days: object) -> float:
    if isinstance(days, bool) or not isinstance(days, int | float) or not 0 < days <= 36500:
        raise ValueError(f"keep(days=) takes a number above 0, up to 36500, not {quoted(days)}")
    return days


def _window(start: object, end: object) -> tuple[int, int]:
    return parse_time(start), parse_time(end)


def _environments(names: Iterable[object]) -> tuple[str, ...]:
    return tuple(sorted({parse_name(name).lower() for name in flatten(names)}))


def _overlap(policy: object) -> str:
    known, given = get_args(Overlap), str(policy).strip().lower()
    if given not in known:
        raise ValueError(
            f"the overlap policy is {join_words(map(repr, known), 'or')}, not {quoted(policy)}."
            f"{did_you_mean(given, known)}"
        )
    return given


def _retry(times: object, backoff: object, on: object, cap: object) -> Retry:
    errors = flatten([on])
    kinds = [kind for kind in errors if isinstance(kind, type) and issubclass(kind, BaseException)]
    if kinds != errors:
        raise ValueError(f"retry(on=) takes exception classes, not {quoted(on)}")
    first = parse_timeout(backoff)
    longest = max(first, parse_duration(cap))
    return Retry(whole_number("retry()", times, 0), first, longest, tuple(map(type_name, kinds)))


def _hook(fn: Callback) -> Hook:
    check_callable(fn)
    takes_run = signature_error(fn, 0) is not None
    if takes_run and signature_error(fn, 1):
        raise ValueError(f"{quoted(fn)} must take no arguments, or one: the run")
    return Hook(fn, takes_run)
