import pytest

from nexrun.ledger.database import connect
from nexrun.system.state import StateFolder
from tests.ledger.writing import DAY, LedgerNode


@pytest.fixture
def state(tmp_path):
    return StateFolder(str(tmp_path / "state"))


@pytest.fixture(params=["sqlite", "postgres"])
def connections(request, state):
    """Makes connections to one empty ledger."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else ""
    made = []

    def make():
        made.append(connect(url, state, timeout=30))
        return made[-1]

    yield make
    for db in made:
        db.close()


@pytest.fixture
def node(connections):
    return LedgerNode(connections())


@pytest.fixture
def rival(connections):
    return LedgerNode(connections(), "two")


@pytest.fixture
def t0(node):
    """A whole second, a day ago."""
    return node.now - DAY
