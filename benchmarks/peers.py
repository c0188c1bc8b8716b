"""The whole product beside other schedulers. It redraws docs/performance.svg."""

from functools import partial

from benchmarks import daemons
from benchmarks.chart import draw
from benchmarks.measure import against, in_process, in_turn, table

apscheduler = partial(in_process, "schedulers", "apscheduler_runs")
DEFINERS = ("nexrun", "APScheduler", "Celery beat", "huey")


def defining(distinct):
    define = partial(in_process, "schedulers", "define")
    return in_turn({name: partial(define, name, 10_000, distinct) for name in DEFINERS}, 5)


burst = in_turn(
    {
        "nexrun": partial(daemons.runs, 10_000, 3, 2),
        "APScheduler": partial(apscheduler, 10_000, 3, 2),
        "with cron triggers": partial(apscheduler, 10_000, 3, 2, False, True),
    },
    5,
)
burst |= in_turn({"on SQLite": partial(apscheduler, 10_000, 20, 1, True)}, 1)
assert [found["runs"] for found in burst.values()] == [20_000] * 3 + [10_000], burst
alone = in_turn(
    {
        "nexrun": partial(daemons.runs, 1, 0.05, 200),
        "APScheduler": partial(apscheduler, 1, 0.05, 200),
    },
    5,
)
same, distinct = defining(False), defining(True)

rows = [
    (label, found["nexrun"][key], found["APScheduler"][key], target)
    for label, found, key, target in [
        ("CPU for each run, 10,000 due together, µs", burst, "cpu", 4),
        ("Median start lateness in that burst, ms", burst, "median", 8),
        ("p99 start lateness of a lone task, ms", alone, "p99", 2),
        ("Defining a task, µs", same, "us", 4),
        ("Memory for a task, bytes", same, "bytes", 2),
        ("Defining one, every expression different, µs", distinct, "us", 1),
    ]
]
table(
    ["Work", "nexrun", "APScheduler", "Better by"],
    [(label, ours, theirs, against(theirs / ours, target)) for label, ours, theirs, target in rows],
)
table(
    ["The burst on APScheduler", "CPU, µs", "Better by", "Median lateness, ms", "Better by"],
    [
        [name]
        + [
            cell
            for key, target in (("cpu", 4), ("median", 8))
            for cell in (burst[name][key], against(burst[name][key] / burst["nexrun"][key], target))
        ]
        for name in ("with cron triggers", "on SQLite")
    ],
)
table(
    ["Defining a task", *DEFINERS],
    [
        [label, *(found[name][key] for name in DEFINERS)]
        for label, found, key in [
            ("µs", same, "us"),
            ("bytes", same, "bytes"),
            ("µs, every expression different", distinct, "us"),
            ("bytes, every expression different", distinct, "bytes"),
        ]
    ],
)
draw(rows, "docs/performance.svg")

aged = daemons.runs(10_000, 1, 100, task="call(job).keep(runs=50)", warm_up=100)
print("With a full history that is being pruned:", end=" ")
print("{cpu:.1f} µs for each run, {median:.0f} ms late, {runs:,} runs\n".format(**aged))

small, large = daemons.at_rest(10_000, 60), daemons.at_rest(100_000, 0)
many = daemons.runs(100_000, 15, 1)
assert many["runs"] == 100_000, many
pairs = [
    ("Start, s", small["start"], large["start"]),
    ("Memory at rest, MB", small["memory"], large["memory"]),
    ("CPU for one burst, s", burst["nexrun"]["cpu"] / 100, many["cpu"] / 10),
    ("Memory with all due together, MB", burst["nexrun"]["memory"], many["memory"]),
]
table(
    ["Tasks", "10,000", "100,000", "Growth"],
    [(*pair, f"{pair[2] / pair[1]:.1f}x") for pair in pairs],
)
print(f"Idle with 10,000 tasks: {small['wake-ups']:.2f} wake-ups a second")
