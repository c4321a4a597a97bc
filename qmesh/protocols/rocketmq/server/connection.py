"""A client's connection, as the broker sees it."""

import ipaddress
from collections.abc import Callable
from typing import Final

from qmesh.broker import Right, topic_resource
from qmesh.net import Address, Channel, HandlerContext
from qmesh.protocols.rocketmq.server.catalog import Catalog
from qmesh.protocols.rocketmq.server.rights import may
from qmesh.protocols.rocketmq.server.sessions import Service, Session
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.records import Host, pack_host

UNANSWERED_BYTES_MAX: Final = 16 * 1024 * 1024
REQUEST_BYTES_MIN: Final = 1024

_LANGUAGE_LENGTH_MAX: Final = 32


class Connection(Session):
    """`store_host` goes into message ids, which tools dial, so it is an address that this client can reach."""

    def __init__(
        self,
        service: Service,
        channel: Channel,
        catalog: Catalog,
        advertised: Host | None,
        on_login: Callable[["Connection"], object],
        after_read: Callable[[], object],
        on_close: Callable[["Connection"], object],
    ) -> None:
        self.catalog = catalog
        self.store_host = advertised or _host(channel.local_address)
        self.packed_store_host = pack_host(self.store_host)
        self.client_id = ""
        self.language = "OTHER"
        self.version = 0
        self.pull_weight = 0
        self.waiters: dict[Callable[[], object], None] = {}
        """Called once, when it may have room again."""
        self._on_login = on_login
        self._after_read = after_read
        self._unanswered_bytes = 0
        super().__init__(service, channel, on_close)

    @property
    def has_room(self) -> bool:
        """Whether the client is reading, and more messages may be loaded for it."""
        return self.channel.is_writable and self._unanswered_bytes <= UNANSWERED_BYTES_MAX

    @property
    def may_get_replies(self) -> bool:
        """They go by client id, which anyone can claim."""
        return may(self.user, Right.READ, topic_resource(self.catalog.reply_topic))

    def logged_in(self, request: Command) -> None:
        peer = self.channel.remote_address  # Behind a proxy, it is known only once data has come.
        self.address, self.born_host = peer.authority, _host(peer)
        self.packed_born_host = pack_host(self.born_host)
        self.describe_by(request)
        self._on_login(self)

    def describe_by(self, request: Command) -> None:
        self.language, self.version = request.language[:_LANGUAGE_LENGTH_MAX], request.version

    def refuse(self, request: Command, refusal: Refusal) -> None:
        # Go takes any answer to a send-back for success, but keeps the message after a timeout.
        if request.code != Request.CONSUMER_SEND_MSG_BACK or request.language != "GO":
            super().refuse(request, refusal)

    def begin_work(self, size: int = 0) -> None:
        """Count a request that waits for the disk or another client. Too many, and no more are read."""
        self._unanswered_bytes += size + REQUEST_BYTES_MIN
        if self._unanswered_bytes > UNANSWERED_BYTES_MAX:
            self.pause()

    def end_work(self, size: int = 0) -> None:
        self._unanswered_bytes -= size + REQUEST_BYTES_MIN
        if self._is_paused and self._unanswered_bytes <= UNANSWERED_BYTES_MAX // 2:
            self.resume()
            if self.waiters:
                self.loop.execute(self._wake_waiters)

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        self._wake_waiters()
        super().channel_writability_changed(ctx)

    def _dispatch(self) -> None:
        try:
            super()._dispatch()
        finally:
            self._after_read()

    def _wake_waiters(self) -> None:
        waiters, self.waiters = self.waiters, {}
        for waiter in waiters:
            waiter()


def _host(address: Address) -> Host:
    try:
        ip = ipaddress.ip_address(address.host)
    except ValueError:  # vm:// and Unix sockets have no IP address.
        return "127.0.0.1", 0
    return str(getattr(ip, "ipv4_mapped", None) or ip), address.port
