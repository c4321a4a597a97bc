"""The name server's listener. It routes to the broker in its own process without a registration."""

from twisted.application.service import Service
from twisted.internet.defer import succeed

from qmesh.listeners import addresses
from qmesh.nameserver import NameServer
from qmesh.net import Channel
from qmesh.plugin import ListenerContext


class NameService(Service):
    def __init__(self, context: ListenerContext) -> None:
        rocketmq = context.services.get("rocketmq")
        self._server = NameServer(context.loop, context.users, rocketmq and context.broker.store)
        if rocketmq is not None:
            options, bound = context.options, context.bound("rocketmq")

            def address_for(asker: Channel) -> str:
                return addresses.for_route(bound, options.advertise, asker.local_address)

            self._server.add_local_broker(options.cluster, options.name, rocketmq.server, address_for)
            rocketmq.server.queue_finders.append(lambda topic: succeed(self._server.queues_of(topic)))
        first, *_ = context.listen(self._server.initialize)
        context.announce("Name server", addresses.rocketmq_url(first))

    def startService(self) -> None:
        self._server.start()

    def stopService(self) -> None:
        self._server.stop()
