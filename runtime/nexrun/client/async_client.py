"""`AsyncClient`: each call is a `Client`'s, made in a thread."""

import builtins
from asyncio import get_running_loop, to_thread
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import tzinfo
from itertools import islice
from os import PathLike
from typing import Any

from nexrun.client.client import Client, Entry, Key
from nexrun.client.transactions import OnLoop
from nexrun.ledger.entries import PAGE_ROWS
from nexrun.triggers.durations import Duration
from nexrun.triggers.times import Moment


class AsyncClient:
    """`Client` for asyncio. Its `connection=` takes asynchronous connections and sessions."""

    def __init__(
        self,
        *,
        state_dir: str | PathLike[str] | None = None,
        ledger: str | None = None,
        name: str | None = None,
    ) -> None:
        self._client = Client(state_dir=state_dir, ledger=ledger, name=name)

    async def schedule(
        self,
        task: str,
        *,
        key: Key | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        at: Moment | None = None,
        delay: Duration | None = None,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo | None = None,
        expires: Duration | None = None,
        connection: object = None,
    ) -> str:
        return await to_thread(
            self._client.schedule,
            task,
            key=key,
            args=args,
            kwargs=kwargs,
            at=at,
            delay=delay,
            cron=cron,
            every=every,
            timezone=timezone,
            expires=expires,
            connection=_on_this_loop(connection),
        )

    async def schedule_many(
        self, task: str, entries: Iterable[Mapping[str, Any]], connection: object = None
    ) -> builtins.list[str]:
        return await to_thread(self._client.schedule_many, task, entries, _on_this_loop(connection))

    async def cancel(self, task: str, key: Key, connection: object = None) -> bool:
        return await to_thread(self._client.cancel, task, key, _on_this_loop(connection))

    async def get(self, task: str, key: Key) -> Entry | None:
        return await to_thread(self._client.get, task, key)

    async def list(self, task: str | None = None, *, prefix: str = "") -> AsyncIterator[Entry]:
        entries = self._client.list(task, prefix=prefix)
        while page := await to_thread(tuple, islice(entries, PAGE_ROWS)):
            for entry in page:
                yield entry

    async def close(self) -> None:
        await to_thread(self._client.close)


def _on_this_loop(connection: object) -> OnLoop | None:
    return None if connection is None else OnLoop(connection, get_running_loop())
