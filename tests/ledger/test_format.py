from contextlib import closing
from importlib.util import find_spec

import pytest

from nexrun.errors import NexrunError
from nexrun.ledger import schema
from nexrun.ledger.database import LedgerAccessError, LedgerError, LedgerFormatError, connect
from tests.harness import need
from tests.ledger.writing import SECOND, LedgerNode, spec_of
from tests.postgres import PASSWORD, Cable

STEP = "ALTER TABLE runs ADD COLUMN colour TEXT"


@pytest.mark.parametrize(
    ("words", "pinned"),
    [
        (lambda task: task.every_second(), "56658452cb7a9530"),
        (lambda task: task.daily_at("02:30"), "4f82fa2ad40f1f7d"),
        (lambda task: task.daily_at("02:30").timezone("Europe/Berlin"), "a575a4f3329ed7de"),
        (lambda task: task.cron("*/5 9-17 * * 1-5"), "93f7c27e10dfae38"),
        (lambda task: task.cron("0 0 L * *"), "6f9b27359608c4c7"),
        (lambda task: task.every("90s").weekdays().between("9:00", "17:00"), "235968df4684bfe7"),
        (lambda task: task.hourly().spread("10m"), "db67200fa0e9cb95"),
        (lambda task: task.daily().until("2030-01-01"), "bc2a1f7420f014f8"),
        (lambda task: task.once_at("2030-01-01 12:00"), "8caec201ee9121a1"),
        (lambda task: task.at_start(), "98790906fc94086a"),
    ],
)
def test_fingerprints_stay_as_users_ledgers_have_them(words, pinned):
    """Were one to change, an upgrade would take the schedule for new and catch nothing up."""
    assert spec_of(words).fingerprint == pinned


def test_a_migration_runs_once_and_keeps_the_history(node, connections, monkeypatch, t0):
    node.run(node.register(t0), [t0 + SECOND])
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, STEP))
    LedgerNode(connections())
    newer = LedgerNode(connections())
    assert newer.read(lambda db: db.query("SELECT outcome, colour FROM runs")) == [
        ("succeeded", None)
    ]


def test_a_migration_that_fails_changes_nothing(node, connections, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(LedgerError):
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, f"{STEP}; {STEP}"))
        LedgerNode(connections())
    assert node.read(schema.format_of) == len(schema.MIGRATIONS)
    node.change(lambda db: db.query(STEP))


def test_a_newer_format_is_neither_joined_nor_written_to(node, connections, t0):
    task = node.register(t0)
    node.change(lambda db: db.query("UPDATE meta SET format = 99"))
    for attempt in (lambda: LedgerNode(connections()), lambda: node.claim(task, t0 + SECOND)):
        with pytest.raises(LedgerFormatError, match=r"format 99.*upgrade nexrun"):
            attempt()
    assert node.rows() == []


def test_a_commit_reaches_the_disk_before_it_is_confirmed(node):
    if node.db.shared:
        node.db.query("SET synchronous_commit = off")
        assert node.change(lambda db: db.value("SHOW synchronous_commit")) == "on"
    else:
        assert node.db.value("PRAGMA journal_mode") == "wal"
        assert node.db.value("PRAGMA synchronous") == 2  # FULL


def test_owning_the_schema_is_right_enough(postgres):
    url = postgres.new_database(owner="admin")
    with closing(connect(url, None)) as db:
        with pytest.raises(LedgerAccessError, match="permission denied"):
            LedgerNode(db)
        postgres.sql("CREATE SCHEMA nexrun AUTHORIZATION nexrun", url.rpartition("/")[2])
        assert LedgerNode(db).claim(LedgerNode(db).register(0), SECOND)


def test_a_database_that_cannot_hold_all_text_is_refused(postgres, postgres_url):
    name = postgres_url.rpartition("/")[2]
    postgres.sql(f"CREATE DATABASE {name}_old OWNER nexrun TEMPLATE template0 ENCODING 'LATIN1'")
    with pytest.raises(LedgerAccessError, match="ENCODING 'UTF8'"):
        LedgerNode(connect(f"{postgres_url}_old", None))


def test_a_writer_that_is_cut_off_in_its_turn_does_not_stop_the_others(postgres_url):
    with Cable(postgres_url) as cable, closing(connect(postgres_url, None)) as db:
        node, frozen = LedgerNode(db), connect(cable.url, None)
        with pytest.raises(LedgerError), frozen.transaction():
            cable.cut()
            assert node.claim(node.register(0), SECOND)
            cable.mend()


@pytest.mark.parametrize("rest", ["@x@127.0.0.1/db", "/x@127.0.0.1/db", "%zz@127.0.0.1/db"])
def test_a_url_that_cannot_be_read_is_not_repeated(rest):
    need(find_spec("psycopg"), "psycopg")
    with pytest.raises(NexrunError, match="percent-encoded") as refusal:
        connect(f"postgresql://user:{PASSWORD}{rest}", None)
    assert PASSWORD not in str(refusal.value)
