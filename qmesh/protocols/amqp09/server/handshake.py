"""The terms of a connection: who the client is, what it understands, and the limits that it has agreed to."""

import platform
from contextlib import suppress

from qmesh import __version__
from qmesh.broker import Broker, NotFoundError, User, VirtualHost
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_9_1, Dialect
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode
from qmesh.protocols.amqp09.wire.frames import FRAME_BYTES_MAX, FRAME_BYTES_MIN
from qmesh.protocols.amqp09.wire.tables import Table, decode_table

# Qpid's JMS client finds no exchange by its address unless the product mentions Qpid.
PRODUCT = "qmesh (Qpid compatible)"
CHANNELS_MAX = 2047
HEARTBEAT_SECONDS = 60

_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)


class Handshake:
    """Answers start-ok, tune-ok and open, in that order, and keeps what they settle."""

    user: User
    host: VirtualHost

    def __init__(self, broker: Broker, dialect: Dialect) -> None:
        self._broker = broker
        self._dialect = dialect
        self.client_properties: Table = {}
        self.follows_qpid = dialect is not AMQP_0_9_1
        """Where Qpid and RabbitMQ behave differently, which of them this client expects."""
        self.is_complete = False
        self.channels_max = CHANNELS_MAX
        self.frame_bytes_max = FRAME_BYTES_MAX

    def understands(self, capability: str) -> bool:
        capabilities = self.client_properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    def start(self) -> m.ConnectionStart:
        properties: Table = {"product": PRODUCT, "version": __version__}
        properties["platform"] = f"Python {platform.python_version()}"
        if self._dialect is AMQP_0_9_1:  # Qpid's older clients can't read a nested table
            properties["capabilities"] = dict.fromkeys(_CAPABILITIES, True)
        return m.ConnectionStart(*self._dialect.version, properties, mechanisms=b"PLAIN AMQPLAIN")

    def log_in(self, method: m.ConnectionStartOk, from_loopback: bool) -> m.ConnectionTune:
        self.client_properties = method.client_properties
        self.follows_qpid |= method.client_properties.get("product") == "qpid"
        self.user = self._broker.users.log_in(*_credentials(method), from_loopback)
        return m.ConnectionTune(CHANNELS_MAX, FRAME_BYTES_MAX, HEARTBEAT_SECONDS)

    def tune(self, method: m.ConnectionTuneOk) -> None:
        if method.frame_max and not FRAME_BYTES_MIN <= method.frame_max <= FRAME_BYTES_MAX:
            raise AmqpError(
                ReplyCode.NOT_ALLOWED,
                f"frame_max must be from {FRAME_BYTES_MIN} to {FRAME_BYTES_MAX}, not {method.frame_max}",
            )
        self.frame_bytes_max = method.frame_max or FRAME_BYTES_MAX
        self.channels_max = min(method.channel_max or CHANNELS_MAX, CHANNELS_MAX)

    def open(self, method: m.ConnectionOpen) -> m.ConnectionOpenOk:
        name = method.virtual_host
        if self.follows_qpid and name not in self._broker.virtual_hosts:
            name = name.removeprefix("/") or "/"
        try:
            self.host = self._broker.virtual_host(name)
        except NotFoundError as error:
            raise AmqpError(ReplyCode.NOT_ALLOWED, str(error)) from None
        self.is_complete = True
        return m.ConnectionOpenOk()


def _credentials(method: m.ConnectionStartOk) -> tuple[str, bytes]:
    with suppress(AmqpError, KeyError, ValueError):
        if method.mechanism == "PLAIN":
            _, name, password = method.response.split(b"\0")
            return name.decode(), password
        if method.mechanism == "AMQPLAIN":
            table = decode_table(method.response)
            secret = table["PASSWORD"]
            return str(table["LOGIN"]), secret if isinstance(secret, bytes) else str(secret).encode()
    raise AmqpError(ReplyCode.ACCESS_REFUSED, "login was refused: send a user name and password by PLAIN or AMQPLAIN")
