"""The ledger under real daemons: crashes, a file that cannot be written, and the reports."""

import random
import resource
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager

import psutil
import pytest

from tests.harness import need, wait_for
from tests.ledger.audit import NOTE_SLOT, audit

FAST = f"""{NOTE_SLOT}
@app.schedule
def tasks(schedule):
    schedule.call(note_slot).name("fast").every("100ms")
"""


def opened(site):
    return closing(sqlite3.connect(site.state / "ledger.db", timeout=30, isolation_level=None))


@contextmanager
def locked(site, daemon=None):
    with opened(site) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full(site, daemon):
    """No file of the scheduler's may grow past a size that the ledger has and the log has not."""
    need(hasattr(resource, "prlimit"), "prlimit")
    wal = site.state / "ledger.db-wal"
    size = wait_for(lambda: (size := wal.stat().st_size) > 300_000 and size)
    scheduler = psutil.Process(daemon.pid)
    before = scheduler.rlimit(resource.RLIMIT_FSIZE)
    scheduler.rlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    yield
    if daemon.process.poll() is None:
        scheduler.rlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
def test_kill_9_at_random_moments_doubles_and_loses_no_slot(site):
    site.write(FAST)
    for _ in range(10):
        daemon = site.serve()
        time.sleep(random.uniform(0, 0.3))  # not a wait: any moment will do
        daemon.kill()
    time.sleep(0.5)  # a quick restart misses nothing
    daemon = site.serve()
    site.more_notes("fast")
    daemon.stop()
    outcomes = audit(site.history(), site.notes("fast"), 100)
    assert outcomes["missed"] and not outcomes["running"]


@pytest.mark.parametrize("fault", [locked, full])
@pytest.mark.slow
def test_tasks_go_on_while_the_ledger_cannot_be_written(site, fault):
    site.write(FAST + "app.on_start(lambda: tick(20, lambda: note('', 'ticks')))")
    daemon = site.serve()
    with fault(site, daemon):
        assert "ledger.db" in daemon.wait_for_log("the ledger is down", level="error")["reason"]
        site.more_notes("fast")
        site.more_notes("ticks")
        assert "the ledger is down" in site.run("status", code=1).stdout
    daemon.wait_for_log("the ledger is back")
    site.more_notes("fast")
    daemon.stop()
    assert audit(site.history(), notes := site.notes("fast"), 100)["succeeded"] == len(notes)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [locked, full])
def test_a_crash_while_the_ledger_cannot_be_written_doubles_no_slot(site, fault):
    site.write(FAST.replace('"100ms")', '"100ms").catch_up("1h", every=True)'))
    daemon = site.serve()
    with fault(site, daemon):
        daemon.wait_for_log("the ledger is down")
        site.more_notes("fast", 5)
        daemon.kill()
    daemon = site.serve()
    site.more_notes("fast")
    daemon.stop()
    assert audit(history := site.history(), site.notes("fast"), 100)["interrupted"] >= 3
    assert any("could not be written" in (row["reason"] or "") for row in history)


SLOW_FSYNC = """
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(int call, int fd) {
    while (access("slow", F_OK) == 0) usleep(20000);
    return syscall(call, fd);
}
int fsync(int fd) { return slowly(SYS_fsync, fd); }
int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }
"""


@pytest.mark.slow
def test_a_disk_that_hangs_counts_as_a_ledger_that_cannot_be_written(site, tmp_path):
    need(shutil.which("gcc"), "gcc")
    site.env["LD_PRELOAD"] = library = str(tmp_path / "slow.so")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=SLOW_FSYNC, text=True, check=True)
    site.write(FAST)
    daemon = site.serve()
    site.tell("slow")
    assert "a write takes more than" in daemon.wait_for_log("the ledger is down")["reason"]
    site.more_notes("fast", 10)
    assert "the ledger is down" in site.run("status", code=1).stdout
    (site.folder / "slow").unlink()
    daemon.wait_for_log("the ledger is back")
    site.more_notes("fast")
    daemon.stop()
    assert audit(site.history(), notes := site.notes("fast"), 100)["succeeded"] == len(notes)


@pytest.mark.slow
def test_a_pause_holds_when_the_daemon_starts_on_a_locked_ledger(site):
    site.write(FAST)
    site.run("schedule:pause", "fast")
    with locked(site):
        assert site.serve().finished("fast")["reason"] == "paused"
    assert site.notes("fast") == []


def overwrite(site):
    (site.state / "ledger.db").write_bytes(b"not a database " * 1000)


def tear(site):
    with (site.state / "ledger.db").open("r+b") as file:
        file.seek(3 * 4096)
        file.write(b"\xff" * 4 * 4096)


def swap(site):
    (site.state / "ledger.db").unlink()
    with opened(site) as db:
        db.execute("CREATE TABLE meta (key, value)")


def advance_format(site):
    with opened(site) as db:
        db.execute("UPDATE meta SET format = 99")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "way_out"),
    [(overwrite, "backup"), (tear, "backup"), (swap, "backup"), (advance_format, "upgrade nexrun")],
)
def test_a_damaged_or_newer_ledger_is_left_as_it_is(site, harm, way_out):
    site.write(FAST)
    site.run("schedule:pause", "--for", "1ms")
    with opened(site) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    harm(site)
    before = (ledger := site.state / "ledger.db").read_bytes()
    for command in (["serve"], ["schedule:history", "fast"]):
        message = site.refuses(*command)
        assert str(ledger) in message and way_out in message
    assert ledger.read_bytes() == before and site.notes("fast") == []


@pytest.mark.slow
def test_history_logs_and_why_with_and_without_a_daemon(site):
    site.write("""
        def broken():
            print("about to fail")
            raise ValueError("no such report")

        @app.schedule
        def tasks(schedule):
            schedule.call(broken).at_start()
            schedule.call(wait_until_told).name("slow").every("200ms").without_overlapping()
            schedule.call(print).name("vendor").every("200ms")
    """)
    site.run("schedule:pause", "vendor", "--for", "2h", "--reason", "vendor down")
    daemon = site.serve()
    holder = daemon.finished("slow", 3)["reason"]
    wait_for(lambda: site.history("--failed"))
    for alive in (True, False):
        logs = site.run("schedule:logs", "broken").stdout
        assert "about to fail" in logs and 'raise ValueError("no such report")' in logs
        table = site.run("schedule:history", "--failed").stdout
        assert "ValueError: no such report" in table and ("interrupted" in table) != alive
        why = site.run("schedule:why", "slow").stdout
        assert holder.endswith("was still running") and f"skipped: {holder}" in why
        assert ("The daemon is not running since" in why) != alive
        daemon.kill()
    assert (
        ": vendor down" in site.run("schedule:why", "vendor").stdout.split("It is paused until")[1]
    )

    time.sleep(0.5)  # not a wait: the downtime itself
    daemon = site.serve()
    daemon.finished("vendor")
    missed = [row for row in site.history("vendor") if "was down" in str(row["reason"])][-1]
    [slot] = site.json("schedule:why", "vendor", "--at", missed["scheduled_for"])["slots"]
    assert "missed: the daemon was down from " in slot["text"]


@pytest.mark.slow
def test_a_live_daemon_prunes_and_still_counts_every_slot(site):
    site.write(FAST.replace('"100ms")', '"5ms").keep(runs=5)'))
    daemon = site.serve()
    wait_for(lambda: any(row["reason"] == "older runs, pruned" for row in site.history()))
    daemon.stop()
    successes = [row for row in site.history() if row["outcome"] == "succeeded"]
    assert len(successes) < sum(row["count"] for row in successes) == len(site.notes("fast"))
