"""`check` fails where `serve` would, and neither needs more of the machine than it must."""

import json
import subprocess
import sys
from socketserver import BaseRequestHandler, TCPServer
from threading import Thread

import pytest

from tests.harness import ROOT

APP = 'app.schedule(lambda s: s.call(print).name("job").daily_at("12:00"))'
MACOS = """
import ctypes, fcntl, os, select, signal, socket, time

os.uname = lambda real=os.uname(): os.uname_result(("Darwin", *real[1:]))
for module, names in {
    os: "sched_getaffinity pidfd_open memfd_create eventfd timerfd_create O_PATH pipe2 getxattr",
    signal: "SIGRTMIN SIGRTMAX pidfd_send_signal",
    fcntl: "F_SETSIG F_SETPIPE_SZ",
    select: "epoll",
    socket: "SO_PEERCRED",
    time: "CLOCK_BOOTTIME",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
socket.__all__.remove("SO_PEERCRED")

def lookup(library, name, real=ctypes.CDLL.__getitem__):
    if name.startswith(("timer", "memfd", "prctl", "pthread_spin", "malloc_trim")):
        raise AttributeError(name)
    return real(library, name)

ctypes.CDLL.__getitem__ = lookup
"""


def on_a_machine(site, setup="", **variables):
    (folder := site.folder / "machine").mkdir()
    (folder / "sitecustomize.py").write_text(setup)
    site.env |= {"PYTHONPATH": str(folder), **variables}
    site.write(APP)


@pytest.mark.parametrize(
    ("setup", "variables", "words"),
    [
        ("import sqlite3; sqlite3.sqlite_version_info = (3, 34, 1)", {}, "SQLite 3.35 or later"),
        ("import sys; sys.abiflags = 't'", {}, "free-threaded"),
        ("import os, sys; sys.maxsize, os.confstr_names = 2**31 - 1, {}", {}, "needs glibc"),
        ("", {"GEVENT_LOOP": "libuv"}, "unset GEVENT_LOOP"),
        ("", {"NEXRUN_HTTP": "localhost"}, "takes a port"),
        ("", {"NEXRUN_LEDGER": "postgresql://u:p@/db?pgbouncer=true"}, "parameter 'pgbouncer'"),
        ("", {"TZ": "Europe"}, "TZ is 'Europe', which is no place"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_check_and_serve_refuse_alike(site, setup, variables, words):
    on_a_machine(site, setup, **variables)
    assert words in site.refuses("check") and words in site.refuses("serve")


def test_check_refuses_a_ledger_that_serve_would(site):
    site.write(APP)
    site.state.mkdir()
    (site.state / "ledger.db").write_text("not a database, though it is long enough to be one" * 9)
    assert "is damaged" in site.refuses("check")


@pytest.mark.parametrize(("zone", "offset"), [("UTC0", "+00:00"), ("<+0530>-5:30", "+05:30")])
@pytest.mark.slow
def test_a_fixed_offset_in_tz_is_read_as_posix_means_it(site, zone, offset):
    on_a_machine(site, TZ=zone)
    assert site.json("schedule:list")[0]["next"][0].endswith(f"T12:00:00{offset}")


@pytest.mark.slow
def test_only_serve_needs_linux(site):
    site.write(APP)
    site.serve().stop()  # as a container does, which shares the folder
    on_a_machine(site, MACOS)
    assert "needs Linux" in site.json("check")["warnings"][0]
    assert "job" in site.run("schedule:list").stdout
    assert "needs Linux, and this is Darwin" in site.refuses("serve")
    assert "needs Linux, and this is Darwin" in site.refuses("schedule:run", "job")
    program = """if True:
        import app, nexrun.testing
        with nexrun.testing.simulate(app.app, execute=True) as sim:
            sim.advance("3d")
        (client := nexrun.Client()).schedule("job", key="k", delay="1d")
        print([len(sim.runs(outcome="succeeded")), len(client.get("job", "k").key)])
    """
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=site.folder, env=site.env
    )
    assert json.loads(printed.split(b"\n")[-2]) == [3, 1]


@pytest.mark.slow
def test_mypy_flags_wrong_arguments_and_outcomes(tmp_path):
    (file := tmp_path / "jobs.py").write_text("""\
from nexrun import Run, Schedule, after, clear, tick

def report(name: str) -> None: ...

def tasks(schedule: Schedule, run: Run) -> bool:
    schedule.call(report, "a").daily()
    schedule.call(report).on_demand()
    schedule.call(report, 5).daily()
    after(5, report, 5)
    tick(5, clear)
    return run.outcome == "faild"
""")
    command = [sys.executable, "-m", "mypy", "--strict", file]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.split("\n")
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["8", "9", "11"]


def test_pgbouncers_unknown_database_is_refused(site):
    """A stand-in that answers as PgBouncer does."""

    class Refuse(BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)
            fields = b"SFATAL\0C08P01\0Mno such database: shop\0\0"
            self.request.sendall(b"E" + (len(fields) + 4).to_bytes(4) + fields)

    with TCPServer(("127.0.0.1", 0), Refuse) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        place = f"127.0.0.1:{server.server_address[1]}"
        url = f"postgresql://ann@{place}/shop?sslmode=disable&gssencmode=disable"
        on_a_machine(site, NEXRUN_LEDGER=url)
        assert "no such database: shop" in site.refuses("serve")
        server.shutdown()
