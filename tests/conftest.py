import signal
import threading
from datetime import UTC
from http.server import ThreadingHTTPServer
from importlib.util import find_spec
from socketserver import ThreadingTCPServer

import pytest

from nexrun import ScheduleError
from nexrun.tasks.builder import collect
from tests.harness import Site, need
from tests.postgres import Server, binaries
from tests.receivers import Web

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def sites(tmp_path):
    """Makes folders in which to run nexrun. Their daemons are killed afterwards."""
    made = []

    def make(name):
        made.append(Site(tmp_path / name))
        return made[-1]

    yield make
    for site in made:
        site.close()


@pytest.fixture
def site(sites):
    return sites("site")


@pytest.fixture(scope="session")
def postgres():
    need(binaries() and find_spec("psycopg"), "PostgreSQL's server binaries, and psycopg")
    with Server("fsync=off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of a fresh, empty database."""
    return postgres.new_database()


@pytest.fixture
def listen():
    """Starts receivers."""
    servers = []

    def start(handler=Web, statuses=()):
        kind = ThreadingHTTPServer if handler is Web else ThreadingTCPServer
        servers.append(server := kind(("127.0.0.1", 0), handler))
        server.daemon_threads, server.got, server.statuses = True, [], list(statuses)
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def build():
    """The one task that `define(schedule)` makes."""

    def build(define):
        (task,) = collect(define, UTC)
        return task

    return build


@pytest.fixture
def refusal():
    """The message with which `define(schedule)` is refused."""

    def refusal(define):
        with pytest.raises(ScheduleError) as caught:
            collect(define, UTC)
        return str(caught.value)

    return refusal
