-- A ledger as format 1 wrote it. Never edit this: add a file for each new format.
BEGIN TRANSACTION;
CREATE TABLE daemons (
        id INTEGER PRIMARY KEY, host TEXT NOT NULL, place TEXT NOT NULL, pid BIGINT NOT NULL,
        role TEXT NOT NULL, started BIGINT NOT NULL, seen BIGINT NOT NULL, stopped BIGINT);
INSERT INTO "daemons" VALUES(1,'one','one',1,'serve',1800000010000,1800000010000,NULL);
CREATE TABLE details (
        run INTEGER PRIMARY KEY, size BIGINT NOT NULL,
        attempts TEXT NOT NULL, traceback TEXT NOT NULL, output TEXT NOT NULL);
INSERT INTO "details" VALUES(5,71,'[{"attempt": 1, "outcome": "failed", "reason": "first"}]','Traceback','hello
');
CREATE TABLE kills (run INTEGER PRIMARY KEY, reason TEXT NOT NULL, stack TEXT);
CREATE TABLE locks (name TEXT PRIMARY KEY, run BIGINT NOT NULL, daemon BIGINT NOT NULL);
CREATE TABLE meta (format BIGINT NOT NULL, next_run BIGINT NOT NULL, pauses BIGINT NOT NULL);
INSERT INTO "meta" VALUES(1,6,1);
CREATE TABLE pauses (
        task TEXT PRIMARY KEY, since BIGINT NOT NULL, until BIGINT, reason TEXT NOT NULL);
INSERT INTO "pauses" VALUES('task',1800000000000,NULL,'vendor down');
CREATE TABLE runs (
        id INTEGER PRIMARY KEY, task BIGINT NOT NULL, kind SMALLINT NOT NULL,
        slot BIGINT NOT NULL, last_slot BIGINT NOT NULL, count BIGINT NOT NULL DEFAULT 1,
        started DOUBLE PRECISION, finished DOUBLE PRECISION, attempt BIGINT NOT NULL DEFAULT 1,
        outcome TEXT NOT NULL DEFAULT 'running', reason TEXT,
        daemon BIGINT NOT NULL, host TEXT NOT NULL);
INSERT INTO "runs" VALUES(1,1,2,1800000001000,1800000002000,2,NULL,1800000002005.5,0,'succeeded','older runs, pruned',0,'');
INSERT INTO "runs" VALUES(3,1,0,1800000003000,1800000003000,1,1800000003000.5,1800000003005.5,1,'succeeded',NULL,1,'one');
INSERT INTO "runs" VALUES(4,1,0,1800000004000,1800000005000,2,NULL,1800000010000.0,0,'missed','no daemon was running this task',1,'one');
INSERT INTO "runs" VALUES(5,1,0,1800000006000,1800000006000,1,1800000006000.5,1800000006005.5,2,'failed','boom',1,'one');
CREATE TABLE tasks (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, scope TEXT NOT NULL, fingerprint TEXT NOT NULL,
        zone TEXT NOT NULL, since BIGINT NOT NULL, cursor BIGINT NOT NULL,
        spent TEXT NOT NULL DEFAULT '', trouble BIGINT NOT NULL DEFAULT 0,
        keep_runs BIGINT NOT NULL, keep_days DOUBLE PRECISION NOT NULL,
        pruned BIGINT NOT NULL DEFAULT 0, UNIQUE (name, scope));
INSERT INTO "tasks" VALUES(1,'task','','56658452cb7a9530','UTC',1800000010000,1800000006000,'',3,1000,30.0,2);
CREATE INDEX tasks_in_trouble ON tasks (id) WHERE trouble > 0;
CREATE INDEX runs_of_task ON runs (task, id, slot);
CREATE INDEX runs_going ON runs (id) WHERE outcome = 'running';
CREATE INDEX runs_failed ON runs (id, task)
        WHERE outcome = 'failed' OR outcome = 'timed_out' OR outcome = 'interrupted';
CREATE INDEX runs_folded ON runs (task) WHERE kind = 2;
CREATE INDEX daemons_up ON daemons (id) WHERE stopped IS NULL;
CREATE INDEX locks_of_run ON locks (run);
COMMIT;
