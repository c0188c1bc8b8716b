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
    # Each table needs a primary key, or a publication of all tables forbids updating it.
    # `runs` is not touched, so only the history of tasks in trouble adds to its time.
    """
    CREATE TABLE meta_2 (
        id BIGINT PRIMARY KEY, format BIGINT NOT NULL, next_run BIGINT NOT NULL,
        pauses BIGINT NOT NULL, next_alert BIGINT NOT NULL, environment TEXT NOT NULL,
        pipelines BIGINT NOT NULL);
    INSERT INTO meta_2 SELECT 1, format, next_run, pauses, 1, '', 0 FROM meta;
    DROP TABLE meta;
    ALTER TABLE meta_2 RENAME TO meta;
    ALTER TABLE tasks ADD COLUMN retries BIGINT NOT NULL DEFAULT 0;
    ALTER TABLE tasks ADD COLUMN contested BIGINT NOT NULL DEFAULT 0;
    ALTER TABLE tasks ADD COLUMN ended BIGINT;
    ALTER TABLE tasks ADD COLUMN trouble_since BIGINT;
    ALTER TABLE tasks ADD COLUMN trouble_reason TEXT NOT NULL DEFAULT '';
    ALTER TABLE tasks ADD COLUMN quiet_until BIGINT NOT NULL DEFAULT 0;
    ALTER TABLE tasks ADD COLUMN alert_at BIGINT;
    ALTER TABLE tasks ADD COLUMN failures BIGINT NOT NULL DEFAULT 0;
    ALTER TABLE tasks ADD COLUMN recoveries BIGINT NOT NULL DEFAULT 0;
    ALTER TABLE tasks ADD COLUMN last_success DOUBLE PRECISION;
    UPDATE tasks SET last_success = (
        SELECT max(finished) FROM runs WHERE task = tasks.id AND outcome = 'succeeded')
        WHERE trouble > 0;
    UPDATE tasks SET trouble_since = (
        SELECT min(slot) FROM runs WHERE task = tasks.id AND slot > coalesce(last_success, 0)
        AND outcome IN ('failed', 'timed_out', 'interrupted', 'missed')) WHERE trouble > 0;
    UPDATE tasks SET alert_at = (SELECT max(seen) FROM daemons) + 86400000 WHERE trouble > 0;
    CREATE INDEX tasks_contested ON tasks (id) WHERE contested = 1;
    CREATE INDEX tasks_to_alert ON tasks (alert_at) WHERE alert_at IS NOT NULL;
    CREATE TABLE waits (run {key} PRIMARY KEY, reason TEXT NOT NULL, due BIGINT, released BIGINT);
    CREATE INDEX waits_released ON waits (run) WHERE released IS NOT NULL;
    CREATE TABLE alerts (
        receiver TEXT NOT NULL, id BIGINT NOT NULL, content TEXT NOT NULL, host TEXT NOT NULL,
        created BIGINT NOT NULL, daemon BIGINT NOT NULL, due BIGINT NOT NULL DEFAULT 0,
        tries BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (receiver, id));
    CREATE TABLE schedules (fingerprint TEXT PRIMARY KEY, content TEXT NOT NULL);
    CREATE TABLE definitions (
        task BIGINT NOT NULL, host TEXT NOT NULL, fingerprint TEXT NOT NULL,
        introduced BIGINT NOT NULL, PRIMARY KEY (task, host));
    CREATE TABLE unrecorded (
        scope TEXT PRIMARY KEY, after BIGINT NOT NULL, through BIGINT NOT NULL);
    CREATE TABLE entries (
        task {text} NOT NULL, key {text} NOT NULL, due DOUBLE PRECISION NOT NULL,
        schedule TEXT NOT NULL, zone TEXT NOT NULL, expires BIGINT NOT NULL,
        version BIGINT NOT NULL, arguments TEXT NOT NULL, PRIMARY KEY (key, task)) {clustered};
    CREATE INDEX entries_due ON entries (task, due, key) WHERE due >= 0;
    CREATE TABLE entry_runs (
        run {key} PRIMARY KEY, task {text} NOT NULL, key {text} NOT NULL,
        begun BIGINT NOT NULL DEFAULT 0, schedule TEXT NOT NULL, zone TEXT NOT NULL,
        expires BIGINT NOT NULL, version BIGINT NOT NULL, arguments TEXT NOT NULL);
    CREATE INDEX entry_runs_of_key ON entry_runs (key, task, run);
    CREATE TABLE cancels (run {key} PRIMARY KEY);
    CREATE TABLE unknown_tasks (name TEXT PRIMARY KEY, alerted BIGINT NOT NULL);
    CREATE TABLE follows (
        task BIGINT NOT NULL, parent BIGINT NOT NULL, shift BIGINT NOT NULL,
        parent_shift BIGINT NOT NULL, per_run BIGINT NOT NULL, PRIMARY KEY (task, parent));
    CREATE TABLE joins (
        task BIGINT NOT NULL, slot BIGINT NOT NULL, succeeded TEXT NOT NULL, waits BIGINT NOT NULL,
        PRIMARY KEY (task, slot)) {clustered};
    CREATE TABLE queued_steps (
        task BIGINT NOT NULL, slot BIGINT NOT NULL, cause BIGINT NOT NULL, key TEXT NOT NULL,
        zone TEXT NOT NULL, backfill BIGINT NOT NULL, rerun BIGINT NOT NULL,
        PRIMARY KEY (task, slot, cause)) {clustered};
    CREATE TABLE steps (
        run {key} PRIMARY KEY, task BIGINT NOT NULL, slot BIGINT NOT NULL,
        last_slot BIGINT NOT NULL, key TEXT NOT NULL, zone TEXT NOT NULL,
        backfill BIGINT NOT NULL, rerun BIGINT NOT NULL, is_range BIGINT NOT NULL);
    CREATE INDEX steps_of_slot ON steps (task, is_range, last_slot);
    CREATE TABLE backfills (
        id {key} PRIMARY KEY, task BIGINT NOT NULL, first_slot BIGINT NOT NULL,
        last_slot BIGINT NOT NULL, everything BIGINT NOT NULL, total BIGINT NOT NULL,
        done BIGINT NOT NULL DEFAULT 0, failed BIGINT NOT NULL DEFAULT 0,
        skipped BIGINT NOT NULL DEFAULT 0, slot BIGINT, outcome TEXT NOT NULL DEFAULT 'running',
        finished BIGINT);
    CREATE TABLE backfill_slots (
        backfill BIGINT NOT NULL, slot BIGINT NOT NULL, succeeded TEXT NOT NULL,
        PRIMARY KEY (backfill, slot)) {clustered}
    """,
)
# It is true of every entry. A query that says so reads them in order of time, and any other finds
# them by key: otherwise PostgreSQL may look for each key by walking through all of a task's.
BY_TIME = "due >= 0"
FAILED = "(outcome = 'failed' OR outcome = 'timed_out' OR outcome = 'interrupted')"
# For one task's rows. Only its index has this order: given `id` alone, PostgreSQL may look for a
# rare task by walking through every other task's runs.
OLDEST_FIRST, NEWEST_FIRST = "ORDER BY id, slot", "ORDER BY id DESC, slot DESC"


def format_of(db: Database) -> int:
    db.format = known_format(db, db.value("SELECT format FROM meta") if db.has_tables() else 0)
    return db.format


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
        for statement in ";".join(MIGRATIONS[found:]).format_map(db.dialect).split(";"):
            db.query(statement)
        db.query("UPDATE meta SET format = ?", len(MIGRATIONS))
        db.format = len(MIGRATIONS)
        db.tune()
