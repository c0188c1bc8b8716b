import gzip
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.harness import free_port, wait_for


class Web(BaseHTTPRequestHandler):
    """GET /N answers after N seconds, or when the client leaves. What is posted is kept."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if seconds := float(self.path[1:]):
            self.connection.settimeout(seconds)
            with suppress(OSError):
                self.connection.recv(1)
        self.answer()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        packed = self.headers["Content-Encoding"] == "gzip"
        self.server.posts.append(gzip.decompress(body) if packed else body)
        self.answer()

    def answer(self):
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Web) as server:
        server.posts, server.handle_error = [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        wait_for(listens)
        yield f"redis://127.0.0.1:{port}"
        server.kill()


@pytest.fixture
def site(site, postgres_url, redis_url, web):
    """With the modules of jobs/, and the servers that they use."""
    shutil.copytree(Path(__file__).parent / "jobs", site.folder, dirs_exist_ok=True)
    site.env |= {"DATABASE_URL": postgres_url, "REDIS_URL": redis_url, "no_proxy": "127.0.0.1"}
    site.env["WEB_URL"] = f"http://127.0.0.1:{web.server_port}"
    return site


@pytest.fixture
def sessions(postgres, postgres_url):
    """The state of each connection to the test's database."""
    name = postgres_url.rpartition("/")[2]
    query = f"SELECT state FROM pg_stat_activity WHERE datname = '{name}' AND usename = 'nexrun'"
    return lambda: [state for (state,) in postgres.sql(query)]
