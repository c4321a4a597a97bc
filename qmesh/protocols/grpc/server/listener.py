"""Assembles the pipeline of each connection."""

from collections.abc import Callable
from typing import Final

from qmesh.broker import Broker
from qmesh.net import Channel, IdleStateHandler, LoginLimits, ThrottledLogger, TlsContext
from qmesh.plugin import ListenerContext
from qmesh.protocols.grpc.server import receipts, receiving, telemetry
from qmesh.protocols.grpc.server.connection import Connection
from qmesh.protocols.grpc.server.routes import Routes
from qmesh.protocols.grpc.server.sending import Sending
from qmesh.protocols.grpc.server.tls import ALPN, TlsDetector, self_signed_context

SERVICE_PATH: Final = "/apache.rocketmq.v2.MessagingService/"
IDLE_SECONDS: Final = 120
LOGIN_SECONDS: Final = 30
LOGIN_BYTES_MAX: Final = 8 * 2**20
"""What may be read while another loop checks the first signature. A refused call's bytes are dropped at once."""


def make_service(context: ListenerContext) -> None:
    broker, tls = context.broker, context.tls_context(ALPN) or self_signed_context()
    context.listen(initializer(broker, context.options.name, tls), alpn=ALPN)
    context.announce("gRPC", "for RocketMQ 5's SDKs")
    context.loop.execute(broker.groups.transactions.resume_checks)


def initializer(broker: Broker, broker_name: str, tls: TlsContext) -> Callable[[Channel], None]:
    """`tls` is for clients that begin with TLS at an address that doesn't demand it."""
    tables = [telemetry.METHODS, receiving.METHODS, receipts.METHODS]
    tables += Routes(broker, broker_name).methods, Sending(broker).methods
    methods = {f"{SERVICE_PATH}{name}".encode(): method for table in tables for name, method in table.items()}
    warn = ThrottledLogger(broker.loop.clock.seconds)

    def initialize(channel: Channel) -> None:
        if channel.options.tls is None:
            channel.pipeline.add_last(TlsDetector(tls))
        channel.pipeline.add_last(LoginLimits(LOGIN_SECONDS, LOGIN_BYTES_MAX))
        channel.pipeline.add_last(IdleStateHandler(all_idle=IDLE_SECONDS))
        channel.pipeline.add_last(Connection(broker, methods, warn), loop=broker.loop)

    return initialize
