from contextlib import ExitStack

import pytest

from tests.harness import Site
from tests.web.browsing import chromium
from tests.web.served import Served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def serve():
    """Starts a site's daemon with `--http`."""
    with ExitStack() as stack:
        yield lambda site, *args, **options: stack.enter_context(Served(site, *args, **options))


@pytest.fixture(scope="module")
def web(request, tmp_path_factory):
    """One daemon for the module's `APP`. Tests that change a task have one of their own in it."""
    site = Site(tmp_path_factory.mktemp("web"))
    site.write(request.module.APP)
    try:
        with Served(site) as served:
            yield served
    finally:
        site.close()
