import os

import pytest


@pytest.fixture(scope="module")
def broker(request):
    """qmesh. `INTEROP_BROKER=rabbitmq` runs the same tests on RabbitMQ, to tell a wrong test from a wrong broker."""
    return request.getfixturevalue(os.environ.get("INTEROP_BROKER", "qmesh"))
