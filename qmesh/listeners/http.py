"""The HTTP listener. twisted.web and the routes are imported, off the loops, when the first client connects."""

import threading
import time
from collections.abc import Callable
from functools import partial

from qmesh.listeners import addresses
from qmesh.net import Address, Channel, ChannelFuture
from qmesh.plugin import ListenerContext

_Initialize = Callable[[Channel], None]
_THREAD_NAME = "qmesh-http-import"


def make_service(context: ListenerContext) -> None:
    first, *_ = context.listen(_LazyServer(context).initialize)
    context.announce("Console", addresses.http_url(first))


class _LazyServer:
    def __init__(self, context: ListenerContext) -> None:
        self._context = context
        self._started_at = time.monotonic()
        self._lock = threading.Lock()  # clients arrive on any loop
        self._built: ChannelFuture[_Initialize] | None = None

    def initialize(self, channel: Channel) -> None:
        with self._lock:
            built = self._built = self._built or ChannelFuture.in_thread(_THREAD_NAME, self._build)
        if built.done():
            built.result()(channel)
        else:
            channel.auto_read = False
            built.add_done_callback(lambda _: channel.loop.try_execute(self._resume, channel))

    def _resume(self, channel: Channel) -> None:
        if channel.close_future.done():
            return
        try:
            self.initialize(channel)
        except Exception:
            channel.abort()
            raise
        channel.auto_read = True

    def _build(self) -> _Initialize:
        from qmesh.admin.node import Node
        from qmesh.admin.routing import load_routes
        from qmesh.admin.server import AdminServer

        context, options = self._context, self._context.options
        own_hosts = [*(Address.parse(each).host for each in options.http), options.advertise or ""]
        node = Node(
            context.broker,
            options.name,
            options.cluster,
            lambda: [*context.options.http_hosts, *own_hosts],
            context.all_bound,
            self._started_at,
            context.replication,
            context.reload,
            context.connection_limit,
            context.certificate_expiries,
        )
        routes = load_routes(context.broker.plugins)
        return AdminServer(node, routes, partial(ChannelFuture.in_thread, _THREAD_NAME)).initialize
