"""Connects to one broker, in the best version that both sides speak."""

from typing import Any

from qmesh.client.amqp.amqp010 import Connection010
from qmesh.client.amqp.amqp09 import Connection09
from qmesh.client.amqp.broker_connection import BrokerConnection, ConnectionParameters
from qmesh.client.errors import UnreachableError
from qmesh.net import (
    Address,
    Bootstrap,
    ByteToMessageDecoder,
    Channel,
    ChannelInitializer,
    ChannelOptions,
    EventLoop,
    HandlerContext,
    NetError,
)
from qmesh.protocols.amqp.versions import HEADER_BYTES, HEADERS, VERSION_BY_HEADER

CONNECTION_CLASSES: dict[str, type[BrokerConnection]] = {
    "0-10": Connection010,
    "0-9-1": Connection09,
    "0-9": Connection09,
    "0-8": Connection09,
}
"""Best first."""


class _VersionRefused(UnreachableError):
    def __init__(self, header: bytes) -> None:
        self.version = VERSION_BY_HEADER.get(header, "an unknown version")
        super().__init__(self.version)


class _HeaderDecoder(ByteToMessageDecoder):
    """Reads the broker's first bytes. A 0-10 broker echoes our protocol header, and any other header is a refusal."""

    def __init__(self, version: str) -> None:
        super().__init__()
        self._echo = HEADERS[version][0] if version == "0-10" else b""

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        greeting = data[start : start + HEADER_BYTES]
        if len(greeting) < HEADER_BYTES:
            return start
        if greeting != self._echo and greeting.startswith(b"AMQP"):
            raise _VersionRefused(greeting)
        if not greeting.startswith(self._echo or b"\x01\x00\x00"):  # A method frame on channel 0.
            raise ValueError(f"it answered {greeting!r}, which is not AMQP: check the port, and whether it needs TLS")
        ctx.pipeline.remove(self)
        return start + len(self._echo)


async def open_connection(loop: EventLoop, address: Address, parameters: ConnectionParameters) -> BrokerConnection:
    """Connect and log in. After a refusal, try the version that the broker offers, or else our others in order."""
    untried, offered = list(parameters.versions), ""
    while untried:
        version = offered if offered in untried else untried[0]
        untried.remove(version)
        try:
            return await _connect(CONNECTION_CLASSES[version](loop, address, version, parameters))
        except _VersionRefused as refusal:
            offered = refusal.version
    raise UnreachableError(
        f"{address} does not speak AMQP {' or '.join(parameters.versions)}, and offers {offered}: "
        + ("leave out version=" if offered in CONNECTION_CLASSES else "enable one of those there")
    )


async def _connect(connection: BrokerConnection) -> BrokerConnection:
    def initialize(channel: Channel) -> None:
        channel.pipeline.add_last(_HeaderDecoder(connection.version)).add_last(connection.decoder()).add_last(
            connection
        )

    tls = connection.parameters.target.tls  # Its files are read for each connection, since they may have been renewed.
    options = ChannelOptions(connect_timeout=connection.parameters.connect_timeout, tls=tls.load() if tls else None)
    connecting = Bootstrap(connection.loop, handler=ChannelInitializer(initialize), options=options).connect(
        connection.address
    )
    try:
        await connecting
        await connection.log_in()
    except BaseException as error:
        connecting.add_done_callback(lambda done: done.exception() or done.result().abort())
        if isinstance(error, NetError):
            raise UnreachableError(str(error)) from None
        raise
    return connection
