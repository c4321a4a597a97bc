"""The projects in docs/examples pass their own suites, run as their readers would run them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.manual import PLAIN
from tests.support.processes import run

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PROJECTS = sorted(path.parent.name for path in EXAMPLES.glob("*/pyproject.toml") if b"qmesh_env" in path.read_bytes())
ORDERS = {"shuffled": ["--random-order-seed=1"], "shuffled_under_xdist": ["--random-order-seed=2", "-n", "2"]}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("project", PROJECTS)
def test_its_suite_passes(project, order, tmp_path):
    folder = shutil.copytree(EXAMPLES / project, tmp_path / project)
    count = sum(path.read_text(encoding="utf-8").count("def test_") for path in folder.rglob("test_*.py"))
    options = ["-q", "--random-order-bucket=global", *ORDERS[order]]
    output = run(sys.executable, "-m", "pytest", *options, cwd=folder, env=PLAIN)
    assert int(re.search(r"^(\d+) passed", output, re.MULTILINE)[1]) >= count > 0, output
    assert not (folder / "qmesh-data").exists()
