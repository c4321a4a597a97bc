"""Replica sets of real processes, on machines that are network namespaces."""

import sys
from pathlib import Path

import pytest

from tests.interop.replication import chaos
from tests.support.machines import in_new_namespace
from tests.support.processes import run

pytestmark = pytest.mark.timeout(900)


def test_the_manuals_commands():
    run(*in_new_namespace(sys.executable, "-m", "pytest", Path(__file__).with_name("manual.py")), timeout=600)


def test_stock_clients_lose_nothing_in_a_short_run_of_faults():
    assert "8 faults" in run(sys.executable, "-m", chaos.__name__, "--faults", 8, "--seed", 1, timeout=600)
