"""The wheel, built from a copy and installed away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution, distribution

import pytest
from packaging.requirements import Requirement

from tests.harness import ROOT


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def requirements(of):
    """What it needs with no extras, and what they need in turn."""
    wanted = map(Requirement, of.requires or ())
    names = {r.name for r in wanted if r.marker is None or r.marker.evaluate({"extra": ""})}
    return names.union(*(requirements(distribution(name)) for name in names))


def build(folder):
    source = folder / "source"
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, ignore=junk)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("*.whl")), source / "runtime"


def install(wheel, venv):
    """Only the declared dependencies are lent to it, so that no registry is needed."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel)
    [packages] = venv.glob("lib/*/site-packages")
    for name in requirements(PathDistribution(next(packages.glob("nexrun-*.dist-info")))):
        lent = distribution(name)
        for top in {file.parts[0] for file in lent.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(lent.locate_file(top))
    return venv / "bin/nexrun"


@pytest.mark.slow
def test_the_wheel_holds_the_package_alone_and_serves_a_new_app(site, tmp_path, monkeypatch):
    wheel, source = build(tmp_path)
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (source / "nexrun").rglob("*") if path.is_file())
    assert held == {str(path.relative_to(source)) for path in files}
    assert {"nexrun/py.typed", "nexrun/cli/app.py.template"} <= held

    monkeypatch.setattr("tests.harness.NEXRUN", [install(wheel, tmp_path / "venv")])
    site.env.pop("PYTHONPATH", None)
    site.run("init")
    daemon = site.serve()
    assert daemon.finished("greet nexrun")["outcome"] == "succeeded"
    assert daemon.log("Hello, nexrun!") and daemon.stop() == 0

    for extra, name, value in (
        ("web", "NEXRUN_HTTP", "127.0.0.1:0"),
        ("postgres", "NEXRUN_LEDGER", f"postgresql:///nexrun?host={tmp_path}"),
        ("alerts", "NEXRUN_ALERTS", "json://127.0.0.1"),
    ):
        with monkeypatch.context() as patch:
            patch.setitem(site.env, name, value)
            [line] = site.refuses("serve").splitlines()
        assert f"pip install '.[{extra}]'" in line
