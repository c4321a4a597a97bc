import contextlib
from urllib.parse import urlsplit

import pika
import pytest

from tests.interop.admin.management import Management
from tests.interop.console.tab import ODD_NAME, PHONE, Tab
from tests.support.chromium import chromium
from tests.support.processes import PATIENCE


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """At phone width. The test fails if a request leaves the console, or the browser refuses or misses anything."""
    strays, complaints = [], []

    def open_tab(url, **options):
        context = stack.enter_context(browser.new_context(base_url=url, viewport=PHONE, **options))
        context.set_default_timeout(PATIENCE * 1000)
        context.on("request", lambda request: is_own(request.url, url) or strays.append(request.url))
        context.on("console", complaints.append)
        return Tab(context.new_page())

    def is_own(wanted, url):
        return wanted.startswith(url + "/") and not wanted.endswith("/planted")

    with contextlib.ExitStack() as stack:
        yield open_tab
    assert strays == []
    # The status of a page is for its test to judge.
    assert [
        each.text for each in complaints if "status of" not in each.text or "/static/" in each.location["url"]
    ] == []


@pytest.fixture
def tab(qmesh_broker, open_tab):
    return open_tab(qmesh_broker.http_url)


@pytest.fixture
def api(qmesh_broker):
    return Management(urlsplit(qmesh_broker.http_url).port, qmesh_broker.amqp_url)


@pytest.fixture
def connect(qmesh_broker):
    """Gives a pika channel on a new connection of that name."""
    connections = []

    def connect(name):
        parameters = pika.URLParameters(qmesh_broker.amqp_url + "?heartbeat=0")
        parameters.client_properties = {"connection_name": name}
        connections.append(pika.BlockingConnection(parameters))
        channel = connections[-1].channel()
        channel.confirm_delivery()
        return channel

    yield connect
    for each in connections:
        with contextlib.suppress(pika.exceptions.AMQPConnectionError):
            each.close()


@pytest.fixture
def channel(connect):
    return connect(ODD_NAME)
