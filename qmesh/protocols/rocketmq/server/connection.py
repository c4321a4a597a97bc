"""A client's connection, as the broker sees it."""

import ipaddress
from collections.abc import Callable, Mapping
from typing import Final

from qmesh.net import Address, Channel, EventLoop, HandlerContext
from qmesh.protocols.rocketmq.remoting import Remoting, RequestHandler
from qmesh.protocols.rocketmq.wire.records import Host, pack_host

UNANSWERED_BYTES_MAX: Final = 16 * 1024 * 1024
REQUEST_BYTES_MIN: Final = 1024


class Connection(Remoting):
    """`store_host` goes into message ids, which tools dial, so it is an address that this client can reach."""

    def __init__(
        self,
        channel: Channel,
        loop: EventLoop,
        handlers: Mapping[int, RequestHandler],
        on_close: Callable[["Connection"], object],
        advertised: Host | None,
    ) -> None:
        super().__init__(handlers, on_close, server=True)
        self.born_host = _host(channel.remote_address)
        self.store_host = advertised or _host(channel.local_address)
        self.packed_born_host = pack_host(self.born_host)
        self.packed_store_host = pack_host(self.store_host)
        self.address = channel.remote_address.authority
        self.client_id = ""
        self.language = "OTHER"
        self.version = 0
        self.waiters: dict[Callable[[], object], None] = {}
        """Called once, when the client has read enough of its output."""
        self._unanswered_bytes = 0
        self.install(channel, loop)

    def begin_work(self, size: int = 0) -> None:
        """Count a request that waits for the disk or another client. Too many, and no more are read."""
        self._unanswered_bytes += size + REQUEST_BYTES_MIN
        if self._unanswered_bytes > UNANSWERED_BYTES_MAX:
            self.pause()

    def end_work(self, size: int = 0) -> None:
        self._unanswered_bytes -= size + REQUEST_BYTES_MIN
        if self._is_paused and self._unanswered_bytes <= UNANSWERED_BYTES_MAX // 2:
            self.resume()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        waiters, self.waiters = self.waiters, {}
        for waiter in waiters:
            waiter()
        super().channel_writability_changed(ctx)


def _host(address: Address) -> Host:
    try:
        ip = ipaddress.ip_address(address.host)
    except ValueError:  # vm:// and Unix sockets have no IP address.
        return "127.0.0.1", 0
    return str(getattr(ip, "ipv4_mapped", None) or ip), address.port
