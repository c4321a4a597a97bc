"""Lets a test broker reach the retries of the event bus's ordered handlers, which wait in their worker."""

from urllib.parse import urlsplit

from qmesh.broker import NeutralMessage
from qmesh.events.backends.rocketmq.ordered import OrderedConsumer
from qmesh.events.ordering import KeyOrder


class OrderedRetries:
    """Those of this process's buses whose URL names one of `hosts`, which are `HOST:PORT` or the name of a `vm://`."""

    def __init__(self, hosts: set[str]) -> None:
        self._orders = [
            each
            for each in KeyOrder.running.copy()
            if isinstance(each.consumer, OrderedConsumer)
            and urlsplit(each.consumer.url).netloc.rpartition("@")[2] in hosts
        ]

    def advance(self, seconds: float) -> None:
        for order in self._orders:
            order.shorten_waits(seconds)

    def drop(self) -> None:
        for order in self._orders:
            order.drop_waiting()

    def messages(self) -> list[NeutralMessage]:
        waiting = [each for order in self._orders for each in order.waiting_retries()]
        return [NeutralMessage(body=each.body, routing_key=each.type) for each in waiting]
