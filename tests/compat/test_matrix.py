"""Each library, in each kind of process, through success, failure and a deadline.

docs/libraries.md has the resulting table.
"""

from pathlib import Path

import psutil
import pytest
import redis

from tests.harness import wait_for

JOBS = sorted(file.stem for file in (Path(__file__).parent / "jobs").glob("*.py"))
HOLD_THE_LOOP = ("numpy_job", "psycopg2_job")
START_A_THREAD = ("loguru_job", "opentelemetry_job")
APP = """
import threading
from {module} import job

def fail(): raise LookupError("as asked")

@app.command("threads", in_daemon=True)
def threads():
    print(sum(not isinstance(t, threading._DummyThread) for t in threading.enumerate()))

@app.schedule
def tasks(s):
    with s.group().yearly(){where}:
        s.call(job, 0, int).name("succeeded")
        s.call(job, 0, fail).name("failed")
        s.call(job, 600, int).name("timed_out").timeout(1.5)
"""


@pytest.mark.parametrize("where", ["", ".isolated()", ".isolated(preload=True)"])
@pytest.mark.parametrize("module", JOBS)
def test_nothing_is_left(site, sessions, redis_url, module, where):
    site.write(APP.format(module=module, where=where))
    if "preload" in where and module in START_A_THREAD:
        assert "leaves the thread" in site.refuses("check")
        return
    site.run("check")
    daemon, store = site.serve(), redis.from_url(redis_url)

    def in_use():
        return {
            "files": psutil.Process(daemon.worker).num_fds(),
            "threads": int(site.run("threads").stdout),
            "processes": len(psutil.Process(daemon.pid).children(recursive=True)),
            "sessions": len(sessions()),
            "busy sessions": sum(state != "idle" for state in sessions()),
            "redis clients": len(store.client_list()),
        }

    def run(outcome):
        result = site.json("schedule:run", outcome, code=None)
        assert result["outcome"] == outcome, result
        assert outcome != "failed" or result["reason"] == "LookupError: as asked"

    run("succeeded"), run("failed")  # pools fill, and libraries start their own threads
    wait_for(lambda: "active" not in sessions())
    usual = wait_for(lambda: (first := in_use()) == in_use() and first)
    assert usual["busy sessions"] == 0
    assert usual["sessions"] == (module == "sqlalchemy_job" and not where)
    for outcome in ("failed", "timed_out", "succeeded") * 2:
        run(outcome)
        wait_for(lambda: all(count <= usual[what] for what, count in in_use().items()))
    held = daemon.log("loop is held", task="timed_out")
    assert bool(held) == (module in HOLD_THE_LOOP and not where)
    assert daemon.worker == daemon.log("started")[0]["worker"] and daemon.stop() == 0
