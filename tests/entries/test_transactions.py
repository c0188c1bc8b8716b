"""`connection=`, with the real libraries."""

import asyncio

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from nexrun import AsyncClient, NexrunError
from nexrun.ledger import entries

BATCH = [{"key": "b", "args": ["%s :v0"]}, {"key": "c", "every": "1h"}]


def keys(client):
    return sorted(entry.key for entry in client.list())


def with_driver(url, driver):
    return url.replace("postgresql:", f"postgresql+{driver}:")


@pytest.fixture
def client(client_of, postgres_url):
    (client := client_of(postgres_url)).schedule("job", key="old")
    return client


@pytest.mark.parametrize("kind", ["psycopg", "connection", "session"])
def test_a_rollback_takes_it_all_back(client, postgres_url, kind):
    engine = sqlalchemy.create_engine(with_driver(postgres_url, "psycopg"))
    connect = {
        "psycopg": lambda: psycopg.connect(postgres_url, row_factory=psycopg.rows.dict_row),
        "connection": engine.connect,
        "session": lambda: Session(engine),
    }
    with connect[kind]() as connection:
        for end, left in ((connection.rollback, ["old"]), (connection.commit, ["a", "b", "c"])):
            client.schedule("job", key="a", connection=connection)
            client.schedule_many("job", BATCH, connection)
            assert client.cancel("job", "old", connection) and keys(client) == ["old"]
            end()
            assert keys(client) == left
    engine.dispose()


@pytest.mark.parametrize("kind", ["psycopg", "asyncpg"])
def test_the_same_under_asyncio(client, postgres_url, kind):
    async def main(other):
        engine = create_async_engine(with_driver(postgres_url, "asyncpg"))
        connection = AsyncSession(engine)
        if kind == "psycopg":
            connection = await psycopg.AsyncConnection.connect(postgres_url)
        for end, left in ((connection.rollback, ["old"]), (connection.commit, ["a", "b", "c"])):
            await other.schedule("job", key="a", connection=connection)
            await other.schedule_many("job", BATCH, connection)
            assert await other.cancel("job", "old", connection)
            await end()
            assert keys(client) == left
        with pytest.raises(NexrunError, match=r"needs a nexrun\.AsyncClient"):
            client.schedule("job", connection=connection)
        await asyncio.gather(connection.close(), other.close())
        await engine.dispose()

    asyncio.run(main(AsyncClient(ledger=postgres_url)))


def test_what_cannot_write_to_the_ledger_is_refused(client, client_of, postgres):
    with psycopg.connect(postgres.new_database()) as other:
        with pytest.raises(NexrunError, match="which is not the ledger postgresql://"):
            client.schedule("job", connection=other)
        assert other.execute("SELECT 1").fetchone() == (1,)  # its transaction is unharmed
        with pytest.raises(NexrunError, match="needs a PostgreSQL ledger"):
            client_of("sqlite").cancel("job", "k", other)
    with (
        sqlalchemy.create_engine("sqlite://").connect() as other,
        pytest.raises(NexrunError, match="is to a sqlite database"),
    ):
        client.schedule("job", connection=other)
    with pytest.raises(NexrunError, match="takes a psycopg 3 connection"):
        client.schedule("job", connection="default")


@pytest.mark.parametrize("moved", [False, True])
def test_a_list_goes_on_though_entries_change_as_it_is_read(
    client, postgres_url, monkeypatch, moved
):
    keys = client.schedule_many("many", [{"key": f"k{n:03}", "delay": 99 + n} for n in range(450)])
    find, changes = entries._positions, ["k000"]

    def find_and_change(*arguments):
        found = find(*arguments)
        while changes:
            key = changes.pop()
            client.schedule("many", key=key, delay="1d") if moved else client.cancel("many", key)
        return found

    monkeypatch.setattr(entries, "_positions", find_and_change)
    assert [entry.key for entry in client.list("many")] == keys[1:] + keys[:moved]


def test_a_cancelled_call_writes_nothing_after_the_rollback(client, postgres_url):
    async def request():
        entries = AsyncClient(ledger=postgres_url)
        async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
            call = asyncio.create_task(entries.schedule("job", key="new", connection=connection))
            await asyncio.sleep(0)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            await connection.rollback()
            await asyncio.get_running_loop().shutdown_default_executor()
        entries._client.close()

    asyncio.run(request())
    assert keys(client) == ["old"]
