"""Connects to one broker, in the best version that both sides speak."""

from typing import Any

from qmesh.client.amqp.amqp010 import Link010
from qmesh.client.amqp.amqp09 import Link09
from qmesh.client.amqp.link import Link, Terms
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

LINKS: dict[str, type[Link]] = {"0-10": Link010, "0-9-1": Link09, "0-9": Link09, "0-8": Link09}
"""Best first."""


class _CounterOffer(UnreachableError):
    def __init__(self, header: bytes) -> None:
        self.version = VERSION_BY_HEADER.get(header, "an unknown version")
        super().__init__(self.version)


class _Greeting(ByteToMessageDecoder):
    """Reads the broker's first bytes. Only 0-10 echoes the header, and any other header turns the version down."""

    def __init__(self, version: str) -> None:
        super().__init__()
        self._echo = HEADERS[version][0] if version == "0-10" else b""

    def decode(self, ctx: HandlerContext, data: bytes, start: int, out: list[Any]) -> int:
        greeting = data[start : start + HEADER_BYTES]
        if len(greeting) < HEADER_BYTES:
            return start
        if greeting != self._echo and greeting.startswith(b"AMQP"):
            raise _CounterOffer(greeting)
        if not greeting.startswith(self._echo or b"\x01\x00\x00"):  # A method frame on channel 0.
            raise ValueError(f"it answered {greeting!r}, which is not AMQP: check the port, and whether it needs TLS")
        ctx.pipeline.remove(self)
        return start + len(self._echo)


async def dial(loop: EventLoop, address: Address, terms: Terms) -> Link:
    """A broker names only one version when it turns another down. If that is not ours, the rest are tried in order."""
    untried, offered = list(terms.versions), ""
    while untried:
        version = offered if offered in untried else untried[0]
        untried.remove(version)
        try:
            return await _connect(LINKS[version](loop, address, version, terms))
        except _CounterOffer as offer:
            offered = offer.version
    raise UnreachableError(
        f"{address} does not speak AMQP {' or '.join(terms.versions)}, and offers {offered}: "
        + ("leave out version=" if offered in LINKS else "enable one of those there")
    )


async def _connect(link: Link) -> Link:
    def initialize(channel: Channel) -> None:
        channel.pipeline.add_last(_Greeting(link.version)).add_last(link.decoder()).add_last(link)

    tls = link.terms.target.tls  # Its files are read for each connection, since they may have been renewed.
    options = ChannelOptions(connect_timeout=link.terms.connect_timeout, tls=tls.load() if tls else None)
    connecting = Bootstrap(link.loop, handler=ChannelInitializer(initialize), options=options).connect(link.address)
    try:
        await connecting
        await link.log_in()
    except BaseException as error:
        connecting.add_done_callback(lambda done: done.exception() or done.result().abort())
        if isinstance(error, NetError):
            raise UnreachableError(str(error)) from None
        raise
    return link
