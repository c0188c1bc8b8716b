import pytest

from tests.harness import Site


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
