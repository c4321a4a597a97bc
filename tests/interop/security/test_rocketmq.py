"""RocketMQ over TLS with credentials, in a cluster whose name server and broker are separate processes."""

import contextlib
import queue
import re
from pathlib import Path

import pytest

from qmesh.client import Admin, BrokerError, LoginRefusedError, Message, Producer, PullConsumer
from qmesh.events import BackendError, Event, EventBus
from tests.support.apache_rocketmq import ApacheBroker
from tests.support.certificates import Certificates
from tests.support.maven import QUICK_START
from tests.support.processes import LOOPBACK, PATIENCE, ServerProcess, free_port, run, wait_until
from tests.support.redis import RedisServer
from tests.support.rocketmq_drivers import driver_command
from tests.support.server import SCRIPTS

ANN, BROKERS = ("ann", "ann/s+secret="), ("brokers", "the-brokers-secret")
THE_BUS = r"^qmesh\.((topic|group)\.qmesh-(events|later|dead)-shop$|group\.shop-)"  # As the manual has it.
HERS = THE_BUS + r"|^qmesh\.topic\.shop-"
LOCAL_USERS = "org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider"
SETTINGS = f"""
[users.brokers]
administrator = true
secret_key = "{BROKERS[1]}"

[users.ann]
secret_key = "{ANN[1]}"
configure = '{HERS}'
write = '{HERS}'
read = '{HERS}'
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.certificates = certificates = Certificates(folder)
        self.config = folder / "qmesh.toml"
        files = f'tls_certificate = "{certificates.certificate}"\ntls_key = "{certificates.key}"'
        self.config.write_text(files + SETTINGS)
        self.address = f"{LOOPBACK}:{free_port()}"

    def start(self):
        self.name_server = self.server("qmesh-nameserver", nameserver=f"tls://{self.address}")
        self.broker = self.server(
            "qmesh-broker",
            amqp="off",
            http="off",
            rocketmq=f"tls://{LOOPBACK}:0",
            register=f"tls://{self.address}",
            register_as=BROKERS[0],
            tls_ca=self.certificates.ca,
        )
        self.broker.wait_for_log("Registered with the name server")

    def server(self, plugin, **settings):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        process = self.enter_context(contextlib.closing(ServerProcess()))
        process.command = [SCRIPTS / "twistd", "-n", "--pidfile=", plugin, "--config", self.config, *flags]
        process.launch()
        process.wait_for_log(" is ready")
        return process

    def url(self, login=ANN):
        return f"rocketmqs://{':'.join(login)}@{self.address}?ca={self.certificates.ca}"

    def java_properties(self):
        """Unless all are set, Apache's code trusts any certificate."""
        verified = {"tls.test.mode.enable": "false", "tls.client.authServer": "true"}
        return verified | {"tls.enable": "true", "tls.client.trustCertPath": self.certificates.ca}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("secured")) as cluster:
        cluster.start()
        yield cluster
        for secret in (ANN[1], BROKERS[1]):
            assert secret not in cluster.name_server.log + cluster.broker.log


@pytest.mark.timeout(600)
@pytest.mark.parametrize("library", ["client:5.3.3", "tools:4.9.8"])  # In 4.9, signing is not in the client's jar.
def test_the_java_client(cluster, library, tmp_path):
    command = driver_command(
        Path(__file__).with_name("Secured.java"),
        *ANN,
        name_servers=[cluster.address],
        home=tmp_path,
        library=library,
        properties=cluster.java_properties() | {"rocketmq.client.rebalance.waitInterval": 500},
    )
    output = run(*command)
    assert "RESULT consumed" in output, output
    assert re.search("RESULT forbidden topic: .*write access to 'qmesh.topic.payroll'", output), output
    assert re.search("RESULT wrong secret: .*wrong access key or secret key", output), output
    assert "RESULT wrong secret's send: " in output, output


def test_our_client(cluster):
    with Producer(cluster.url(), timeout=PATIENCE) as producer:
        producer.send(Message("shop-orders", "hello"))
        with pytest.raises(BrokerError, match="refused for user 'ann'"):
            producer.send(Message("payroll", "x"))
    with PullConsumer(cluster.url(), group="shop-billing", topics={"shop-orders": "*"}) as consumer:
        assert [message.body for message in consumer.poll(PATIENCE)] == [b"hello"]
        consumer.commit()
    with Producer(cluster.url(("ann", "guessed")), timeout=PATIENCE) as forger, pytest.raises(LoginRefusedError):
        forger.send(Message("shop-orders", "forged"))


def handle_one_event(url):
    """Its first attempt fails, so that a retry is stored too."""
    attempts = queue.Queue()
    bus = EventBus(url, name="shop")

    @bus.handler("sale", retries=1, backoff=0.01)
    def fail(event):
        attempts.put(event.data)
        raise ValueError("as the test wants")

    with bus:
        bus.start()
        bus.publish(Event("sale", data={"item": 7}))
        assert [attempts.get(timeout=PATIENCE) for _ in range(2)] == [{"item": 7}] * 2
        bus.drain(PATIENCE)
        assert len(list(bus.dead_letters())) == 1


def assert_bus_refused(url, cause):
    with EventBus(url, name="shop") as bus, pytest.raises(BackendError, match=cause):
        bus.publish(Event("sale"))


def test_the_event_bus(cluster):
    handle_one_event(cluster.url())
    assert_bus_refused(cluster.url(("ann", "guessed")), "wrong access key or secret key")


def test_the_event_bus_verifies_redis(tmp_path):
    certificates, port = Certificates(tmp_path), free_port()
    certificate, key = certificates.server("localhost")
    tls = "--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    with RedisServer(*tls):
        handle_one_event(f"rediss://localhost:{port}?ssl_ca_certs={certificates.ca}")
        assert_bus_refused(f"rediss://localhost:{port}", "certificate verify failed")
        assert_bus_refused(f"rediss://{LOOPBACK}:{port}?ssl_ca_certs={certificates.ca}", "mismatch")


class SigningApacheBroker(ApacheBroker):
    def __init__(self, cluster):
        properties = cluster.java_properties() | {"tls.server.mode": "disabled"}
        super().__init__(
            cluster.address,
            name="apache",
            options=(*QUICK_START, *(f"-D{name}={value}" for name, value in properties.items())),
            innerClientAuthenticationCredentials='{{"accessKey":"{}","secretKey":"{}"}}'.format(*BROKERS),
            authenticationMetadataProvider=LOCAL_USERS,
            autoCreateTopicEnable="false",
        )
        self._name_servers = []  # They would be asked in plain text.


@pytest.mark.timeout(600)
def test_an_apache_broker_registers(cluster):
    with SigningApacheBroker(cluster), Admin(cluster.url(BROKERS)) as admin:
        wait_until(lambda: admin.queues("apache").result(), "the topic that Apache names after its broker")
