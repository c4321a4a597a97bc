"""Runs isolated.py in a network namespace that has only loopback, since its servers listen on every interface."""

import sys
from pathlib import Path

import pytest

from tests.support.apache_rocketmq import VERSION_4, proxy_classpath, server_classpath
from tests.support.machines import in_new_namespace
from tests.support.processes import run


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cases", ["Version4", "Version5"])
def test_in_a_network_namespace(cases):
    server_classpath(), server_classpath(VERSION_4), proxy_classpath()  # Maven can't be reached from there.
    tests = [sys.executable, "-m", "pytest", Path(__file__).with_name("isolated.py"), "-k", cases]
    run(*in_new_namespace(*tests), timeout=600)
