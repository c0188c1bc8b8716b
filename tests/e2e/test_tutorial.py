"""Each command of the tutorial prints what the page shows."""

import re
import shlex
import subprocess

import pytest

from tests.harness import NEXRUN, ROOT
from tests.test_docs import FENCE


@pytest.mark.slow
def test_the_tutorial_from_start_to_end(site):
    checked = 0
    for fence in FENCE.finditer((ROOT / "docs/tutorial.md").read_text()):
        if fence["title"]:
            with (site.folder / fence["title"]).open("a") as file:
                file.write(fence[4])
        elif fence[4].startswith("nexrun serve"):
            site.serve("--http", 0)
        for command, shown in re.findall(r"^\$ (.*)\n([^$]*)", fence[4], re.M):
            line = re.sub("^nexrun", shlex.join(NEXRUN), command) + " 2>&1"
            done = subprocess.run(
                line, shell=True, cwd=site.folder, env=site.env, capture_output=True
            )
            assert shown.strip() in done.stdout.decode()
            checked += 1
    assert checked == 13
