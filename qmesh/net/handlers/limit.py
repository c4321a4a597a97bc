"""A bound on how many connections listeners hold."""

from __future__ import annotations

import threading

from qmesh.net.channel import Channel
from qmesh.net.context import HandlerContext
from qmesh.net.handler import InboundHandler
from qmesh.net.throttle import ThrottledWarning


class ConnectionLimit(InboundHandler):
    """A listener's handler, which hangs up on newcomers while `most` are open. Listeners may share one.

    `cure` ends the warning, and tells the operator how to allow more.
    """

    def __init__(self, most: int, cure: str) -> None:
        self.most = most
        self.count = 0
        self._cure = cure
        self._lock = threading.Lock()
        self._warn = ThrottledWarning("{listener} refused {peer}, because {most} connections are open: {cure}")

    def channel_read(self, ctx: HandlerContext, child: Channel) -> None:
        with self._lock:
            has_room = self.count < self.most
            self.count += has_room
        if has_room:
            child.close_future.add_done_callback(self._leave)
            ctx.fire_channel_read(child)
        else:
            self._warn(listener=ctx.channel.local_address, peer=child.remote_address, most=self.most, cure=self._cure)

    def _leave(self, _: object) -> None:
        with self._lock:
            self.count -= 1
