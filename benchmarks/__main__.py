import runpy
import sys

USUAL = (
    *("timers", "peers", "deadlines", "held", "isolated", "failures", "everyday"),
    *("overload", "reloads", "history", "fleet", "entries", "million_entries", "pipelines"),
    "dashboard",
)
LONG = ("soak", "crashes", "chaos", "entry_crashes")

names, sys.argv = sys.argv[1:] or USUAL, sys.argv[:1]
if unknown := set(names) - {*USUAL, *LONG}:
    sys.exit(f"No benchmark {unknown.pop()!r}. There are: {', '.join(USUAL + LONG)}")
for name in names:
    print(f"\n## {name}\n", flush=True)
    runpy.run_module(f"benchmarks.{name}", run_name="__main__")
