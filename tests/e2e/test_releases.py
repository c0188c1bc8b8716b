"""Symlink deploys: the new code and folder are used each time, and the history is one."""

import pytest

from nexrun.system.state import default_folder
from tests.e2e.deploying import Deploy


@pytest.fixture
def deploy(site):
    return Deploy(site)


@pytest.fixture
def serve(deploy, site, monkeypatch):
    """As a release's own `nexrun` script does, this names its Python by the real path."""

    def serve(number, **options):
        python = deploy.folder(number) / ".venv/bin/python"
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
        ("releases/2", "releases/1/app.py", ".nexrun"),
        ("releases/2", "current/shop/jobs/app.py", ".nexrun-shop-jobs"),
        ("v2", "current/app.py", ".nexrun"),
        ("projects/one", "projects/other/app.py", "projects/other/.nexrun"),
        (None, "releases/1/app.py", "releases/1/.nexrun"),
    ],
)
def test_where_state_belongs(tmp_path, target, app, state):
    if target:
        (tmp_path / "current").symlink_to(target)
    assert default_folder(str(tmp_path / app)) == str(tmp_path / state)
