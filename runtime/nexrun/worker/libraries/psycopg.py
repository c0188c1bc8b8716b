"""psycopg 3 cancels a query only for Ctrl-C. A deadline would leave it running, and committing."""

import sys
import time
from contextlib import suppress
from functools import wraps
from typing import Any

from greenlet import GreenletExit, getcurrent, greenlet

from nexrun.worker.deadlines import Cancelled, DeadlineExceeded

_CANCEL_TIMEOUT_SECONDS = 1.5  # an isolated run is killed after 2

_waiting: dict[Any, greenlet] = {}


def cancel_psycopg_queries() -> None:
    psycopg: Any = sys.modules["psycopg"]
    wait = psycopg.Connection.wait

    @wraps(wait)
    def wait_or_cancel(connection: Any, *args: Any, **kwargs: Any) -> Any:
        _waiting[connection] = getcurrent()
        try:
            return wait(connection, *args, **kwargs)
        except DeadlineExceeded, Cancelled, GreenletExit:
            if _is_busy(connection):
                try:
                    with suppress(psycopg.Error):
                        _cancel(connection)
                finally:
                    if _is_busy(connection):  # so that a pool replaces it
                        connection.pgconn.finish()
            raise
        finally:
            _waiting.pop(connection, None)

    psycopg.Connection.wait = wait_or_cancel


def cancel_other_threads_queries() -> None:
    """For an isolated run that is cut: no exception can be thrown into a native thread."""
    for connection, waiter in list(_waiting.items()):
        if waiter is not getcurrent():
            with suppress(Exception):
                connection.cancel()


def _is_busy(connection: Any) -> bool:
    return not connection.closed and connection.info.transaction_status.name == "ACTIVE"


def _cancel(connection: Any) -> None:
    """Read the query's last results too, which makes the connection usable again."""
    give_up, pgconn = time.monotonic() + _CANCEL_TIMEOUT_SECONDS, connection.pgconn
    connection.cancel_safe(timeout=_CANCEL_TIMEOUT_SECONDS)
    while time.monotonic() < give_up:
        pgconn.consume_input()
        if not pgconn.is_busy() and pgconn.get_result() is None:
            return
        time.sleep(0.002)
