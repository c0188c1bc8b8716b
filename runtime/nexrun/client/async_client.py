"""`AsyncClient`: each call is a `Client`'s, made in a thread."""

import builtins
from asyncio import CancelledError, ensure_future, get_running_loop, shield, to_thread, wait
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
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
        return await _to_its_end(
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
        return await _to_its_end(
            self._client.schedule_many, task, entries, _on_this_loop(connection)
        )

    async def cancel(self, task: str, key: Key, connection: object = None) -> bool:
        return await _to_its_end(self._client.cancel, task, key, _on_this_loop(connection))

    async def get(self, task: str, key: Key) -> Entry | None:
        return await to_thread(self._client.get, task, key)

    async def list(self, task: str | None = None, *, prefix: str = "") -> AsyncIterator[Entry]:
        entries = self._client.list(task, prefix=prefix)
        while page := await to_thread(tuple, islice(entries, PAGE_ROWS)):
            for entry in page:
                yield entry

    async def close(self) -> None:
        await to_thread(self._client.close)


async def _to_its_end[T](fn: Callable[..., T], *args: object, **kwargs: object) -> T:
    """A cancelled caller waits for the thread, or that could write after its rollback."""
    call = ensure_future(to_thread(fn, *args, **kwargs))
    try:
        return await shield(call)
    except CancelledError:
        while not call.done():
            with suppress(CancelledError):
                await wait([call])
        raise


def _on_this_loop(connection: object) -> OnLoop | None:
    return None if connection is None else OnLoop(connection, get_running_loop())
