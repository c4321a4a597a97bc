"""The AMQP listener, which serves every version on one port."""

import pkgutil
import threading
from functools import partial

from qmesh.listeners import addresses, offered_versions
from qmesh.plugin import Broker, ListenerContext
from qmesh.protocols.amqp.negotiation import IVersionServer, negotiate

SERVERS = {
    "1.0": "qmesh.protocols.amqp10.server:Amqp10Server",
    "0-10": "qmesh.protocols.amqp010.server.server:Amqp010Server",
    "0-9-1": "qmesh.protocols.amqp09.server:AmqpServer",
    "0-9": "qmesh.protocols.amqp09.server:AmqpServer",
    "0-8": "qmesh.protocols.amqp09.server:AmqpServer",
}


def make_service(context: ListenerContext) -> None:
    servers = AmqpServers(context.broker)
    for address in context.addresses:
        context.listen(partial(negotiate, offered_versions(context.options, address), servers.server_for), [address])
    context.announce("AMQP", addresses.amqp_url(context.bound("amqp")[0], context.users.guest.is_current))


class AmqpServers:
    """One broker's servers, shared by its ports. Each is imported when a client first asks for it."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._lock = threading.Lock()  # clients arrive on any loop
        self._built: dict[str, IVersionServer] = {}

    def server_for(self, version: str) -> IVersionServer:
        name = SERVERS[version]
        with self._lock:
            if name not in self._built:
                self._built[name] = pkgutil.resolve_name(name)(self._broker)
            return self._built[name]
