"""A bound on how many connections listeners hold."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterable

from qmesh.net.channel import Channel
from qmesh.net.context import HandlerContext
from qmesh.net.handler import InboundHandler
from qmesh.net.throttle import ThrottledWarning


class ConnectionLimit(InboundHandler):
    """A listener's handler, which keeps at most `most` connections open. Listeners may share one.

    At the limit, the connection that has been idle longest is closed to make room. If none is idle, the newcomer is
    refused. `cure` ends the warning, and tells the operator how to allow more.

    One host may have `idle_per_host_max` idle connections, beyond which its own oldest is closed.
    """

    def __init__(self, most: int, cure: str, idle_per_host_max: int | None = None) -> None:
        self.most = most
        self.idle_per_host_max = idle_per_host_max
        self.cure = cure
        self._lock = threading.Lock()
        self._open: dict[object, Channel] = {}  # by close future
        self._idle: OrderedDict[object, object] = OrderedDict()  # the host of each
        self._idle_by_host: dict[object, OrderedDict[object, None]] = {}
        self._warn = ThrottledWarning("{listener} {verb} {peer}, because {most} connections are open: {cure}")
        self._warn_of_host = ThrottledWarning(
            "Closed the connection of {peer}, because that host has {most} others that haven't logged in: "
            "find the client that opens them, or raise pending_logins_max"
        )

    @property
    def count(self) -> int:
        return len(self._open)

    @staticmethod
    def set_idle(channel: Channel, is_idle: bool) -> None:
        """Say whether closing the channel would cost its peer no more than a new connection. Any thread may."""
        if (limit := channel.attributes.get(ConnectionLimit)) is not None:
            if is_idle:
                limit._add_idle(channel)
            else:
                with limit._lock:
                    limit._forget_idle(channel.close_future)

    def channel_read(self, ctx: HandlerContext, child: Channel) -> None:
        with self._lock:
            surplus = None
            if self.count >= self.most:
                surplus = self._take_oldest(self._idle) if self._idle else child
            if surplus is not child:
                self._open[child.close_future] = child
        if surplus is not None:
            verb, listener = "refused" if surplus is child else "closed the idle", ctx.channel.local_address
            self._warn(listener=listener, verb=verb, peer=surplus.remote_address, most=self.most, cure=self.cure)
            if surplus is child:
                return
            surplus.loop.run(surplus.close_connection)
        child.attributes[ConnectionLimit] = self
        child.close_future.add_done_callback(self._leave)
        ctx.fire_channel_read(child)

    def _leave(self, close_future: object) -> None:
        with self._lock:
            self._open.pop(close_future, None)
            self._forget_idle(close_future)

    def _add_idle(self, channel: Channel) -> None:
        key, host, most = channel.close_future, channel.remote_address.origin, self.idle_per_host_max
        with self._lock:
            if key not in self._open or key in self._idle:
                return
            self._idle[key] = host
            of_host = self._idle_by_host.setdefault(host, OrderedDict())
            of_host[key] = None
            if most is None or len(of_host) <= most:
                return
            surplus = self._take_oldest(of_host)
        self._warn_of_host(peer=surplus.remote_address, most=most)
        surplus.loop.run(surplus.close_connection)

    def _take_oldest(self, idle: Iterable[object]) -> Channel:
        key = next(iter(idle))
        self._forget_idle(key)
        return self._open.pop(key)

    def _forget_idle(self, key: object) -> None:
        if key in self._idle:
            host = self._idle.pop(key)
            del self._idle_by_host[host][key]
            if not self._idle_by_host[host]:
                del self._idle_by_host[host]
