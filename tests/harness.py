"""Driving the real `nexrun` command in a folder of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
WAIT_SECONDS = 40
NEXRUN = [sys.executable, "-P", "-m", "nexrun"]
WITH_SETUP = (
    "from gevent import monkey; monkey.patch_all()\n{}\nimport nexrun.__main__ as m; m.main()"
)
PRELUDE = """\
import os, sys, time
import click, gevent
from nexrun import App, Job, after, clear, current_run, tick

def note(text, file="notes"):
    with open(os.path.join(os.path.dirname(__file__), file), "a") as notes:
        notes.write(f"{text}\\n")

def told(file):
    return os.path.exists(os.path.join(os.path.dirname(__file__), file))

def wait_until_told(file="go"):
    while not told(file):
        time.sleep(0.02)

def hold_the_gil(file="go"):
    "One C call, which lasts until it is told."
    import ctypes
    folder = os.path.dirname(__file__)
    line = f"cd '{folder}'; echo $PPID >>holding; until [ -e {file} ]; do sleep 0.05; done"
    ctypes.PyDLL(None).system(line.encode())
"""


def need(found, what):
    """Skip for want of something on this machine, unless skipping is forbidden."""
    if not found:
        (pytest.fail if os.environ.get("NEXRUN_TEST_NO_SKIP") else pytest.skip)(f"needs {what}")


def wait_for(condition, seconds=WAIT_SECONDS):
    """The condition's first true value. The limit only ends a test that would hang."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.03)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Daemon:
    def __init__(self, process, log):
        self.process, self.pid, self.log_file = process, process.pid, log

    def text(self):
        return self.log_file.read_text(errors="replace")

    def log(self, event="", **fields):
        """The JSON lines whose event holds this text, and that have these fields."""
        whole = [line for line in self.text().split("\n")[:-1] if line.startswith('{"')]
        lines = [line for line in map(json.loads, whole) if event in line["event"]]
        return [line for line in lines if fields.items() <= line.items()]

    def wait_for_log(self, event, count=1, **fields):
        def enough():
            alive = self.process.poll() is None
            found = self.log(event, **fields)
            assert alive or len(found) >= count, f"the daemon ended:\n{self.text()}"
            return found if len(found) >= count else None

        return wait_for(enough)[count - 1]

    def finished(self, task, count=1):
        """The log line of the task's nth finished run."""
        return self.wait_for_log("run finished", count, task=task)

    @property
    def worker(self):
        return [line["worker"] for line in self.log(level="info") if "worker" in line][-1]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(40)

    def kill(self):
        """`kill -9`, and wait until the workers are gone too."""
        if self.process.poll() is None:
            workers = [child.pid for child in psutil.Process(self.pid).children()]
            self.stop(signal.SIGKILL)
            wait_for(lambda: all(map(is_gone, workers)))


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state = folder / ".nexrun"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("NEXRUN_")}
        self.env |= {"TZ": "UTC", "XDG_STATE_HOME": str(folder / "xdg")}
        self.daemons = []
        self.setup = ""
        """Python that `serve` runs first, to change a constant of the scheduler's."""

    def write(self, source, app="App()"):
        """app.py: the prelude above, then `app = ...`, then the source."""
        (self.folder / "app.py").write_text(f"{PRELUDE}\napp = {app}\n{textwrap.dedent(source)}")

    def popen(self, *args, **options):
        options = {"cwd": self.folder, "env": self.env, "stdin": subprocess.DEVNULL} | options
        command = NEXRUN
        if self.setup and "serve" in args:
            command = [sys.executable, "-P", "-c", WITH_SETUP.format(textwrap.dedent(self.setup))]
        return subprocess.Popen([*command, *map(str, args)], **options)

    def serve(self, *args, before=(), wait=True, **options):
        log = self.folder / f"serve-{len(self.daemons)}.log"
        with log.open("wb") as file:
            options = {"stdout": file, "stderr": file} | options
            daemon = Daemon(self.popen(*before, "serve", *args, **options), log)
        self.daemons.append(daemon)
        if wait:
            daemon.wait_for_log("started")
        return daemon

    def run(self, *args, code=0):
        """Run a command to its end, and check its exit code unless `code` is None."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.popen(*args, **pipes, text=True, errors="replace") as process:
            try:
                out, err = process.communicate(timeout=60)
            finally:
                process.kill()
        assert code in (None, process.returncode), f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def json(self, *args, code=0):
        return json.loads(self.run(*args, "--json", code=code).stdout)

    def refuses(self, *args):
        """The message of a command that must fail cleanly."""
        done = self.run(*args, code=None)
        assert done.returncode in (1, 2) and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def history(self, *args):
        """Oldest first."""
        return self.json("schedule:history", *args, "--limit", 10**6)[::-1]

    def notes(self, file="notes"):
        path = self.folder / file
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def wait_for_notes(self, count=1, file="notes"):
        return wait_for(lambda: len(found := self.notes(file)) >= count and found)

    def more_notes(self, file="notes", count=3):
        return self.wait_for_notes(len(self.notes(file)) + count, file)

    def tell(self, file="go"):
        (self.folder / file).touch()

    def close(self):
        for daemon in self.daemons:
            daemon.kill()
            print(f"--- {daemon.log_file}\n{daemon.text()[-6000:]}")
