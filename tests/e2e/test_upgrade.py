"""Ledgers of format 1, as the first release wrote them."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from nexrun.ledger import nodes, schema
from nexrun.ledger.database import connect
from nexrun.system.state import StateFolder
from tests.harness import ROOT, wait_for
from tests.ledger.audit import NOTE_SLOT, slot_of

APP = f"""{NOTE_SLOT}
@app.schedule
def tasks(s):
    s.call(note_slot).name("poll").every("100ms")
    s.call(int).name("report").every("5s").retry(1, backoff=0)
    s.call(int).name("long").every("10s").without_overlapping()
    s.call(note, "").name("paused").every("5s")
"""
TABLES = ("tasks", "runs", "details", "daemons", "pauses", "locks")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def db(request, site):
    """A connection to the site's ledger, which has format 1."""
    dump, url = (ROOT / f"tests/ledger/format-1-{request.param}.sql").read_text(), ""
    state = StateFolder(str(site.state))
    if request.param == "postgres":
        import psycopg

        url = site.env["NEXRUN_LEDGER"] = request.getfixturevalue("postgres_url")
        with psycopg.connect(url) as connection:
            connection.execute(dump)
    else:
        with closing(sqlite3.connect(state.touch("ledger.db"))) as connection:
            connection.executescript(dump)
    site.write(APP)
    with closing(connect(url, state, timeout=30)) as made:
        yield made


def read(db, fn):
    with db.transaction(writing=False):
        return fn(db)


def contents(db):
    return read(db, lambda db: [sorted(db.query(f"SELECT * FROM {name}")) for name in TABLES])


def test_it_is_read_as_it_is_and_then_served_whole(site, db):
    stored, before = contents(db), site.history()
    outcomes = {"succeeded", "failed", "interrupted", "skipped", "missed"}
    assert {row["outcome"] for row in before} == outcomes and len(before) == len(stored[1])
    logs = site.json("schedule:logs", "report")
    assert "héllo" in logs["output"] and logs["attempts"][0]["reason"] == "OSError: no paper"
    assert "vendor down" in site.run("schedule:why", "paused").stdout
    assert "failing" in site.run("schedule:list").stdout and "OK" in site.run("check").stdout
    assert contents(db) == stored
    site.run("schedule:pause", "long")
    assert read(db, schema.format_of) == 1

    site.write(APP.replace("s.call(", "s.group().keep(days=9999).call("))
    daemon = site.serve()
    site.wait_for_notes(3, "poll"), daemon.wait_for_log("a daemon had died")
    assert daemon.stop() == 0 and read(db, schema.format_of) == 2
    after = site.history()
    assert after[: len(before)] == before and site.json("schedule:logs", logs["id"]) == logs
    gap = next(row for row in after[len(before) :] if row["task"] == "poll" and row["count"] > 1)
    last = max(slot_of(row) for row in before if row["task"] == "poll")
    assert (gap["outcome"], slot_of(gap)) == ("missed", last + 100)
    assert min(map(int, site.notes("poll"))) > last and site.notes() == []
    assert read(db, lambda db: db.query("SELECT * FROM locks")) == []


@pytest.mark.slow
def test_only_serve_migrates_a_ledger_that_an_old_daemon_is_using(site, db):
    with db.transaction():
        (old,) = nodes.not_stopped(db)
        db.query(
            "UPDATE daemons SET seen = ? WHERE id = ?", int(time.time() * 1000) + 60_000, old.id
        )
    StateFolder(str(site.state)).locks.take(nodes.life_lock(old.id))
    assert "upgrade and restart that daemon first" in site.refuses("schedule:run", "report")
    assert "running" in site.run("schedule:history", "long").stdout
    assert read(db, schema.format_of) == 1
    site.serve()
    assert read(db, schema.format_of) == 2


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["ALTER TABLE meta_2", "CREATE TABLE alerts", "COMMIT"])
def test_a_migration_that_is_killed_halfway_loses_nothing(site, db, statement):
    source = f"""if True:
        import os
        from nexrun.ledger import schema
        from nexrun.ledger.database import connect
        from nexrun.system.state import StateFolder

        db = connect(os.environ.get("NEXRUN_LEDGER", ""), StateFolder(".nexrun"))
        query, die = db.query, lambda: os.kill(os.getpid(), 9)
        db.query = lambda sql, *values: die() if {statement!r} in sql else query(sql, *values)
        with db.transaction():
            schema.migrate(db)
    """
    stored = contents(db)
    assert subprocess.call([sys.executable, "-c", source], cwd=site.folder, env=site.env) == -9
    assert contents(db) == stored and read(db, schema.format_of) == 1
    site.serve()
    wait_for(lambda: site.notes("poll"))
