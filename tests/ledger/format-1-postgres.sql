-- Written by nexrun 0.1.0 through two kill -9s, with its instants moved back by 800 days.
CREATE SCHEMA nexrun;
CREATE TABLE nexrun.daemons (
    id bigint NOT NULL,
    host text NOT NULL,
    place text NOT NULL,
    pid bigint NOT NULL,
    role text NOT NULL,
    started bigint NOT NULL,
    seen bigint NOT NULL,
    stopped bigint
);
CREATE TABLE nexrun.details (
    run bigint NOT NULL,
    size bigint NOT NULL,
    attempts text NOT NULL,
    traceback text NOT NULL,
    output text NOT NULL
);
CREATE TABLE nexrun.kills (
    run bigint NOT NULL,
    reason text NOT NULL,
    stack text
);
CREATE TABLE nexrun.locks (
    name text NOT NULL,
    run bigint NOT NULL,
    daemon bigint NOT NULL
);
CREATE TABLE nexrun.meta (
    format bigint NOT NULL,
    next_run bigint NOT NULL,
    pauses bigint NOT NULL
);
CREATE TABLE nexrun.pauses (
    task text NOT NULL,
    since bigint NOT NULL,
    until bigint,
    reason text NOT NULL
);
CREATE TABLE nexrun.runs (
    id bigint NOT NULL,
    task bigint NOT NULL,
    kind smallint NOT NULL,
    slot bigint NOT NULL,
    last_slot bigint NOT NULL,
    count bigint DEFAULT 1 NOT NULL,
    started double precision,
    finished double precision,
    attempt bigint DEFAULT 1 NOT NULL,
    outcome text DEFAULT 'running'::text NOT NULL,
    reason text,
    daemon bigint NOT NULL,
    host text NOT NULL
);
CREATE TABLE nexrun.tasks (
    id bigint NOT NULL,
    name text NOT NULL,
    scope text NOT NULL,
    fingerprint text NOT NULL,
    zone text NOT NULL,
    since bigint NOT NULL,
    cursor bigint NOT NULL,
    spent text DEFAULT ''::text NOT NULL,
    trouble bigint DEFAULT 0 NOT NULL,
    keep_runs bigint NOT NULL,
    keep_days double precision NOT NULL,
    pruned bigint DEFAULT 0 NOT NULL
);
INSERT INTO nexrun.daemons VALUES (234654865965891, 'web-1', 'place', 8029, 'serve', 1729971188444, 1729971200181, 1729971200181);
INSERT INTO nexrun.daemons VALUES (102758113564767, 'web-1', 'place', 10876, 'serve', 1729971201652, 1729971204381, NULL);
INSERT INTO nexrun.details VALUES (15, 288, '[{"attempt": 1, "outcome": "failed", "reason": "OSError: no paper"}]', 'Traceback (most recent call last):
  File "/srv/shop/app.py", line 7, in report
    raise OSError("no paper")
OSError: no paper', 'héllo
[warning] attempt failed attempt=1 reason=''OSError: no paper'' retry_in=''0.0ms''
héllo
');
INSERT INTO nexrun.details VALUES (68, 288, '[{"attempt": 1, "outcome": "failed", "reason": "OSError: no paper"}]', 'Traceback (most recent call last):
  File "/srv/shop/app.py", line 7, in report
    raise OSError("no paper")
OSError: no paper', 'héllo
[warning] attempt failed attempt=1 reason=''OSError: no paper'' retry_in=''0.0ms''
héllo
');
INSERT INTO nexrun.details VALUES (120, 288, '[{"attempt": 1, "outcome": "failed", "reason": "OSError: no paper"}]', 'Traceback (most recent call last):
  File "/srv/shop/app.py", line 7, in report
    raise OSError("no paper")
OSError: no paper', 'héllo
[warning] attempt failed attempt=1 reason=''OSError: no paper'' retry_in=''0.0ms''
héllo
');
INSERT INTO nexrun.locks VALUES ('task long', 145, 102758113564767);
INSERT INTO nexrun.meta VALUES (1, 156, 1);
INSERT INTO nexrun.pauses VALUES ('paused', 1729971190140, NULL, 'vendor down');
INSERT INTO nexrun.runs VALUES (16, 4, 0, 1729971190000, 1729971190000, 1, 1729971190001.5718, 1729971190001.595, 1, 'succeeded', NULL, 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (15, 2, 0, 1729971190000, 1729971190000, 1, 1729971190000.6165, 1729971190001.927, 2, 'failed', 'OSError: no paper', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (17, 3, 0, 1729971190000, 1729971190000, 1, 1729971190000, NULL, 1, 'interrupted', 'the daemon died during the run', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (68, 2, 0, 1729971195000, 1729971195000, 1, 1729971195000.5908, 1729971195001.4568, 2, 'failed', 'OSError: no paper', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (122, 3, 0, 1729971200000, 1729971200000, 1, NULL, 1729971200000.722, 0, 'skipped', 'run 17 was still going', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (69, 4, 0, 1729971195000, 1729971200000, 2, NULL, 1729971200001.3857, 0, 'skipped', 'paused: vendor down', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (138, 1, 0, 1729971202800, 1729971202800, 1, 1729971202800.259, 1729971202800.2866, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (120, 2, 0, 1729971200000, 1729971200000, 1, 1729971200000.8027, 1729971200001.956, 2, 'failed', 'OSError: no paper', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (126, 1, 0, 1729971200300, 1729971201600, 14, NULL, 1729971201714, 0, 'missed', 'the daemon was down from 19:33:20 to 19:33:21', 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (125, 1, 0, 1729971200200, 1729971200200, 1, 1729971200200, NULL, 1, 'interrupted', 'the daemon died during the run', 234654865965891, 'web-1');
INSERT INTO nexrun.runs VALUES (136, 1, 0, 1729971202600, 1729971202600, 1, 1729971202600.2207, 1729971202600.2449, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (137, 1, 0, 1729971202700, 1729971202700, 1, 1729971202700.1626, 1729971202700.1812, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (1, 1, 2, 1729971188600, 1729971202500, 125, NULL, 1729971202500.303, 0, 'succeeded', 'older runs, pruned', 0, '');
INSERT INTO nexrun.runs VALUES (139, 1, 0, 1729971202900, 1729971202900, 1, 1729971202900.2363, 1729971202900.2585, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (140, 1, 0, 1729971203000, 1729971203000, 1, 1729971203000.2195, 1729971203000.2458, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (141, 1, 0, 1729971203100, 1729971203100, 1, 1729971203100.2605, 1729971203100.2854, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (142, 1, 0, 1729971203200, 1729971203200, 1, 1729971203200.2512, 1729971203200.274, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (143, 1, 0, 1729971203300, 1729971203300, 1, 1729971203300.2676, 1729971203300.2935, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (144, 1, 0, 1729971203400, 1729971203400, 1, 1729971203400.2058, 1729971203400.2246, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (145, 3, 1, 1729971203441, 1729971203441, 1, 1729971203442, NULL, 1, 'running', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (146, 1, 0, 1729971203500, 1729971203500, 1, 1729971203500.26, 1729971203500.2854, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (147, 1, 0, 1729971203600, 1729971203600, 1, 1729971203600.2551, 1729971203600.277, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (148, 1, 0, 1729971203700, 1729971203700, 1, 1729971203700.3225, 1729971203700.3406, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (149, 1, 0, 1729971203800, 1729971203800, 1, 1729971203800.5503, 1729971203800.583, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (150, 1, 0, 1729971203900, 1729971203900, 1, 1729971203900.2354, 1729971203900.259, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (151, 1, 0, 1729971204000, 1729971204000, 1, 1729971204000.3276, 1729971204000.3564, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (152, 1, 0, 1729971204100, 1729971204100, 1, 1729971204100.3235, 1729971204100.3516, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (153, 1, 0, 1729971204200, 1729971204200, 1, 1729971204200.3445, 1729971204200.3757, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (154, 1, 0, 1729971204300, 1729971204300, 1, 1729971204300.3372, 1729971204300.3665, 1, 'succeeded', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.runs VALUES (155, 1, 0, 1729971204400, 1729971204400, 1, 1729971204400, NULL, 1, 'running', NULL, 102758113564767, 'web-1');
INSERT INTO nexrun.tasks VALUES (2, 'report', '', '2cd7177a4a5adcc4', 'UTC', 1729971188519, 1729971200000, '', 3, 1000, 30, 0);
INSERT INTO nexrun.tasks VALUES (4, 'paused', '', '2cd7177a4a5adcc4', 'UTC', 1729971188519, 1729971200000, '', 0, 1000, 30, 0);
INSERT INTO nexrun.tasks VALUES (3, 'long', '', '395a4b8c841f6901', 'UTC', 1729971188519, 1729971200000, '', 3, 1000, 30, 0);
INSERT INTO nexrun.tasks VALUES (1, 'poll', '', '0dd2a3d2cd395cd6', 'UTC', 1729971188519, 1729971204400, '', 0, 2, 30, 135);
ALTER TABLE ONLY nexrun.daemons
    ADD CONSTRAINT daemons_pkey PRIMARY KEY (id);
ALTER TABLE ONLY nexrun.details
    ADD CONSTRAINT details_pkey PRIMARY KEY (run);
ALTER TABLE ONLY nexrun.kills
    ADD CONSTRAINT kills_pkey PRIMARY KEY (run);
ALTER TABLE ONLY nexrun.locks
    ADD CONSTRAINT locks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY nexrun.pauses
    ADD CONSTRAINT pauses_pkey PRIMARY KEY (task);
ALTER TABLE ONLY nexrun.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY nexrun.tasks
    ADD CONSTRAINT tasks_name_scope_key UNIQUE (name, scope);
ALTER TABLE ONLY nexrun.tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (id);
CREATE INDEX daemons_up ON nexrun.daemons USING btree (id) WHERE (stopped IS NULL);
CREATE INDEX locks_of_run ON nexrun.locks USING btree (run);
CREATE INDEX runs_failed ON nexrun.runs USING btree (id, task) WHERE ((outcome = 'failed'::text) OR (outcome = 'timed_out'::text) OR (outcome = 'interrupted'::text));
CREATE INDEX runs_folded ON nexrun.runs USING btree (task) WHERE (kind = 2);
CREATE INDEX runs_going ON nexrun.runs USING btree (id) WHERE (outcome = 'running'::text);
CREATE INDEX runs_of_task ON nexrun.runs USING btree (task, id, slot);
CREATE INDEX tasks_in_trouble ON nexrun.tasks USING btree (id) WHERE (trouble > 0);
