"""Runs the SDKs in a network namespace that has only loopback, since Apache's proxy listens on every interface."""

import sys

import pytest

from tests.interop.grpc import sdks
from tests.support.apache_rocketmq import proxy_classpath, server_classpath
from tests.support.machines import in_new_namespace
from tests.support.processes import run


@pytest.mark.timeout(900)
@pytest.mark.parametrize("file", ["scenarios.py", "on_qmesh.py"])
def test_in_a_network_namespace(file):
    server_classpath(), proxy_classpath(), sdks.install()  # No registry can be reached from there.
    run(*in_new_namespace(sys.executable, "-m", "pytest", sdks.HERE / file), timeout=600)
