"""A bound on how many connections listeners hold."""

from __future__ import annotations

import threading
from collections import OrderedDict

from qmesh.net.channel import Channel
from qmesh.net.context import HandlerContext
from qmesh.net.handler import InboundHandler
from qmesh.net.throttle import ThrottledWarning


class ConnectionLimit(InboundHandler):
    """A listener's handler, which keeps at most `most` connections open. Listeners may share one.

    At the limit, the connection that has been idle longest is closed to make room. If none is idle, the newcomer is
    refused. `cure` ends the warning, and tells the operator how to allow more.
    """

    def __init__(self, most: int, cure: str) -> None:
        self.most = most
        self._cure = cure
        self._lock = threading.Lock()
        self._open: dict[object, Channel] = {}  # by close future
        self._idle: OrderedDict[object, Channel] = OrderedDict()
        self._warn = ThrottledWarning("{listener} {verb} {peer}, because {most} connections are open: {cure}")

    @property
    def count(self) -> int:
        return len(self._open)

    @staticmethod
    def set_idle(channel: Channel, is_idle: bool) -> None:
        """Say whether closing the channel would cost its peer no more than a new connection. Any thread may."""
        if (limit := channel.attributes.get(ConnectionLimit)) is not None:
            with limit._lock:
                if is_idle and channel.close_future in limit._open:
                    limit._idle[channel.close_future] = channel
                else:
                    limit._idle.pop(channel.close_future, None)

    def channel_read(self, ctx: HandlerContext, child: Channel) -> None:
        with self._lock:
            surplus = None
            if self.count >= self.most:
                surplus = self._open.pop(self._idle.popitem(last=False)[0]) if self._idle else child
            if surplus is not child:
                self._open[child.close_future] = child
        if surplus is not None:
            verb, listener = "refused" if surplus is child else "closed the idle", ctx.channel.local_address
            self._warn(listener=listener, verb=verb, peer=surplus.remote_address, most=self.most, cure=self._cure)
            if surplus is child:
                return
            surplus.loop.run(surplus.close_connection)
        child.attributes[ConnectionLimit] = self
        child.close_future.add_done_callback(self._leave)
        ctx.fire_channel_read(child)

    def _leave(self, close_future: object) -> None:
        with self._lock:
            self._open.pop(close_future, None)
            self._idle.pop(close_future, None)
