"""pika, Qpid Proton and our own client log in over TLS, by password and by certificate."""

import ssl
from urllib.parse import quote

import pika
import proton
import pytest
from proton.utils import BlockingConnection, LinkDetached

from qmesh import BrokerInstance, BrokerOptions, amqp_connect
from qmesh.client import BrokerError, LoginRefusedError, UnreachableError
from qmesh.client.amqp.negotiation import CONNECTION_CLASSES
from tests.support.certificates import Certificates
from tests.support.processes import LOOPBACK, PATIENCE

PASSWORD, WRONG_PASSWORD = "c0rrect/horse", "wr0ng-battery"
HOST = "localhost"
"""The only name in the broker's certificate, so that its address is a wrong one."""


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """An authority that the broker has never heard of."""
    return Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def port(certificates):
    """`ann` may use the queues whose names begin with hers."""
    certificate, key = certificates.server(HOST)
    options = BrokerOptions(
        data="memory",
        amqp=f"tls://{HOST}:0",
        workers=2,
        tls_certificate=certificate,
        tls_key=key,
        tls_client_ca=certificates.ca,
        admin_password="not-used-here",
        users={"ann": {"password": PASSWORD, "configure": "^ann", "read": "^ann", "write": r"^amq\.default$"}},
    )
    with BrokerInstance(options) as broker:
        yield broker.addresses("amqp")[0].port


@pytest.fixture(params=["PLAIN", "EXTERNAL"])
def identity(request, certificates):
    """The keywords by which each of the functions below logs in as `ann`."""
    return {"password": PASSWORD} if request.param == "PLAIN" else {"files": certificates.client("ann")}


@pytest.fixture
def with_pika(port, certificates):
    def connect(password=None, files=None, host=HOST):
        context = ssl.create_default_context(cafile=certificates.ca)
        if files:
            context.load_cert_chain(*files)
        login = pika.PlainCredentials("ann", password) if password else pika.credentials.ExternalCredentials()
        tls = pika.SSLOptions(context, host)
        patient = {"socket_timeout": PATIENCE, "stack_timeout": PATIENCE}
        return pika.BlockingConnection(
            pika.ConnectionParameters(LOOPBACK, port, "/", login, ssl_options=tls, **patient)
        )

    return connect


@pytest.fixture
def with_proton(port, certificates):
    def connect(password=None, files=None, host=HOST):
        domain = proton.SSLDomain(proton.SSLDomain.MODE_CLIENT)
        domain.set_trusted_ca_db(certificates.ca)
        domain.set_peer_authentication(proton.SSLDomain.VERIFY_PEER_NAME)
        if files:
            domain.set_credentials(*files, None)
        login = {"user": "ann", "password": password} if password else {}
        return BlockingConnection(f"amqps://{host}:{port}", PATIENCE, ssl_domain=domain, reconnect=False, **login)

    return connect


@pytest.fixture(params=CONNECTION_CLASSES)
def with_ours(request, port, certificates):
    def connect(password=None, files=None, host=HOST, ca=certificates.ca, options=""):
        login = f"ann:{quote(password, safe='')}@" if password else ""
        query = f"ca={ca}" + ("&cert={}&key={}".format(*files) if files else "")
        url = f"amqps://{login}{host}:{port}?{query}{options}"
        return amqp_connect(url, version=request.param, timeout=PATIENCE, connect_timeout=PATIENCE)

    return connect


def test_pika(with_pika, identity):
    with with_pika(**identity) as connection:
        channel = connection.channel()
        channel.queue_declare("ann-pika")
        channel.basic_publish("", "ann-pika", b"hello", pika.BasicProperties(user_id="ann"))
        assert channel.basic_get("ann-pika", auto_ack=True)[2] == b"hello"
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=r"403.*configure access to 'bob'"):
            channel.queue_declare("bob")


def test_pika_is_refused(with_pika, certificates, stranger):
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="wrong user name or password"):
        with_pika(WRONG_PASSWORD)
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match="not a user"):
        with_pika(files=certificates.client("bob"))
    with pytest.raises(pika.exceptions.AuthenticationError):  # EXTERNAL is not on offer
        with_pika()
    with pytest.raises((pika.exceptions.AMQPConnectionError, OSError)):
        with_pika(files=stranger.client("ann"))
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        with_pika(PASSWORD, host=LOOPBACK)


def test_proton(with_proton, identity):
    connection = with_proton(**identity)
    try:
        connection.create_sender("ann-proton").send(proton.Message("hello", user_id=b"ann"))
        receiver = connection.create_receiver("ann-proton")
        assert receiver.receive().body == "hello"
        receiver.accept()
        with pytest.raises(LinkDetached, match="unauthorized-access"):
            connection.create_receiver("bob")
    finally:
        connection.close()


def test_proton_is_refused(with_proton):
    for login in ({"password": WRONG_PASSWORD}, {}):
        with pytest.raises(proton.ConnectionException, match="unauthorized-access"):
            with_proton(**login)
    with pytest.raises(proton.ConnectionException, match="certificate verify failed"):
        with_proton(PASSWORD, host=LOOPBACK)


def test_our_client(with_ours, identity):
    with with_ours(**identity) as connection:
        connection.declare_queue("ann-ours")
        connection.publish("", "ann-ours", "hello")
        delivery = connection.get("ann-ours")
        delivery.ack()
        assert delivery.body == b"hello"
        with pytest.raises(BrokerError, match=r"403.*configure access to 'bob'"):
            connection.declare_queue("bob")
        assert "c0rrect" not in repr((connection, vars(connection)))


def test_our_client_is_refused(with_ours, certificates, stranger):
    for login, error, text in [
        ({"password": WRONG_PASSWORD}, LoginRefusedError, "wrong user name or password"),
        ({"files": certificates.client("bob")}, LoginRefusedError, "not a user"),
        ({}, LoginRefusedError, "guest"),
        ({"files": stranger.client("ann")}, UnreachableError, "unknown ca|closed"),
        ({"password": PASSWORD, "host": LOOPBACK}, UnreachableError, "certificate is not for 127.0.0.1"),
        ({"password": PASSWORD, "ca": stranger.ca}, UnreachableError, "certificate verify failed"),
    ]:
        with pytest.raises(error, match=text) as caught:
            with_ours(**login).start()
        assert "c0rrect" not in repr(caught.value) and "wr0ng" not in repr(caught.value)


def test_our_client_can_be_told_to_check_no_host_name(with_ours):
    with with_ours(PASSWORD, host=LOOPBACK, options="&check_hostname=false") as connection:
        assert connection.declare_queue("ann-unchecked") == "ann-unchecked"
