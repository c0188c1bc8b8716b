"""Symlink deploys: the new code and folder are used each time, and the history is one."""

import os
import shutil
import subprocess
import sys
from subprocess import PIPE

import pytest

from nexrun.system.releases import through_link
from nexrun.system.state import StateFolder
from nexrun.system.state_location import default_folder, folder_to_serve
from tests.e2e.deploying import Deploy
from tests.harness import need


@pytest.fixture
def deploy(site):
    return Deploy(site)


@pytest.fixture
def serve(deploy, site, monkeypatch):
    """As a release's own `nexrun` script does, this names its Python by the real path."""

    def serve(number, **options):
        python = deploy.folder(number) / ".venv/bin/python"
        options["env"] = site.env | {"PATH": f"{python.parent}:{site.env['PATH']}"}  # activated
        with monkeypatch.context() as patch:
            patch.setattr("tests.harness.NEXRUN", [python, "-P", "-m", "nexrun"])
            return site.serve(**{"cwd": deploy.current} | options)

    return serve


def nexrun(deploy, *args):
    return deploy.site.run("--app", deploy.current / "app.py", *args).stdout


@pytest.mark.parametrize("how", ["cd", pytest.param("--app", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_three_releases_by_reload_and_by_restart(deploy, serve, how):
    options = {"before": ("--app", deploy.current / "app.py")} if how == "--app" else {}
    deploy.release(1)
    daemon = serve(1, **options)
    deploy.expect(1)
    deploy.release(2)
    nexrun(deploy, "reload")
    deploy.delete(1)
    deploy.expect(2)
    assert "plain" in nexrun(deploy, "schedule:why", "plain")
    deploy.release(3)
    assert daemon.stop() == 0
    deploy.delete(2)
    daemon = serve(3, **options)
    deploy.expect(3)
    assert daemon.stop() == 0
    deploy.check_history()


@pytest.mark.slow
def test_state_inside_an_old_release_is_found_and_moved_out(deploy, serve, site):
    deploy.release(1, link=False)
    old = serve(1, cwd=deploy.folder(1))
    deploy.expect(1)
    deploy.release(2)
    assert str(deploy.folder(1) / ".nexrun") in nexrun(deploy, "status", "--json")
    assert f"--state-dir {site.state} " in nexrun(deploy, "systemd:unit")
    assert "another daemon" in site.refuses("--app", deploy.current / "app.py", "serve")
    old.stop()
    daemon = serve(2)
    deploy.delete(1)
    deploy.expect(2)
    daemon.stop()
    deploy.check_history()


@pytest.mark.slow
def test_a_link_of_any_name_is_followed_if_the_shell_came_through_it(sites):
    one, two, site = sites("one"), sites("two"), sites("site")
    for release in (one, two):
        release.write("app.on_start(lambda: note(os.getcwd()))")
    (link := site.folder / "live").symlink_to(one.folder)
    site.env |= {"PWD": str(link), "NEXRUN_STATE_DIR": str(site.state)}
    site.serve(cwd=link)
    link.unlink()
    link.symlink_to(two.folder)
    site.run("reload")
    assert (one.notes(), two.notes()) == ([str(one.folder)], [str(two.folder)])


@pytest.mark.parametrize(
    ("target", "app", "state"),
    [
        ("releases/2", "releases/1", ".nexrun"),
        ("releases/2", "releases/2/my-shop/jobs", ".nexrun-my--shop-jobs"),
        ("projects/one", "projects/one", "projects/one/.nexrun"),
        ("projects/one", "projects/other", "projects/other/.nexrun"),
        (None, "releases/1", "releases/1/.nexrun"),
    ],
)
def test_where_state_belongs(tmp_path, target, app, state):
    (tmp_path / app).mkdir(parents=True)
    if target:
        (tmp_path / "current").symlink_to(target)
    assert default_folder(f"{tmp_path}/{app}/app.py") == str(tmp_path / state)


def ledger_in(folder, written):
    folder.mkdir(parents=True)
    (folder / "ledger.db").write_text(str(written))
    os.utime(folder / "ledger.db", (written, written))
    return str(folder)


def test_of_several_old_ledgers_the_one_in_use_is_taken(deploy, site):
    old, newer = (ledger_in(deploy.folder(n) / ".nexrun", n) for n in (1, 2))
    deploy.folder(3).mkdir()
    deploy.point_at(3)
    site.state.mkdir()  # empty, as made for a service's user
    app = str(deploy.current / "app.py")
    assert (default_folder(app), default_folder(f"{deploy.folder(1)}/app.py")) == (newer, old)
    hold = (
        f"from nexrun.system.state import *; (s := StateFolder({old!r})).claim(); print(); input()"
    )
    with subprocess.Popen([sys.executable, "-uc", hold], stdin=PIPE, stdout=PIPE) as daemon:
        daemon.stdout.readline()
        assert default_folder(app) == old
        daemon.communicate(b"\n")
    assert folder_to_serve(app).read("ledger.db") == "2"
    assert default_folder(f"{deploy.folder(1)}/app.py") == str(site.state)


def test_a_ledger_that_is_shared_or_cannot_be_moved_stays_in_use(deploy, site):
    for number in (1, 2):
        deploy.folder(number).mkdir(parents=True)
    deploy.point_at(2)
    (deploy.folder(1) / ".nexrun").symlink_to(shared := ledger_in(site.folder / "shared", 1))
    (site.state / "in the way").mkdir(parents=True)
    assert folder_to_serve(app := str(deploy.current / "app.py")).path == shared
    shutil.rmtree(site.state)
    assert folder_to_serve(app).path == shared
    deploy.delete(1)
    assert StateFolder(default_folder(app)).path == shared


def test_a_strangers_link_is_not_followed(tmp_path):
    need(os.geteuid() == 0, "root")
    (folder := tmp_path / "shop").mkdir()
    (link := tmp_path / "current").symlink_to("shop")
    assert through_link(str(folder)) == str(link)
    os.lchown(link, 65534, 65534)
    assert through_link(str(folder)) == str(folder)
