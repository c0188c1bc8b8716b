"""The tables, and the steps from one format to the next. Instants are in milliseconds."""

from nexrun.ledger.database import Database, LedgerFormatError

# To change the format, append a step. Never edit one: users' ledgers have been through it.
MIGRATIONS = (
    """
    CREATE TABLE meta (format BIGINT NOT NULL, next_run BIGINT NOT NULL, pauses BIGINT NOT NULL);
    INSERT INTO meta VALUES (0, 1, 0);
    CREATE TABLE tasks (
        id {key} PRIMARY KEY, name TEXT NOT NULL, scope TEXT NOT NULL, fingerprint TEXT NOT NULL,
        zone TEXT NOT NULL, since BIGINT NOT NULL, cursor BIGINT NOT NULL,
        spent TEXT NOT NULL DEFAULT '', trouble BIGINT NOT NULL DEFAULT 0,
        keep_runs BIGINT NOT NULL, keep_days DOUBLE PRECISION NOT NULL,
        pruned BIGINT NOT NULL DEFAULT 0, UNIQUE (name, scope));
    CREATE INDEX tasks_in_trouble ON tasks (id) WHERE trouble > 0;
    CREATE TABLE runs (
        id {key} PRIMARY KEY, task BIGINT NOT NULL, kind SMALLINT NOT NULL,
        slot BIGINT NOT NULL, last_slot BIGINT NOT NULL, count BIGINT NOT NULL DEFAULT 1,
        started DOUBLE PRECISION, finished DOUBLE PRECISION, attempt BIGINT NOT NULL DEFAULT 1,
        outcome TEXT NOT NULL DEFAULT 'running', reason TEXT,
        daemon BIGINT NOT NULL, host TEXT NOT NULL);
    CREATE INDEX runs_of_task ON runs (task, id, slot);
    CREATE INDEX runs_going ON runs (id) WHERE outcome = 'running';
    CREATE INDEX runs_failed ON runs (id, task)
        WHERE outcome = 'failed' OR outcome = 'timed_out' OR outcome = 'interrupted';
    CREATE INDEX runs_folded ON runs (task) WHERE kind = 2;
    CREATE TABLE details (
        run {key} PRIMARY KEY, size BIGINT NOT NULL,
        attempts TEXT NOT NULL, traceback TEXT NOT NULL, output TEXT NOT NULL);
    CREATE TABLE daemons (
        id {key} PRIMARY KEY, host TEXT NOT NULL, place TEXT NOT NULL, pid BIGINT NOT NULL,
        role TEXT NOT NULL, started BIGINT NOT NULL, seen BIGINT NOT NULL, stopped BIGINT);
    CREATE INDEX daemons_up ON daemons (id) WHERE stopped IS NULL;
    CREATE TABLE locks (name TEXT PRIMARY KEY, run BIGINT NOT NULL, daemon BIGINT NOT NULL);
    CREATE INDEX locks_of_run ON locks (run);
    CREATE TABLE pauses (
        task TEXT PRIMARY KEY, since BIGINT NOT NULL, until BIGINT, reason TEXT NOT NULL);
    CREATE TABLE kills (run {key} PRIMARY KEY, reason TEXT NOT NULL, stack TEXT)
    """,
)
FAILED = "(outcome = 'failed' OR outcome = 'timed_out' OR outcome = 'interrupted')"
# For one task's rows. Only its index has this order: given `id` alone, PostgreSQL may look for a
# rare task by walking through every other task's runs.
OLDEST_FIRST, NEWEST_FIRST = "ORDER BY id, slot", "ORDER BY id DESC, slot DESC"


def format_of(db: Database) -> int:
    return known_format(db, db.value("SELECT format FROM meta") if db.has_tables() else 0)


def known_format(db: Database, found: int) -> int:
    if found > len(MIGRATIONS):
        raise LedgerFormatError(
            f"the ledger {db.name} has format {found}, from a newer nexrun, and was left as it is; "
            f"this one reads up to format {len(MIGRATIONS)}, so upgrade nexrun"
        )
    return found


def migrate(db: Database) -> None:
    """Bring the ledger up to date, inside the caller's transaction."""
    if (found := format_of(db)) < len(MIGRATIONS):
        db.prepare()
        for statement in ";".join(MIGRATIONS[found:]).format(key=db.key_type).split(";"):
            db.query(statement)
        db.query("UPDATE meta SET format = ?", len(MIGRATIONS))
