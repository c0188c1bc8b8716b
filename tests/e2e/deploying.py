"""Deploys through `current -> releases/N`, where each release has its own virtual environment."""

import shutil
import sqlite3
import sysconfig
import venv
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.harness import ROOT, wait_for

KINDS = ("plain", "isolated", "preloaded", "shell")
APP = """
import os, sys
from nexrun import App, current_run

app = App()

def report():
    import version  # late, as careless code does
    run = current_run()
    with open("notes", "a") as notes:
        facts = run.task, run.scheduled_for.timestamp(), version.NUMBER, os.getcwd(), sys.prefix
        notes.write(" ".join(map(str, facts)) + "\\n")

@app.schedule
def tasks(s):
    s.call(report).name("plain").every("50ms")
    s.call(report).name("isolated").every("700ms").isolated()
    s.call(report).name("preloaded").every("300ms").isolated(preload=True)
    line = "echo shell $NEXRUN_SCHEDULED_FOR $(cut -c10- version.py) $(pwd -P)"
    line += " $(cd $(dirname $(command -v python))/..; pwd -P)"
    s.shell(f"{line} >> notes").name("shell").every("1s")
"""


class Deploy:
    def __init__(self, site):
        self.site, self.current = site, site.folder / "current"

    def folder(self, number):
        return self.site.folder / "releases" / str(number)

    def release(self, number, link=True):
        """It has a copy of nexrun itself, which is gone once the release is deleted."""
        venv.create((folder := self.folder(number)) / ".venv", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / ".venv"}))
        shutil.copytree(ROOT / "runtime/nexrun", packages / "nexrun")
        (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "app.py").write_text(APP)
        (folder / "version.py").write_text(f"NUMBER = {number}\n")
        (folder / "notes").symlink_to("../../notes")
        if link:
            self.point_at(number)

    def point_at(self, number):
        (new := self.site.folder / "next").symlink_to(f"releases/{number}")
        new.rename(self.current)

    def delete(self, number):
        shutil.rmtree(self.folder(number))

    def expect(self, number, home=None):
        """From now on, each kind of run has this release's code, folder and Python."""
        folder, seen = f"{home or self.site.folder}/releases/{number}", len(self.site.notes())
        wanted = {(kind, str(number), folder, f"{folder}/.venv") for kind in KINDS}

        def reported():
            return {(kind, *rest) for kind, _, *rest in map(str.split, self.site.notes()[seen:])}

        wait_for(lambda: wanted <= reported())

    def check_history(self):
        """No slot ran twice, and one ledger has them all."""
        slots = Counter(tuple(line.split()[:2]) for line in self.site.notes())
        assert set(slots.values()) == {1}
        with closing(sqlite3.connect(self.site.state / "ledger.db")) as db:
            query = "SELECT slot FROM runs JOIN tasks ON task = tasks.id WHERE name = 'plain'"
            recorded = {slot for (slot,) in db.execute(query)}
        assert {round(float(at) * 1000) for kind, at in slots if kind == "plain"} <= recorded
