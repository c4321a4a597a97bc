from urllib.parse import urlsplit

import pytest

from qmesh import BrokerInstance, BrokerOptions
from tests.interop.admin.management import Management
from tests.support.processes import LOOPBACK
from tests.support.rabbitmq import RabbitMQ


@pytest.fixture(scope="module")
def rabbit():
    with RabbitMQ(management=True, settings="collect_statistics_interval = 500") as server:
        yield Management(server.http_port, server.amqp_url)


@pytest.fixture
def ours(tmp_path):
    with BrokerInstance(BrokerOptions(data=str(tmp_path / "data"), amqp=0, http=f"{LOOPBACK}:0", workers=2)) as broker:
        yield Management(urlsplit(broker.http_url).port, broker.amqp_url)
