"""Operating a daemon from the command line."""

import json
import os
import random
import signal
import socket
import subprocess

import psutil
import pytest

from nexrun.system import ipc
from nexrun.system.state import StateFolder
from tests.harness import need, wait_for

APP = r"""
calls = []
tick(60_000, calls.append)

def report():
    calls.append(1)
    print("for", current_run().scheduled_for.isoformat(), "in", os.getpid())

def wait():
    print("first")
    note("waiting")
    wait_until_told()
    print("second")

def spin():
    note("spinning")
    while True:
        pass

async def async_spin():
    spin()

def fail():
    print("\x1b[2J<b>")
    raise ValueError("\x1b[31mred")

@app.command("calls", in_daemon=True)
@click.option("--code", default=0)
def count(code):
    "Count the calls."
    click.echo(len(calls))
    click.echo("aside", err=True)
    sys.exit(code)

@app.command("greet")
@click.argument("name")
def greet(name):
    click.echo(f"hello {name} from {os.getpid()}")

@app.schedule
def tasks(s):
    s.call(report).name("reports.nightly").cron("0 2 29 2 *").timezone("Europe/Berlin")
    with s.group().cron("0 0 29 2 *"):
        s.call(wait).without_overlapping()
        s.call(spin)
        s.call(async_spin)
        s.call(fail).name("fail\x1b[0m")
    s.call(int).name("often").every("100ms")

@app.on_start
def more():
    app.schedule(lambda s: s.call(int).name("added").yearly())
"""


@pytest.fixture
def site(sites):
    site = sites("a state folder with a very long path " * 4)
    site.write(APP)
    return site


@pytest.mark.slow
def test_list_needs_no_daemon_and_shows_live_state_with_one(site):
    rows = site.json("schedule:list", "--from", "2027-01-01", "--count", 2)
    assert rows[0] == {
        "name": "reports.nightly",
        "schedule": "At 02:00, on day 29 of the month, only in February",
        "timezone": "Europe/Berlin",
        "next": ["2028-02-29T02:00:00+01:00", "2032-02-29T02:00:00+01:00"],
        "state": "active",
        "last": None,
        "description": "",
    }
    assert site.history() == [] and not site.state.exists()
    site.serve()
    site.run("schedule:run", "fail\x1b[0m", code=1)
    site.run("schedule:pause", "spin")
    rows = {row["name"]: row for row in site.json("schedule:list")}
    assert list(rows)[-1] == "added" and rows["spin"]["state"] == "paused"
    assert (rows["fail\x1b[0m"]["state"], rows["fail\x1b[0m"]["last"]["outcome"]) == (
        "failing",
        "failed",
    )
    for command in (
        ["schedule:list"],
        ["schedule:history", "--failed"],
        ["schedule:logs", "fail\x1b[0m"],
        ["top"],
        ["status"],
    ):
        done = site.run(*command, code=None)
        assert "\x1b" not in done.stdout + done.stderr and "\\x1b[" in done.stdout
    assert site.json("status", code=1)["troubles"]["fail\x1b[0m"] == "failing"


@pytest.mark.slow
def test_run_by_hand_with_and_without_a_daemon(site):
    alone = site.run("schedule:run", "nightly", "--for", "2027-03-01 02:00")
    assert (
        alone.stdout.startswith("for 2027-03-01T02:00:00+01:00") and "not running" in alone.stderr
    )
    daemon = site.serve()
    site.run("schedule:pause")
    assert site.run("schedule:run", "NIGHTLY").stdout.endswith(f"in {daemon.worker}\n")
    assert [run["outcome"] for run in site.history("nightly")] == ["succeeded"] * 2
    assert "Did you mean 'reports.nightly'?" in site.refuses("schedule:run", "reports.nihgtly")
    assert "Traceback" not in daemon.text()
    assert "the slot to run it for" in site.refuses("schedule:run", "nightly", "--for", "someday")


@pytest.mark.slow
def test_a_manual_run_streams_takes_the_lock_and_can_be_followed(site):
    by_hand = site.popen("schedule:run", "wait", stdout=subprocess.PIPE)
    assert by_hand.stdout.readline() == b"first\n"
    site.serve()
    assert "run 1 was still running" in site.run("schedule:run", "wait", code=1).stderr
    follower = site.popen("schedule:logs", "wait", "--follow", stdout=subprocess.PIPE)
    assert follower.stdout.readline() == b"first\n"
    site.tell()
    for process in (by_hand, follower):
        assert (process.communicate(timeout=40)[0], process.returncode) == (b"second\n", 0)


@pytest.mark.slow
def test_a_pause_has_a_reason_survives_a_restart_and_ends(site):
    daemon = site.serve()
    assert (
        str(site.state)
        in site.run("schedule:pause", "often", "--for", "2h", "--reason", "vendor down").stdout
    )
    daemon.stop()
    daemon = site.serve()
    skipped = daemon.finished("often")
    assert skipped["reason"].startswith("paused until ") and skipped["reason"].endswith(
        ": vendor down"
    )
    assert "vendor down" in site.run("schedule:why", "often").stdout
    assert "is resumed" in site.run("schedule:resume", "often").stdout
    daemon.wait_for_log("run finished", task="often", outcome="succeeded")
    assert "Did you mean 'often'?" in site.refuses("schedule:pause", "ofetn")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "place"),
    [("wait", "in wait_until_told"), ("spin", "in spin"), ("async_spin", "in spin")],
)
def test_kill_says_where_the_run_was(site, task, place):
    site.serve()
    by_hand = site.popen("schedule:run", task)
    site.wait_for_notes()
    killed = site.run("schedule:kill", task).stdout
    assert place in killed and "has stopped: cancelled" in killed
    assert by_hand.wait(40) == 1
    assert "no run of" in site.refuses("schedule:kill", task)


@pytest.mark.slow
def test_kill_works_while_the_daemon_is_stopping(site):
    daemon = site.serve()
    by_hand = site.popen("schedule:run", "wait")
    site.wait_for_notes()
    daemon.process.terminate()
    daemon.wait_for_log("waiting for")
    assert "has stopped: cancelled" in site.run("schedule:kill", "wait").stdout
    assert (by_hand.wait(40), daemon.process.wait(40)) == (1, 0)


@pytest.mark.slow
def test_the_apps_own_commands(site):
    assert "not running" in site.refuses("calls")
    assert "Count the calls." in site.run("calls", "--help").stdout
    assert "greet" in site.run("--help").stdout
    assert "Did you mean 'greet'?" in site.refuses("gret")
    daemon = site.serve()
    site.run("schedule:run", "nightly")
    done = site.run("calls", "--code", 7, code=7)
    assert (done.stdout, done.stderr) == ("1\n", "aside\n")
    assert "No such option" in site.run("calls", "--wrong", code=2).stderr
    assert str(daemon.worker) not in site.run("greet", "you").stdout
    assert [(t["kind"], t["interval_ms"]) for t in site.json("timer:list")] == [("tick", 60_000)]
    site.env |= {"_NEXRUN_COMPLETE": "bash_complete", "COMP_WORDS": "nexrun gr", "COMP_CWORD": "1"}
    assert site.run().stdout == "plain,greet\n"


@pytest.mark.slow
def test_commands_say_whether_the_daemon_is_absent_stale_held_or_frozen(site):
    assert f"not running in {site.state}" in site.run("status", code=3).stdout
    daemon = site.serve()
    by_hand = site.popen("schedule:run", "spin", stderr=subprocess.PIPE)
    site.wait_for_notes()
    wait_for(lambda: "held for" in site.run("status", code=None).stdout)
    assert "of 'spin'" in site.refuses("calls")
    waiting = site.popen("schedule:run", "nightly", stderr=subprocess.PIPE)
    assert b"of 'spin', so the run waits" in waiting.stderr.readline()
    assert "is paused" in site.run("schedule:pause").stdout
    psutil.Process(daemon.pid).send_signal(signal.SIGSTOP)
    assert "frozen" in site.refuses("timer:list")
    daemon.kill()
    for process in (by_hand, waiting):
        assert b"went away" in process.communicate(timeout=40)[1]
    assert "stale socket" in site.run("status", code=3).stdout
    assert "stale socket" in site.refuses("reload")
    assert [run["outcome"] for run in site.history("spin")] == ["interrupted"]


@pytest.mark.slow
def test_status_imports_neither_gevent_nor_the_app(site):
    site.serve()
    site.env["PYTHONPROFILEIMPORTTIME"] = "1"
    for command in ("status", "schedule:history", "timer:list"):
        imported = site.run(command).stderr
        assert "nexrun.cli" in imported and "gevent" not in imported


@pytest.mark.slow
def test_what_root_makes_belongs_to_the_services_user(site):
    need(os.geteuid() == 0, "root")
    os.chown(site.folder, 65534, 65534)
    for command in (["cache:clear"], ["schedule:run", "nightly"], ["schedule:pause"]):
        site.run(*command)
    made = [site.state, *site.state.iterdir()]
    assert [path.name for path in made if path.stat().st_uid != 65534] == [] and len(made) > 4


@pytest.mark.slow
def test_the_app_is_found_as_a_file_or_a_module_and_the_state_agrees(site, tmp_path):
    (site.folder / "pack").mkdir()
    (site.folder / "pack/two.py").write_text("from nexrun import App\none, other = App(), App()")
    assert "one or other" in site.refuses("--app", "pack.two", "check")
    for spelling in ("pack.two:one", "pack/two.py:other"):
        assert f"in {site.folder}/pack/.nexrun" in site.run("--app", spelling, "cache:clear").stdout
    assert site.run("--version").stdout.startswith("nexrun 0.")


def test_malformed_control_messages_get_clean_refusals(site):
    daemon, rng = site.serve(), random.Random(1)
    values = [
        None,
        True,
        -1,
        2**70,
        1e308,
        "",
        "\0\ud800",
        "often",
        "9" * 5000,
        [],
        [[]],
        ["x"],
        {},
    ]
    keys = ["task", "when", "target", "argv", "known", "after", "count", "runs", "send", "self"]
    requests = [b"[" * 3000, b"\xff\xfe", b"{}", b'{"op": 1}', b"9" * 4000]
    for _ in range(300):
        fields = {key: rng.choice(values) for key in rng.sample(keys, rng.randint(0, 2))}
        if rng.random() < 0.2:
            fields = {"known": [], "after": rng.choice(values), "count": rng.choice(values)}
        op = rng.choice(["status", "run", "kill", "command", "added_tasks", "timers", "x"])
        requests.append(json.dumps({"op": op, **fields}).encode()[: rng.choice([4000, 4000, 20])])
    for request in requests:
        with ipc.connect(StateFolder(str(site.state)), ipc.CONTROL, 30) as connection:
            connection.sendall(request + b"\n")
            connection.shutdown(socket.SHUT_WR)
            answer = json.loads(connection.makefile("rb").readlines()[-1])
            assert answer.keys() <= {"error", "kind", "result"}
    assert not daemon.log(level="error") and "Traceback" not in daemon.text()
    wait_for(lambda: site.json("status")["state"] == "healthy")
