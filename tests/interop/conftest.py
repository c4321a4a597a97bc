"""The brokers that interop tests share."""

import pytest

from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess


@pytest.fixture(scope="session")
def rabbitmq():
    with RabbitMQ() as server:
        yield server


@pytest.fixture(scope="module")
def qmesh():
    with QmeshProcess() as server:
        yield server
