"""A connection's handshake: the client's capabilities, and the negotiated limits."""

from contextlib import suppress

from qmesh.broker import AccessRefusedError
from qmesh.broker.access import Credentials, UsernamePassword
from qmesh.protocols.amqp.identity import OWN_PROPERTIES, RABBITMQ_VERSION
from qmesh.protocols.amqp.sasl import Sasl
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_9_1, Dialect
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode
from qmesh.protocols.amqp09.wire.frames import FRAME_BYTES_MAX, FRAME_BYTES_MIN
from qmesh.protocols.amqp09.wire.tables import Table, decode_table

# Qpid's JMS client finds no exchange by its address unless the product mentions Qpid.
PRODUCT = "qmesh (Qpid compatible)"
HEARTBEAT_SECONDS = 60
RABBITMQ_FRAME_BYTES_MIN = 8192
"""RabbitMQ 4 agrees on no smaller frames, and takes no larger ones until it has agreed."""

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
    """Reads start-ok and tune-ok, in that order, and keeps what they settle."""

    def __init__(self, dialect: Dialect, sasl: Sasl, strict: bool = False) -> None:
        self._strict = strict
        self._sasl = sasl
        self._dialect = dialect
        self.client_properties: Table = {}
        self.mechanism = "unknown"
        self.follows_qpid = dialect is not AMQP_0_9_1
        """Where Qpid and RabbitMQ behave differently, which of them this client expects."""
        self.frame_bytes_max = FRAME_BYTES_MAX
        self.heartbeat_seconds = 0

    def understands(self, capability: str) -> bool:
        capabilities = self.client_properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    @property
    def changes_running_prefetch(self) -> bool:
        """Whether the client expects a `basic.qos` that isn't global to reach the consumers that it has already.

        Celery raises its prefetch that way for each countdown task that it holds, on any broker not named RabbitMQ.
        """
        return self.client_properties.get("product") == "py-amqp" and not self._strict

    def start(self) -> m.ConnectionStart:
        product = "RabbitMQ" if self._strict else PRODUCT  # some clients choose what to send by it
        properties: Table = {"product": product, "version": RABBITMQ_VERSION, **OWN_PROPERTIES}
        if self._dialect is AMQP_0_9_1:  # Qpid's older clients can't read a nested table
            properties["capabilities"] = dict.fromkeys(_CAPABILITIES, True)
        mechanisms = " ".join(self._sasl.mechanisms).replace("PLAIN", "PLAIN AMQPLAIN")
        return m.ConnectionStart(*self._dialect.version, properties, mechanisms.encode())

    def credentials(self, method: m.ConnectionStartOk) -> Credentials:
        self.client_properties = method.client_properties
        if method.mechanism in (*self._sasl.mechanisms, "AMQPLAIN"):  # other text could be a misplaced password
            self.mechanism = method.mechanism
        self.follows_qpid |= method.client_properties.get("product") == "qpid"
        if method.mechanism == "AMQPLAIN":
            return _amqplain(method.response)
        return self._sasl.credentials(method.mechanism, method.response)

    def tune(self, method: m.ConnectionTuneOk) -> None:
        least = RABBITMQ_FRAME_BYTES_MIN if self._strict else FRAME_BYTES_MIN
        if method.frame_max and not least <= method.frame_max <= FRAME_BYTES_MAX:
            raise AmqpError(
                ReplyCode.NOT_ALLOWED,
                f"frame_max must be from {least} to {FRAME_BYTES_MAX}, not {method.frame_max}",
            )
        self.frame_bytes_max = method.frame_max or FRAME_BYTES_MAX
        self.heartbeat_seconds = method.heartbeat


def _amqplain(response: bytes) -> UsernamePassword:
    with suppress(AmqpError, KeyError, ValueError):
        table = decode_table(response)
        secret = table["PASSWORD"]
        return UsernamePassword(
            str(table["LOGIN"]).encode(), secret if isinstance(secret, bytes) else str(secret).encode()
        )
    raise AccessRefusedError("login was refused: AMQPLAIN takes a table with LOGIN and PASSWORD")
