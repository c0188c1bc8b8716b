"""A real daemon with `--http`, and a client that has its token."""

import socket

import httpx

from tests.harness import wait_for

# For `Site.setup`: no connection is dropped for its silence, however slowly the test goes.
NO_REQUEST_TIMEOUT = "from nexrun.web import server; server._REQUEST_TIMEOUT_SECONDS = 600"


class Served(httpx.Client):
    def __init__(self, site, *args):
        self.site, self.daemon = site, site.serve("--http", 0, *args)
        self.url = f"http://{self.daemon.wait_for_log('started')['http']}"
        self.token = (site.state / "http-token").read_text()
        self.metrics_token = (site.state / "metrics-token").read_text()
        options = {"trust_env": False, "verify": False, "timeout": 40}
        super().__init__(base_url=self.url, headers=bearer(self.token), **options)
        self.stranger = httpx.Client(base_url=self.url, **options)

    def ask(self, path, **query):
        return self.get(path, params=query).raise_for_status().json()

    def page(self, path, **query):
        return self.get(path, params=query).raise_for_status().text

    def act(self, verb, **body):
        return self.post(f"/api/{verb}", json=body).raise_for_status().json()

    def run(self, task):
        """Run a task to its end, and return the run."""
        return self.ended(self.act("run", task=task)["id"])

    def ended(self, id):
        return wait_for(
            lambda: (run := self.ask(f"/api/runs/{id}"))["outcome"] != "running" and run
        )

    def connect(self):
        return socket.create_connection((self.base_url.host, self.base_url.port), timeout=40)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def reply(connection):
    """All that the daemon sends before it hangs up."""
    with connection, connection.makefile("rb") as incoming:
        try:
            return incoming.read()
        except ConnectionResetError:
            return b""
