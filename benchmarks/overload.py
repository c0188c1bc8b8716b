"""Twice the work that the daemon can do, for 20 seconds; then a tenth of it."""

import time
from collections import Counter

from benchmarks.measure import table, temporary_site
from tests.e2e.test_overload import APP

with temporary_site() as site:
    site.write(APP)
    daemon = site.serve("--log-level", "error", wait=False)
    site.wait_for_notes()
    answers, end = [], time.monotonic() + 20
    while (began := time.monotonic()) < end:
        assert "tasks" in site.json("status", code=None)
        answers.append((time.monotonic() - began) * 1000)
        time.sleep(0.5)
    site.tell()
    time.sleep(3)
    calm = site.history()[-1]["id"]
    time.sleep(5)
    daemon.stop()
    slots = Counter()
    for row in site.history():
        slots[
            "afterwards" if row["id"] > calm else "overloaded", row["outcome"], row["reason"] or ""
        ] += row["count"]
table(["When", "Outcome", "Reason", "Slots"], [(*key, count) for key, count in slots.items()])
print(f"`status` answered all {len(answers)} times, in at most {max(answers):.0f} ms")
