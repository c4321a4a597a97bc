"""The HTTP listeners. twisted.web and the routes are imported, off the loops, when the first client connects."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from qmesh.broker import Broker
from qmesh.net import Address, Channel, ChannelFuture
from qmesh.service.listeners import Listeners
from qmesh.service.options import BrokerOptions

_Initialize = Callable[[Channel], None]
_THREAD_NAME = "qmesh-http-import"


def serve_http(broker: Broker, options: BrokerOptions, listeners: Listeners) -> None:
    listeners.bind("http", options.http, _LazyServer(broker, options, listeners).initialize)


class _LazyServer:
    def __init__(self, broker: Broker, options: BrokerOptions, listeners: Listeners) -> None:
        self._broker = broker
        self._options = options
        self._listeners = listeners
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
        from qmesh.admin.server import AdminServer

        options = self._options
        hosts = [*options.http_hosts, *(Address.parse(each).host for each in options.http), options.advertise or ""]
        node = Node(self._broker, options.name, options.cluster, hosts, self._bound, self._started_at)
        return AdminServer(node, aside=partial(ChannelFuture.in_thread, _THREAD_NAME)).initialize

    def _bound(self) -> Iterator[tuple[str, Address]]:
        for front in ("amqp", "rocketmq", "nameserver", "http"):
            for address in self._listeners.addresses(front):
                yield front, address
