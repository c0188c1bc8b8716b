import pytest

from nexrun import Client
from nexrun.ledger import schema
from nexrun.ledger.database import connect
from nexrun.system.state import StateFolder


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else "sqlite"


@pytest.fixture
def client_of(tmp_path, monkeypatch):
    """Makes a client of a new ledger that no daemon serves."""
    monkeypatch.setattr(StateFolder, "chosen", None)
    clients = []

    def make(url):
        db = connect(url, StateFolder(str(tmp_path / "state")))
        with db.transaction():
            schema.migrate(db)
        db.close()
        clients.append(Client(state_dir=tmp_path / "state", ledger=url))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def client(client_of, url):
    return client_of(url)
