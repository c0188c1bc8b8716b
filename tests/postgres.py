"""A throwaway PostgreSQL from the machine's own binaries, and a line to it that can be cut."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

from tests.harness import free_port, wait_for

PASSWORD = "s3cret-of-the-ledger"


def binaries():
    """The folder of the newest server, or None."""
    found = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3])
    )
    initdb = found[-1] if found else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Server:
    """On loopback. The role `nexrun` has a password, and no rights beyond the databases it owns."""

    def __init__(self, *settings):
        self.port = free_port()
        self._settings = settings
        self._folder = Path(tempfile.mkdtemp(prefix="nexrun-pg-"))
        self._as = {"cwd": self._folder}
        self._numbers = count(1)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        options = "-D data -U admin -E UTF8 --no-locale --no-sync --auth-local=trust"
        initdb = [binaries() / "initdb", *options.split(), "--auth-host=scram-sha-256"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()
        self.sql(f"CREATE ROLE nexrun LOGIN PASSWORD '{PASSWORD}'")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._folder)

    def start(self):
        command = [binaries() / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", self._folder]
        command += [f"--{setting}" for setting in (f"port={self.port}", *self._settings)]
        log = self._folder / "log"
        with log.open("wb") as file:
            self._process = subprocess.Popen(command, stdout=file, stderr=file, **self._as)

        def ready():
            assert self._process.poll() is None, log.read_text()
            return "ready to accept connections" in log.read_text()

        wait_for(ready)

    def stop(self, number=signal.SIGINT):
        """SIGINT is a fast shutdown; SIGQUIT is as good as a crash."""
        self._process.send_signal(number)
        self._process.wait(40)

    def sql(self, statement, database="postgres"):
        """As the superuser."""
        import psycopg

        place = {"host": str(self._folder), "port": self.port, "dbname": database}
        with psycopg.connect(user="admin", autocommit=True, **place) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def new_database(self, owner="nexrun"):
        """The URL, for the role `nexrun`, of an empty one."""
        name = f"ledger{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER {owner}")
        return f"postgresql://nexrun:{PASSWORD}@127.0.0.1:{self.port}/{name}"


class Cable:
    """A loopback proxy to a server. While it is cut nothing passes, and nobody is told."""

    def __init__(self, url):
        before, _, after = url.partition("@127.0.0.1:")
        port, _, name = after.partition("/")
        self._port = int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{before}@127.0.0.1:{self._listener.getsockname()[1]}/{name}"
        self._whole = threading.Event()
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.mend()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        self._whole.clear()

    def mend(self):
        self._whole.set()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._whole.wait()
                sink.sendall(data)
        self._whole.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
