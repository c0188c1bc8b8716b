"""What nobody tuned: other kinds of run, the cache, each command and each page."""

import json
import subprocess
import sys
import time
from http.cookiejar import CookieJar
from statistics import median
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from benchmarks import daemons
from benchmarks.measure import table, temporary_site
from nexrun import Cache
from nexrun.system.state import StateFolder
from tests.harness import free_port

SETUP = """
import asyncio
def sleeps(): job(); time.sleep(0.1)
def prints(): job(); print("one line")
async def awaits(): job(); await asyncio.sleep(0)
"""
KINDS = {
    "plain, log level warning": {},
    "plain, default logging": {"level": "info"},
    "with a deadline": {"task": "call(job).timeout(9)"},
    "with a retry policy and two hooks": {"task": "call(job).retry(2).before(int).after(int)"},
    "without_overlapping": {"task": "call(job).without_overlapping()"},
    "sleeps 100 ms": {"task": "call(sleeps)"},
    "prints a line, default logging": {"task": "call(prints)", "level": "info"},
    "async": {"task": "call(awaits)"},
}
APP = """
late = []
last = []
def beat():
    late.append(time.monotonic() - last.pop() - 0.002)
    last.append(time.monotonic())
app.on_start(lambda: (last.append(time.monotonic()), tick(2, beat)))

@app.command("held", in_daemon=True)
def held():
    print(max(late) * 1000)
    late.clear()

@app.schedule
def tasks(s):
    for n in range({count}):
        s.call(print, "x").name(f"task-{{n}}").cron(f"{{n % 60}} {{n // 60 % 24}} 1 * *")
"""
COMMANDS = [
    *("status", "schedule:list", "schedule:history", "schedule:run task-1", "schedule:logs task-1"),
    *(
        "schedule:why task-1",
        "schedule:pause task-2",
        "schedule:resume task-2",
        "timer:list",
        "top",
    ),
    *("cache:clear", "check", "reload"),
]
PAGES = ["/", "/timeline", "/task?name=task-1", "/runs/1", "/metrics", "/healthz"]


def ms(fn, rounds=5):
    def once():
        began = time.perf_counter()
        fn()
        return (time.perf_counter() - began) * 1000

    return median(once() for _ in range(rounds))


def interfaces(count):
    """For each command and page: its time, and the longest that the loop was held meanwhile."""
    with temporary_site() as site:
        site.write(APP.format(count=count))
        site.serve("--http", port := free_port())
        browser = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))
        browser.addheaders = [
            ("Authorization", f"Bearer {(site.state / 'http-token').read_text()}")
        ]
        actions = {f"`{line}`": lambda line=line: site.run(*line.split()) for line in COMMANDS}
        for page in PAGES:
            actions[f"GET `{page}`"] = lambda p=page: browser.open(
                f"http://127.0.0.1:{port}{p}"
            ).read()
        found = {}
        for name, action in actions.items():
            site.run("held")
            found[name] = (ms(action), json.loads(site.run("held").stdout))
        return found


def child_run(task):
    with temporary_site() as site:
        site.write(f'app.schedule(lambda s: s.{task}.name("t").every(0.5))')
        daemon = site.serve()
        daemon.finished("t", 11)
        return median(line["duration_ms"] for line in daemon.log("run finished"))


found = {kind: daemons.runs(1000, 1, 5, setup=SETUP, **how) for kind, how in KINDS.items()}
table(
    ["1,000 runs due together", "CPU for each, µs", "Median lateness, ms"],
    [(kind, result["cpu"], result["median"]) for kind, result in found.items()],
)

with temporary_site() as site:
    state = StateFolder(str(site.state))
    cache, keys = Cache(lambda: state, 2**26), [f"key-{n}" for n in range(10_000)]
    table(
        ["One at a time", "ms"],
        [
            ("a shell run of `true`", child_run('shell("true")')),
            ("an isolated run", child_run("call(int).isolated()")),
            ("`cache.set`", ms(lambda: [cache.set(key, key) for key in keys]) / len(keys)),
            ("`cache.get`", ms(lambda: [cache.get(key) for key in keys]) / len(keys)),
        ],
    )

small, large = interfaces(10), interfaces(10_000)
table(
    ["Command or page, ms", "10 tasks", "10,000 tasks", "Longest hold of the loop, 10,000"],
    [(name, small[name][0], *large[name]) for name in small],
)
celery = [sys.executable, "-m", "celery", "--version"]
peer = ms(lambda: subprocess.run(celery, check=True, stdout=subprocess.DEVNULL))
print(f"`celery --version`: {peer:.0f} ms, which is {peer / small['`status`'][0]:.1f}x `status`")
