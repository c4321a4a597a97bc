"""Ways to set a qmesh server up, which several benchmarks need."""

import base64
import ssl
from pathlib import Path

from benchmarks.amqp_load import bind_queue, declare_queue
from tests.support.certificates import Certificates
from tests.support.processes import LOOPBACK, free_port
from tests.support.server import QmeshProcess

ROOT = Path(__file__).resolve().parents[1]
GUEST_LOGIN = {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()}
BATCH_COUNT = 50


class TlsQmesh(QmeshProcess):
    """Also serves AMQP over TLS on `tls_port`, to clients with the context `tls`."""

    def __init__(self, *flags, **settings):
        super().__init__(*flags, **settings)
        files = Certificates(self.folder / "tls")
        self.tls_port, self.tls = free_port(), ssl.create_default_context(cafile=files.ca)
        self.command += [f"--amqp=tls://{LOOPBACK}:{self.tls_port}"]
        self.command += [f"--tls-certificate={files.certificate}", f"--tls-key={files.key}"]


def batches(names):
    return (names[at : at + BATCH_COUNT] for at in range(0, len(names), BATCH_COUNT))


def declare_many(connection, names):
    """Durable queues, each bound to `amq.direct` by its name."""
    for batch in batches(names):
        connection.call(*map(declare_queue, batch), *(bind_queue(name, "amq.direct", name) for name in batch))
