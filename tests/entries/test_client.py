"""`Client` on real ledgers, with no daemon."""

import asyncio
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexrun import AsyncClient, Client, NexrunError, ScheduleError
from nexrun.ledger import entries
from nexrun.tasks.entry import KEYWORDS, parse_entry

SOON = datetime(2040, 1, 1, tzinfo=UTC)
SCALARS = st.none() | st.booleans() | st.integers() | st.text()
JSON = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"args": [{"when": SOON}]}, r"args\[0\]\['when'\] is datetime"),
        ({"args": [float("nan")]}, "is nan, which JSON cannot hold"),
        ({"kwargs": {"price": Decimal(1)}}, r"kwargs\['price'\] is Decimal"),
        ({"args": [{1: 2}]}, "has the key 1"),
        ({"args": [{1, 2}]}, "JSON cannot hold"),
        ({"args": "17"}, "args is a list"),
        ({"args": ["\ud800"]}, "not valid Unicode"),
        ({"args": LOOP}, "nested more than 100 deep"),
        ({"args": ["é" * 131_072]}, "the limit is 262,144"),
        ({"at": datetime(2040, 1, 1)}, "has no time zone"),
        ({"at": "next week"}, "not a date and time"),
        ({"cron": "0 9 * * *"}, "needs a timezone"),
        ({"cron": "0 25 * * *", "timezone": "UTC"}, "the hour must be from 0 to 23"),
        ({"cron": "0 0 30 2 *", "timezone": "UTC"}, "would never run"),
        ({"cron": "@daily", "timezone": "Asia/Tokio"}, "Did you mean 'Asia/Tokyo'"),
        ({"delay": 0, "every": "1h"}, "delay and every each say when"),
        ({"delay": "soon"}, "not a duration"),
        ({"key": ""}, "not a key"),
        ({"key": "a\nb"}, "not a key"),
    ],
)
def test_mistakes_raise_in_the_caller(keywords, message):
    with pytest.raises(ScheduleError, match=message):
        Client(state_dir="/nonexistent").schedule("job", **keywords)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYWORDS), JSON | st.datetimes() | st.timedeltas()))
def test_any_keywords_are_stored_or_refused_cleanly(keywords):
    try:
        entry = parse_entry(1.8e12, **keywords)
    except ScheduleError as error:
        assert len(str(error)) < 500
    else:
        assert entry.key and entry.arguments.encode()


def test_arguments_come_back_equal(client):
    @settings(derandomize=True, max_examples=25, deadline=None, database=None)
    @given(st.lists(JSON, max_size=3), st.dictionaries(st.text(), JSON, max_size=3))
    def check(args, kwargs):
        keywords = {"args": args, "kwargs": kwargs}
        keys = [client.schedule("job", **keywords), *client.schedule_many("job", [keywords] * 2)]
        assert [client.get("job", key)[2:4] for key in keys] == [(args, kwargs)] * 3

    check()
    odd = "'; -- %s ? \\ {} :v0 😀"
    client.schedule_many(odd, [{"key": odd, "args": [(odd, "\0\x1f")]}, {"key": 17}])
    assert client.get(odd, odd).args == [[odd, "\0\x1f"]] and client.cancel(odd, "17")


def test_a_batch_is_stored_whole_or_not_at_all(client):
    with pytest.raises(ScheduleError, match=r"entries\[1\]: there is no keyword 'dely'"):
        client.schedule_many("job", [{"key": "a"}, {"dely": 5}])
    assert client.schedule_many("job", []) == [] == list(client.list())
    twice = [{"key": "a", "args": [n]} for n in (1, 2)]
    assert client.schedule_many("job", twice) == ["a", "a"]
    assert [entry.args for entry in client.list()] == [[2]]


@pytest.mark.parametrize("sorted_rows", [20_000, 5])
def test_lists_are_soonest_first_across_pages_and_tasks(client, monkeypatch, sorted_rows):
    monkeypatch.setattr(entries, "_MAX_SORTED_ROWS", sorted_rows)
    chance, stored = random.Random(1), []
    for task in ("b", "a", "É"):
        times = {f"{chance.choice('xXé%')}{n}": chance.randrange(4) for n in range(300)}
        client.schedule_many(
            task, [{"key": k, "at": SOON + timedelta(n)} for k, n in times.items()]
        )
        stored += [(SOON + timedelta(n), task, key) for key, n in times.items()]
    for task, prefix in ((None, ""), ("a", ""), (None, "x"), (None, "%"), ("É", "é1")):
        listed = [(e.next, e.task, e.key) for e in client.list(task, prefix=prefix)]
        wanted = [one for one in stored if task in (None, one[1]) and one[2].startswith(prefix)]
        assert listed == sorted(wanted) and listed


def test_threads_and_forks_share_a_client(client):
    def store(name):
        for n in range(20):
            client.schedule("job", key=f"{name}-{n}")

    store("parent")
    children = []
    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(store, n) for n in range(3)]
        for n in range(2):
            if not (pid := os.fork()):
                try:
                    store(f"child{n}")
                    client.close()
                finally:
                    os._exit(0)
            children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    assert [thread.result() for thread in threads] == [None] * 3
    assert len(list(client.list())) == 120


def test_the_async_client_has_the_same_calls(client, url, tmp_path):
    async def main(other):
        await asyncio.gather(*(other.schedule("job", key=n, delay=n) for n in range(3)))
        await other.schedule_many("job", [{"key": "k", "every": "1h"}])
        assert await other.cancel("job", 1) and await other.get("job", 1) is None
        keys = [entry.key async for entry in other.list("job")]
        await other.close()
        return keys

    assert asyncio.run(main(AsyncClient(state_dir=tmp_path / "state", ledger=url))) == [*"02k"]


def test_a_client_makes_no_ledger_and_says_where_it_looked(tmp_path, url):
    with pytest.raises(NexrunError, match=r"no ledger at .*(ledger.db|/ledger\d+); start `nexrun"):
        Client(state_dir=tmp_path / "state", ledger=url).schedule("job")
    assert not list(tmp_path.iterdir())


def test_a_ledger_that_was_deleted_takes_no_entry(client_of, tmp_path):
    (client := client_of("sqlite")).schedule("job")
    shutil.rmtree(tmp_path / "state")
    with pytest.raises(NexrunError, match="there is no ledger"):
        client.schedule("job")


def test_a_client_outlasts_its_connection(client_of, postgres, postgres_url):
    (client := client_of(postgres_url)).schedule("job")
    database = postgres_url.rpartition("/")[2]
    postgres.sql(
        f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{database}'"
    )
    client.schedule("job")
    assert len(list(client.list())) == 2


def test_it_imports_neither_gevent_nor_the_app(client, url, tmp_path):
    (tmp_path / "app.py").write_text("raise SystemExit(7)")
    program = """if True:
        import sys, nexrun
        nexrun.Client().schedule("job", key="k", cron="0 9 1 * *", timezone="UTC")
        assert nexrun.Client().get("job", "k").schedule
        assert not {"gevent", "greenlet", "app"} & sys.modules.keys()"""
    variables = {"NEXRUN_LEDGER": url, "NEXRUN_STATE_DIR": "state"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)
    assert client.get("job", "k")
