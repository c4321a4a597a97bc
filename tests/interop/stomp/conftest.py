"""Each test that takes `broker` runs on qmesh and on RabbitMQ's STOMP plugin."""

import pytest

from tests.support.processes import free_port
from tests.support.rabbitmq import RabbitMQ
from tests.support.server import QmeshProcess


@pytest.fixture(scope="module", params=["qmesh", "rabbitmq"])
def broker(request):
    if request.param == "qmesh":
        port = free_port()
        server = QmeshProcess(f"--stomp={port}", "--workers=2")
        server.stomp_port = server.web_stomp_port = port
    else:
        server = RabbitMQ(stomp=True)
    with server:
        yield server
