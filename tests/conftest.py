import signal
from importlib.util import find_spec

import pytest

from tests.harness import Site, need
from tests.postgres import Server, binaries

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
