"""`after` and `clear`, beside other libraries' timers."""

from functools import partial

from benchmarks.measure import against, in_process, in_turn, table

LIBRARIES = ("nexrun", "uvloop", "asyncio", "gevent", "APScheduler")


def compare(work, rounds):
    return in_turn({name: partial(in_process, "timers", work, name) for name in LIBRARIES}, rounds)


def row(label, results, key, target=None):
    ours, *others = figures = [results[name][key] for name in LIBRARIES]
    return [label, *figures, against(min(others) / ours, target) if target else ""]


precision = compare("precision", 5)
table(
    ["Work", *LIBRARIES, "Against the best"],
    [
        row("20 timers re-arming: p99 error, µs", precision, "p99", 8),
        row("... calls that came early", precision, "early"),
        row("... CPU, % of a core", precision, "cpu"),
        row("Set and clear 100,000: CPU for each, µs", compare("set_and_clear", 5), "us", 2),
        row(
            "Set and fire 100,000 in a second: CPU for each, µs",
            compare("set_and_fire", 5),
            "us",
            2,
        ),
        row("A million pending: bytes for each", compare("pending", 1), "bytes", 1),
    ],
)
print(f"Growth over ten million sets and clears: {in_process('timers', 'endless'):,} KB")
calls, first, last = in_process("timers", "drift")
print(f"A 10 ms tick, {calls:,} calls: {first:.0f} µs off its grid at first, {last:.0f} at last")
