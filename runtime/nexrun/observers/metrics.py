"""Prometheus metrics. A run only adds to a few numbers; the text is made when it is asked for."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from nexrun.protocol.status_page import HELD_SECONDS
from nexrun.scheduler.events import Event
from nexrun.scheduler.run import Source
from nexrun.scheduler.scheduler import Scheduler
from nexrun.version import __version__

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MAX_TASKS = 10_000
_DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400)
_DELAY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30, 300)
_OUTCOMES = ("succeeded", "failed", "timed_out", "cancelled", "skipped")


class _Histogram:
    """The client's own takes a lock and walks its buckets, for each value."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, name: str, meaning: str) -> Metric:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, meaning, buckets, self._sum)


class _Tally:
    __slots__ = ("duration", "runs")

    def __init__(self) -> None:
        # A series that first appears at 1 shows no increase, so these two begin at 0.
        self.runs = {"succeeded": 0, "failed": 0}
        self.duration: float | None = None


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._durations, self._delays = _Histogram(_DURATION_BUCKETS), _Histogram(_DELAY_BUCKETS)
        self._tallies: dict[str, _Tally] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(pid=self._worker_pid, registry=self._registry)
        ProcessCollector("nexrun_scheduler", registry=self._registry)
        scheduler.events.listen(self._count, "run_finished")

    def exposition(
        self, successes: Mapping[str, float], troubles: Mapping[str, str]
    ) -> Iterator[bytes]:
        """In small pieces. Tasks' lines are written here: the client takes ten times as long."""
        yield generate_latest(self._registry)
        runs, durations, succeeded, troubled = families = [
            [f"# HELP nexrun_task_{name} {meaning}\n# TYPE nexrun_task_{name} {kind}\n"]
            for name, kind, meaning in (
                ("runs_total", "counter", "Runs of a task that this daemon finished."),
                ("last_duration_seconds", "gauge", "How long its last run on this host took."),
                ("last_success_timestamp_seconds", "gauge", "When it last succeeded, on any host."),
                ("trouble", "gauge", "1 while it is failing, overdue or missed."),
            )
        ]
        unused = _Tally()
        for name in list(islice(self._scheduler.tasks, _MAX_TASKS)):
            label = name.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
            task, tally = f'task="{label}"', self._tallies.get(name, unused)
            for outcome, count in tally.runs.items():
                runs.append(f'nexrun_task_runs_total{{{task},outcome="{outcome}"}} {count}\n')
            if tally.duration is not None:
                durations.append(
                    f"nexrun_task_last_duration_seconds{{{task}}} {tally.duration:g}\n"
                )
            if at := successes.get(name):
                succeeded.append(
                    f"nexrun_task_last_success_timestamp_seconds{{{task}}} {at / 1000:.3f}\n"
                )
            if kind := troubles.get(name):
                troubled.append(f'nexrun_task_trouble{{{task},kind="{kind}"}} 1\n')
            yield b""
        for lines in families:
            yield "".join(lines).encode(errors="replace")

    def collect(self) -> Iterator[Metric]:
        scheduler, worker = self._scheduler, self._scheduler.dispatcher.current
        runs = CounterMetricFamily("nexrun_runs", "Runs this daemon recorded.", labels=["outcome"])
        for outcome in dict.fromkeys([*self._runs, *scheduler.lost]):
            runs.add_metric([outcome], self._runs[outcome] + scheduler.lost[outcome])
        yield runs
        yield self._durations.family(
            "nexrun_run_duration_seconds", "From a run's start to its end."
        )
        yield self._delays.family("nexrun_run_lateness_seconds", "From a slot to its run's start.")
        for name, meaning, value in (
            ("tasks", "Tasks that are scheduled.", len(scheduler.tasks)),
            ("runs_in_progress", "Runs that are running or waiting.", len(scheduler.executor.runs)),
            ("timers", "The app's pending timers.", worker.report["timers"] if worker else 0),
            ("loop_lag_seconds", "How late the worker's loop is.", worker and worker.lag_seconds()),
            ("worker_up", "1 while a worker has the app loaded.", worker is not None),
            ("ledger_up", "1 while the ledger can be written.", scheduler.writer.error is None),
        ):
            yield GaugeMetricFamily(f"nexrun_{name}", meaning, value or 0)
        yield self._holds()
        build = GaugeMetricFamily("nexrun_build_info", "The version of nexrun.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build

    def _holds(self) -> Metric:
        meaning = "For how long a task, or other code, has held a worker's loop."
        family = GaugeMetricFamily("nexrun_worker_held_seconds", meaning, labels=["task"])
        longest: dict[str, float] = {}
        for worker in self._scheduler.dispatcher.workers:
            _, seconds, run = worker.hold()
            if seconds > HELD_SECONDS:
                task = run.spec.name if run else ""
                longest[task] = max(seconds, longest.get(task, 0))
        for task, seconds in longest.items():
            family.add_metric([task], seconds)
        return family

    def _worker_pid(self) -> int:
        worker = self._scheduler.dispatcher.current
        return worker.pid if worker else 0

    def _count(self, event: Event) -> None:
        if (run := event.run) is None:
            return
        if (tally := self._tallies.get(name := run.spec.name)) is None:
            tally = self._new_tally(name)
        outcome = run.outcome
        self._runs[outcome] += 1
        tally.runs[outcome] = tally.runs.get(outcome, 0) + 1
        if run.started and run.finished:
            tally.duration = max(0.0, run.finished - run.started) / 1000
            self._durations.add(tally.duration)
            if run.source is not Source.MANUAL and not run.is_step:
                self._delays.add(max(0.0, run.started - run.slot) / 1000)

    def _new_tally(self, name: str) -> _Tally:
        """Tasks may come and go for months, so those that went are forgotten now and then."""
        tasks = self._scheduler.tasks
        if len(self._tallies) > 2 * len(tasks) + 100:
            self._tallies = {name: t for name, t in self._tallies.items() if name in tasks}
        tally = self._tallies[name] = _Tally()
        return tally
