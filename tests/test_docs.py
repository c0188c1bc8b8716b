"""Every Python block of the docs runs, and every relative link leads somewhere."""

import re
import subprocess
import sys

import pytest

import nexrun
from tests.harness import ROOT, Site

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)(?: title=\"(?P<title>[^\"]+)\")?\n(.*?)^\1```$", re.M | re.S)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|<img [^>]*src=\"([^\"]+)\"")

# Each block gets a process, since one may patch the standard library or set Django up.
RUNNER = """\
import os, runpy, sys
from nexrun import App, timers
from nexrun.ledger import database, schema
from nexrun.system.state import StateFolder

def run(file):
    os.chdir(os.path.dirname(file))
    sys.path.insert(0, os.getcwd())
    os.environ["NEXRUN_STATE_DIR"], names = ".nexrun", {}
    with (db := database.connect("", StateFolder(".nexrun"))).transaction():
        schema.migrate(db)

    def define(schedule):
        names.update(runpy.run_path(file, {"app": App(), "schedule": schedule}, "example"))
        for name, test in names.items():
            if name.startswith("test_"):
                test()

    App().schedule(define)
    assert not timers.ids(), f"{file} leaves timers behind"

for file in sys.argv[1:]:
    if not os.fork():
        run(file)
        break
    if os.wait()[1]:
        sys.exit(f"failed: {file}")
"""


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Each with the line that it starts on. Those that name a file have tests of their own."""
    text = page.read_text()
    for fence in FENCE.finditer(text):
        if fence[2] == "python" and not fence["title"]:
            yield text.count("\n", 0, fence.start(4)) + 1, re.sub(f"(?m)^{fence[1]}", "", fence[4])


def write_files(page, folder):
    """The blocks that name a file, each after those before it."""
    for fence in FENCE.finditer((ROOT / "docs" / page).read_text()):
        if fence["title"]:
            (path := folder / fence["title"]).parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(fence[4])


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=name)
def test_python_blocks_run(page, tmp_path):
    files = []
    for line, source in blocks(page):
        (folder := tmp_path / f"line-{line}").mkdir()
        files.append(file := folder / "example.py")
        file.write_text("\n" * (line - 1) + source)  # so that tracebacks give the page's lines
    command, env = [sys.executable, "-c", RUNNER, *files], Site(tmp_path).env
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    broken = []
    for link in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
    assert broken == []


def test_the_api_page_names_all_that_is_exported():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in nexrun.__all__ if f"`{name}`" not in page] == []
