"""The shipped unit and generated ones, under a real systemd in namespaces of its own."""

import os
import shlex
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import psutil
import pytest

from nexrun.daemon.systemd_unit import Unit
from tests.e2e.deploying import Deploy
from tests.harness import NEXRUN, ROOT, need, wait_for

SHIPPED = (ROOT / "etc/nexrun.service").read_text()
OURS = (str(ROOT), sys.prefix, *{sys.base_prefix, os.path.realpath(sys.base_prefix)})
CONTAINER = ["unshare", "--pid", "--mount-proc", "--fork", "--kill-child"]
AWKWARD = "my 100% $HOME ${USER} 'app'"
APP = """
    import ctypes

    app.on_start(lambda: note("VERSION"))
    app.on_stop(lambda: note("stopped"))

    def hold_the_loop():
        note("holding")
        while not told("let-go"):
            ctypes.PyDLL(None).usleep(50_000)  # it keeps the GIL

    def look_around():
        app.cache.set("key", "value")
        note(f"{os.getcwd()} {os.environ.get('NOTIFY_SOCKET')}", "facts")
        note(" ".join(p for p in (".", "/tmp", "/etc") if os.access(p, os.W_OK)), "facts")

    @app.schedule
    def tasks(schedule):
        schedule.call(look_around).at_start()
        schedule.call(hold_the_loop).yearly()
        wait = "echo begun >> notes; until [ -e go ]; do sleep 0.05; done; echo ended >> notes"
        schedule.shell(wait).yearly().name("slow")
"""


class Machine:
    """A shell beside the systemd. What it mounts is seen by nobody else."""

    def __init__(self, units, log):
        self.units, self.log = units, log
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "WITH_SYSTEMD_SECONDS": "600"}
        command = [ROOT / "tests/e2e/with-systemd", units, "sh"]
        self.shell = subprocess.Popen(command, **pipes, env=env, text=True, bufsize=1)

    def run(self, *argv, code=0):
        print(f"{shlex.join(map(str, argv))} </dev/null; echo EXIT $?", file=self.shell.stdin)
        said = ""
        while "EXIT " not in (line := self.shell.stdout.readline()):
            assert line, f"systemd did not come up:\n{said}"
            said += line
        assert int(line.split()[-1]) == code, said
        return said.strip()

    def mount(self, folder, at):
        """The top folder of `at` is emptied, but for this checkout and its Python."""
        top = str(Path(*Path(at).parts[:2]))
        self.run("mount", "--mkdir", "--rbind", top, f"/run/before{top}")
        self.run("mount", "-t", "tmpfs", "none", top)
        for path in (path for path in OURS if path.startswith(f"{top}/")):
            self.run("mount", "--mkdir", "--bind", f"/run/before{path}", path)
        self.run("mount", "--mkdir", "--bind", folder, at)

    def install(self, text):
        (self.units / "nexrun.service").write_text(text)
        self.run("systemctl", "--user", "daemon-reload")

    def systemctl(self, *args, code=0):
        return self.run("systemctl", "--user", *args, "nexrun.service", code=code)

    def show(self, name):
        return self.systemctl("show", "--value", "--property", name)

    def nexrun(self, folder, *args):
        return self.run("env", "-C", folder, *NEXRUN, *args)

    def leave_running(self, folder, *args):
        self.run("sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", "env", "-C", folder, *NEXRUN, *args)


def need_namespaces():
    trial = ["unshare", "--mount", "--pid", "--net", "--fork", "true"]
    need(os.geteuid() == 0 and subprocess.run(trial).returncode == 0, "root, with namespaces")


@pytest.fixture
def machine(tmp_path):
    need_namespaces()
    need(os.path.exists("/lib/systemd/systemd"), "systemd")
    units, log = tmp_path / "units", tmp_path / "service.log"
    (units / "nexrun.service.d").mkdir(parents=True)
    (units / "nexrun.service").write_text(SHIPPED)
    (units / "nexrun.service.d/test.conf").write_text(
        "[Unit]\nDefaultDependencies=no\n"
        f"[Service]\nStandardOutput=append:{log}\nEnvironmentFile=\nUser=\nProtectHome=read-only\n"
        f"BindReadOnlyPaths={shlex.join(OURS)}\n"
    )
    machine = Machine(units, log)
    yield machine
    machine.shell.communicate()
    print(log.read_text() if log.exists() else "")


def settings(text):
    parser = ConfigParser(interpolation=None)
    parser.read_string(text)
    return parser["Service"]


def exposure(text, folder):
    need(shutil.which("systemd-analyze"), "systemd-analyze")
    (file := folder / "scored.service").write_text(text)
    command = ["systemd-analyze", "security", "--offline=true", file]
    last = subprocess.run(command, capture_output=True, text=True).stdout.strip().split("\n")[-1]
    return float(last.split(": ")[1].split()[0])


def test_the_shipped_unit_is_the_generated_one_and_is_hardened(tmp_path):
    home = "/opt/nexrun"
    unit = Unit(f"{home}/.venv/bin/python", f"{home}/app.py", home, f"{home}/.nexrun", "nexrun")
    assert unit.text() == SHIPPED
    assert exposure(SHIPPED, tmp_path) <= 3.0


def test_the_shipped_unit_starts_reloads_feeds_the_watchdog_and_stops(machine, site):
    (site.folder / ".venv").symlink_to(sys.prefix)
    site.write(APP.replace("VERSION", "first"))
    machine.mount(site.folder, home := "/opt/nexrun")
    assert machine.run("systemd-analyze", "verify", ROOT / "etc/nexrun.service") == ""

    machine.systemctl("start")
    assert site.notes() == ["first"] and machine.show("StatusText") == "Scheduling 3 tasks"
    pid = machine.show("MainPID")
    assert site.wait_for_notes(2, "facts") == [f"{home} None", ". /tmp"]

    site.write(APP.replace("VERSION", "second"))
    machine.systemctl("reload")
    assert "second" in site.notes() and machine.show("ActiveState") == "active"
    site.write("raise SystemError")
    machine.systemctl("reload", code=1)
    assert machine.show("ActiveState") == "active"
    machine.nexrun(home, "status")

    machine.leave_running(home, "schedule:run", "hold_the_loop")
    wait_for(lambda: "holding" in site.notes())
    fed = machine.show("WatchdogTimestampMonotonic")
    wait_for(lambda: machine.show("WatchdogTimestampMonotonic") != fed)
    site.tell("let-go")

    machine.leave_running(home, "schedule:run", "slow")
    wait_for(lambda: "begun" in site.notes())
    assert machine.show("MainPID") == pid
    machine.systemctl("stop", "--no-block")
    wait_for(lambda: machine.show("StatusText") == "Waiting for runs to end")
    site.tell()
    wait_for(lambda: machine.show("ActiveState") == "inactive")
    assert machine.show("Result") == "success" and site.notes()[-2:] == ["ended", "stopped"]


@pytest.mark.slow
def test_a_generated_unit_serves_an_awkward_path_under_home(machine, site, tmp_path):
    (site.folder / ".venv").symlink_to(sys.prefix)
    site.write(APP)
    machine.mount(site.folder, home := f"/home/ann/{AWKWARD}")
    python = f"{home}/.venv/bin/python"
    text = machine.run("env", "-C", home, python, "-m", "nexrun", "systemd:unit") + "\n"
    assert settings(text)["ProtectHome"] == "read-only" and exposure(text, tmp_path) <= 3.0
    machine.install(text)
    assert machine.run("systemd-analyze", "verify", machine.units / "nexrun.service") == ""

    machine.systemctl("start")
    assert site.wait_for_notes(2, "facts") == [f"{home} None", ". /tmp"]
    assert (
        machine.nexrun(home, "cache:clear") == f"Cleared 1 entry from the cache in {home}/.nexrun"
    )
    machine.systemctl("reload")
    machine.systemctl("stop")
    assert machine.show("Result") == "success"


@pytest.mark.slow
def test_a_crontabs_unit_has_no_sandbox(machine, site):
    (path := site.folder / "my crontab").write_text(
        f'MAILTO=""\n@reboot root test -w /etc && pwd > {site.folder}/notes\n'
    )
    text = site.run("systemd:unit", "--system-crontab", path).stdout
    assert not [key for key in settings(text) if key.startswith(("protect", "private", "nonew"))]
    assert (settings(text)["User"], settings(text)["WorkingDirectory"]) == ("root", "/")
    machine.install(text)
    machine.systemctl("start")
    assert site.wait_for_notes() == [os.path.expanduser("~root")]
    machine.systemctl("stop")


@pytest.mark.slow
def test_as_pid_1_it_reaps_orphans_and_stops_on_term(site, monkeypatch):
    need_namespaces()
    monkeypatch.setattr("tests.harness.NEXRUN", [*CONTAINER, *NEXRUN])
    site.write("""
        orphan = "pid=$(setsid sleep 0.1 & echo $!); while [ -e /proc/$pid ]; do sleep 0.05; done"
        app.schedule(lambda s: s.shell(orphan).at_start().name("orphan"))
    """)
    daemon = site.serve()
    assert daemon.log("started")[0]["pid"] == 1
    assert daemon.finished("orphan")["outcome"] == "succeeded"
    psutil.Process(daemon.pid).children()[0].terminate()
    assert daemon.process.wait(40) == 0 and daemon.log("stopped")


@pytest.mark.slow
def test_reboot_lines_run_again_in_a_new_container(site, monkeypatch):
    need_namespaces()
    monkeypatch.setattr("tests.harness.NEXRUN", [*CONTAINER, *NEXRUN])
    (site.folder / "crontab").write_text("@reboot true\n")
    for _ in range(2):
        daemon = site.serve("--crontab", "crontab")
        assert daemon.finished("true")["outcome"] == "succeeded"
        psutil.Process(daemon.pid).children()[0].terminate()
        assert daemon.process.wait(40) == 0


@pytest.mark.slow
def test_the_printed_unit_follows_releases_through_reloads_and_restarts(machine, site):
    deploy = Deploy(site)
    deploy.release(1)
    machine.mount(site.folder, home := "/srv/shop")
    python = f"{home}/current/.venv/bin/python"
    text = machine.run("env", "-C", f"{home}/current", python, "-m", "nexrun", "systemd:unit")
    assert "releases" not in text
    path = f"Environment=PATH={home}/current/.venv/bin:/usr/bin:/bin"
    machine.install(text.replace("[Service]", f"[Service]\n{path}") + "\n")
    machine.systemctl("start")
    deploy.expect(1, home)
    for number, verb in enumerate(("reload", "restart", "reload"), 2):
        deploy.release(number)
        machine.systemctl(verb)
        deploy.delete(number - 1)
        deploy.expect(number, home)
    machine.nexrun(f"{home}/current", "status")
    machine.systemctl("stop")
    deploy.check_history()


def test_options_reach_the_unit_and_obstacles_are_named(site):
    site.write("")
    options = ("--writable", "data", "--http", "8080", "--stop-timeout", "10m", "--user", "nobody")
    done = site.run("systemd:unit", *options)
    unit = settings(done.stdout)
    assert unit["ExecStart"].endswith("serve --stop-timeout 600 --http 8080")
    assert int(unit["TimeoutStopSec"]) > 600 and unit["User"] == "nobody"
    assert str(site.folder / "data") in unit["ReadWritePaths"].split()
    assert f"{site.folder}/data does not exist" in done.stderr
    assert f"install -d -m 700 -o nobody {site.state}" in done.stderr
    assert "not a user's name" in site.refuses("systemd:unit", "--user", "a\nExecStartPre=x")


def test_a_crontabs_unit_keeps_its_state_where_its_user_looks_for_it(site):
    (site.folder / "crontab").write_text("@daily true\n")
    text = site.run("systemd:unit", "--crontab", "crontab", "--user", "daemon").stdout
    state = os.path.expanduser("~daemon/.local/state/nexrun")
    assert f"--state-dir {state} serve" in settings(text)["ExecStart"]


def test_the_sandbox_hides_nothing_that_the_app_needs(tmp_path):
    (link := tmp_path / "app").symlink_to("/home/ann/app")
    unit = Unit("/usr/bin/python3", "app", "/srv/app", "/var/lib/jobs", "ann")
    plain = settings(unit.text())
    assert plain["ReadWritePaths"] == "/srv/app /var/lib/jobs"
    assert (plain["ProtectHome"], plain["PrivateTmp"]) == ("yes", "yes")
    assert settings(unit._replace(folder=str(link)).text())["ProtectHome"] == "read-only"
    assert settings(unit._replace(readable=["/root/.pyenv"]).text())["ProtectHome"] == "read-only"
    shared = settings(unit._replace(folder="/tmp/app").text())
    assert shared["PrivateTmp"] == "no" and "/tmp" in shared["ReadWritePaths"].split()
