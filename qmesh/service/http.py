"""The HTTP listeners. twisted.web and the routes are imported when the first client connects."""

import threading
import time
from collections.abc import Callable, Iterator

from qmesh.broker import Broker
from qmesh.net import Address, Channel
from qmesh.service.listeners import Listeners
from qmesh.service.options import BrokerOptions


def serve_http(broker: Broker, options: BrokerOptions, listeners: Listeners) -> None:
    listeners.bind("http", options.http, _LazyServer(broker, options, listeners).initialize)


class _LazyServer:
    def __init__(self, broker: Broker, options: BrokerOptions, listeners: Listeners) -> None:
        self._broker = broker
        self._options = options
        self._listeners = listeners
        self._started_at = time.monotonic()
        self._lock = threading.Lock()  # clients arrive on any loop
        self._initialize: Callable[[Channel], None] | None = None

    def initialize(self, channel: Channel) -> None:
        with self._lock:
            self._initialize = self._initialize or self._build()
        self._initialize(channel)

    def _build(self) -> Callable[[Channel], None]:
        from qmesh.admin.node import Node
        from qmesh.admin.server import AdminServer

        options = self._options
        hosts = [*options.http_hosts, *(Address.parse(each).host for each in options.http), options.advertise or ""]
        node = Node(self._broker, options.name, options.cluster, hosts, self._bound, self._started_at)
        return AdminServer(node).initialize

    def _bound(self) -> Iterator[tuple[str, Address]]:
        for front in ("amqp", "rocketmq", "nameserver", "http"):
            for address in self._listeners.addresses(front):
                yield front, address
