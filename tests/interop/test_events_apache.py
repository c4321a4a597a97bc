"""The event bus on Apache RocketMQ."""

import pytest

from qmesh.testing import TestCase
from tests.events.contract import InProcessContract, ProcessContract
from tests.support.apache_rocketmq import apache_rocketmq


@pytest.fixture(scope="class")
def shared_server(request):
    with apache_rocketmq() as (name_server, _):
        request.cls.url = name_server.url
        yield


@pytest.mark.usefixtures("shared_server")
class ContractTests(InProcessContract, ProcessContract, TestCase):
    pass
