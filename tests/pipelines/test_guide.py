import re
import shlex
import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.test_docs import write_files

PAGE = "guides/nightly-pipeline.md"


@pytest.mark.slow
def test_the_nightly_pipeline_from_start_to_end(site):
    write_files(PAGE, site.folder)
    test = "import test_pipeline as tests; tests.test_no_report_without_its_load()"
    subprocess.run([sys.executable, "-c", test], cwd=site.folder, env=site.env, check=True)
    daemon = site.serve()
    commands = re.findall(r"^\$ nexrun (.*)\n([^$`]*)", (ROOT / "docs" / PAGE).read_text(), re.M)
    assert len(commands) == 8
    for command, shown in commands:
        printed = site.run(*shlex.split(command)).stdout
        assert re.sub(r"Backfill \d+", "", shown) in re.sub(r"Backfill \d+", "", printed)
    daemon.finished("report", 8)
    reports = {file.name: file.read_text() for file in site.folder.glob("report-2026-*")}
    assert reports == {f"report-2026-12-{day}.txt": "63.0" for day in range(21, 25)}
