"""What each process may touch, however nexrun was started; and what passes between them."""

import subprocess
import sys

import psutil
import pytest

from tests.harness import is_gone, wait_for
from tests.ledger.audit import NOTE_SLOT, audit

# Python imports it first in every process, from where it sees each import and each open file.
SITECUSTOMIZE = """
import os, sys

def audit(event, args):
    if event in ("open", "sqlite3.connect", "exec", "import"):
        what = getattr(args[0], "co_filename", args[0])
        os.write(log, f"{os.getpid()} {event} {what}\\n".encode())

log = os.open(os.environ["AUDIT_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
sys.addaudithook(audit)
"""
APP = """
import enum, helper

class Period(enum.StrEnum):
    FAST = "100ms"

def job():
    app.cache.set("key", 1)
    note(os.getpid())
    raise helper.Busy

app.on_event(lambda event: None)

@app.schedule
def tasks(s):
    s.call(job).name(helper.Name("often")).every(Period.FAST).retry(1, 0, on=helper.Busy)
    s.call(job).name("isolated").at_start().isolated().retry(1, 0, on=helper.Busy)
    s.shell(["echo", helper.Name("word")], env={"A": Period.FAST}).at_start().after(job)
"""
HELPER = "class Busy(Exception): pass\nclass Name(str): pass\n"
EMBEDDING = """
from gevent import monkey; monkey.patch_all()
from app import app, wait_until_told
import os
app.start()
try:
    if child := os.fork():
        os.waitpid(child, 0)
        wait_until_told()
finally:
    app.stop()
"""
DAEMONS_FILES = ("ledger.db", "unrecorded", "locks")


@pytest.fixture
def embed(site):
    programs = []

    def start():
        command = [sys.executable, "-c", EMBEDDING]
        programs.append(subprocess.Popen(command, cwd=site.folder, env=site.env))
        return programs[-1]

    yield start
    for program in programs:
        program.kill()
        program.wait()


@pytest.mark.parametrize("how", ["serve", "embedded", "schedule:run"])
def test_no_process_has_both_the_apps_code_and_the_daemons_files(site, embed, tmp_path, how):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (site.folder / "helper.py").write_text(HELPER)
    site.write(APP)
    site.env |= {"PYTHONPATH": str(tmp_path), "AUDIT_LOG": str(log := tmp_path / "audit.log")}
    if how == "schedule:run":
        for task in ("often", "isolated"):
            site.run("schedule:run", task, code=1)
    else:
        process = site.serve("--http", 0).process if how == "serve" else embed()
        wait_for(lambda: len(set(site.notes())) >= 3)
        process.terminate() if how == "serve" else site.tell()
        assert process.wait(40) == 0

    events = [line.split(" ", 2) for line in log.read_text().splitlines()]
    code = ("app", "helper", f"{site.folder}/app.py", f"{site.folder}/helper.py")
    with_app = {pid for pid, _, what in events if what in code}
    prefixes = tuple(f"{site.state}/{name}" for name in DAEMONS_FILES)
    with_files = {pid for pid, _, what in events if what.removeprefix("file:").startswith(prefixes)}
    assert with_files and len(with_app) >= 3 and not with_app & with_files


@pytest.mark.slow
def test_an_embedded_apps_scheduler_is_started_again_and_ends_with_its_program(site, embed):
    site.write(f"""{NOTE_SLOT}
app.on_start(lambda: tick(20, lambda: note("", "ticks")))

@app.schedule
def tasks(s):
    s.call(note_slot).name("fast").every("100ms")
    s.call(note, "once").name("once").at_start()
    s.shell("echo $$ >>shells; sleep 600").name("shell").every("100ms").without_overlapping()
""")
    program = embed()
    site.wait_for_notes(file="shells")
    wait_for(lambda: site.history("once") and site.history("once")[0]["outcome"] == "succeeded")
    first = site.json("status")
    assert first["worker_pid"] == program.pid != first["pid"]
    psutil.Process(first["pid"]).kill()
    shells = site.wait_for_notes(2, "shells")
    site.more_notes("fast"), site.more_notes("ticks")
    second = site.json("status", code=None)
    assert second["pid"] != first["pid"] and is_gone(shells[0]) and site.notes() == ["once"]
    program.kill()
    wait_for(lambda: is_gone(second["pid"]) and is_gone(shells[1]))
    audit(site.history("fast"), site.notes("fast"), 100)


@pytest.mark.slow
def test_an_embedded_app_is_never_killed_for_a_hold(site, embed):
    site.write("""
        @app.schedule
        def tasks(s):
            s.call(hold_the_gil).at_start().timeout("10ms")
            s.shell("echo >>shell").every("100ms")
    """)
    program = embed()
    site.wait_for_notes(file="holding")
    site.more_notes("shell", 15)
    assert "of 'hold_the_gil'" in site.run("status", code=1).stdout
    site.tell()
    assert program.wait(40) == 0


def test_a_forked_child_cannot_write_the_status_page():
    source = """if True:
        import os
        from nexrun.protocol.status_page import HOLDER, StatusPage
        from nexrun.system.spawn import memory_file

        page = StatusPage(memory_file())
        page.numbers[HOLDER], page.marks[1] = 7, page.armed
        if not os.fork():
            page.numbers[HOLDER] = 8
            page.take_mark(1)
            os._exit(0)
        print(os.wait()[1], page.numbers[HOLDER], page.take_mark(1))
    """
    assert subprocess.check_output([sys.executable, "-c", source]) == b"0 7.0 True\n"


def test_a_worker_of_another_version_is_refused(site, tmp_path):
    site.env["PYTHONPATH"] = str(tmp_path)
    site.write('app.schedule(lambda s: s.call(note, "").every("50ms"))')
    site.serve()
    upgrade = "import nexrun.version; nexrun.version.__version__ = '99.0'"
    (tmp_path / "sitecustomize.py").write_text(upgrade)
    assert "restart it" in site.refuses("reload")
    site.more_notes()


@pytest.mark.slow
def test_the_app_can_set_the_ledger_as_it_loads(site, postgres_url):
    (site.folder / ".env").write_text(f"NEXRUN_LEDGER={postgres_url}\n")
    source = 'app.schedule(lambda s: s.call(int).name("job").at_start())'
    site.write(source, "(__import__('dotenv').load_dotenv('.env'), App())[1]")
    daemon = site.serve()
    daemon.finished("job")
    assert site.json("status")["ledger"].startswith("postgres")
    (site.folder / ".env").write_text("")
    assert "NEXRUN_LEDGER otherwise; that takes a restart" in site.refuses("reload")
    (site.folder / ".env").write_text(f"NEXRUN_LEDGER={postgres_url}\n")
    daemon.stop()
    site.run("schedule:run", "job")
    assert len(site.history("job")) == 2 and not (site.state / "ledger.db").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("os.environ['NEXRUN_TIMEZONE'] = 'Asia/Tokyo'", "NEXRUN_TIMEZONE was set after App()"),
        ("os.environ['NEXRUN_STATE_DIR'] = 'elsewhere'", "NEXRUN_STATE_DIR as it loads"),
        ("app.on_start(lambda: os.environ.update(NEXRUN_LEDGER='x'))", "set in on_start"),
    ],
)
@pytest.mark.slow
def test_a_setting_that_comes_too_late_is_an_error(site, source, cause):
    site.write(source)
    assert cause in site.refuses("serve")
