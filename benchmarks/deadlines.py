"""How soon runaways end, and whether a tick keeps time beside a busy core or a full pipe."""

import json
import os
import re
import time

from benchmarks.measure import table, temporary_site
from tests.e2e.test_deadlines import RUNAWAYS, STUBBORN

KINDS = ["sleeps", "spins", "regex", "child_spins", "async_sleeps", "async_spins"]
TICKING = """
import json
from benchmarks.contestants import percentile
late = []

def burn():
    while True:
        pass

@app.on_start
def watch():
    start = time.monotonic()
    tick(10, lambda: late.append((time.monotonic() - start) % 0.01 * 1000))
    after(2000, late.clear)
    after(12_000, lambda: note(json.dumps([len(late), percentile(late, 99), max(late)])))

app.schedule(lambda s: s.{task})
"""


def overrun(task):
    with temporary_site() as site:
        line = f'app.schedule(lambda s: s.{task}.name("t").at_start().timeout(0.5))'
        site.write(RUNAWAYS + STUBBORN + line)
        ended = site.serve().finished("t")
        return ended["outcome"], ended["duration_ms"] - 500


def ticking(task):
    with temporary_site() as site:
        site.write(TICKING.format(task=task))
        _, unread = os.pipe()
        site.serve(wait=False, stdout=unread, stderr=unread)
        time.sleep(13)
        return json.loads(site.wait_for_notes()[0])


tasks = {kind: f"call({kind})" for kind in KINDS + re.findall(r"def (\w+)", STUBBORN)}
tasks |= {"isolated, spins": "call(spins).isolated()", "shell": 'shell("sleep 99")'}
tasks |= {"isolated, stuck in C": "call(sum, range(10**18)).isolated()"}
table(
    ["Job, with a 0.5 s deadline", "Outcome", "Ended after the deadline, ms"],
    [(kind.replace("_", " "), *overrun(task)) for kind, task in tasks.items()],
)
table(
    ["A 10 ms tick for 10 s, beside", "Calls", "p99 lateness, ms", "Worst, ms"],
    [
        ("nothing", *ticking("call(int).yearly()")),
        ("an isolated job burning a core", *ticking("call(burn).at_start().isolated()")),
        ("a full log pipe", *ticking('call(print, "x" * 3000).every("5ms")')),
    ],
)
