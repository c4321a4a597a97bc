"""`IBackend` on the RocketMQ client."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

from zope.interface import implementer

from qmesh.client import Admin, Message, Producer, SendResult, SendStatus
from qmesh.events.backends.rocketmq.counts import Counts
from qmesh.events.backends.rocketmq.dead import DeadLetterTopic
from qmesh.events.backends.rocketmq.feed import RocketMQFeed
from qmesh.events.backends.rocketmq.layout import Layout
from qmesh.events.backends.rocketmq.progress import Progress
from qmesh.events.backends.rocketmq.topics import TIMEOUT_SECONDS, Topics, backend_errors
from qmesh.events.errors import BackendError
from qmesh.events.interfaces import IBackend, IFeed
from qmesh.events.parcels import DeadLetter, Parcel, Subscription
from qmesh.net import ChannelFuture


@implementer(IBackend)
class RocketMQBackend:
    def __init__(self, url: str, bus: str) -> None:
        self._url = url
        self._layout = Layout(bus)
        with backend_errors(), contextlib.ExitStack() as clients:
            self._producer = clients.enter_context(Producer(url, group="qmesh-events", timeout=TIMEOUT_SECONDS))
            self._topics = Topics(clients.enter_context(Admin(url)), self._producer)
            self._clients = clients.pop_all()
        self._progress = Progress(self._layout, self._topics)
        self._dead = DeadLetterTopic(self._layout.dead_topic, self._topics)
        self._counts = Counts(self._layout.dead_topic, self._topics)
        self._has_topics = False

    def store(self, parcel: Parcel, delay: float) -> ChannelFuture[None]:
        return self._send(*self._layout.messages(parcel, delay))

    def subscribe(self, handler: str, types: Collection[str], concurrency: int) -> IFeed:
        with backend_errors():
            self._create_topics()
            return RocketMQFeed(self._url, self._layout, self._counts, [Subscription(handler, name) for name in types])

    def unfinished(self, subscriptions: Collection[Subscription]) -> list[Subscription]:
        with backend_errors():
            self._create_topics()
            return self._progress.unfinished(subscriptions)

    def retire(self, subscription: Subscription) -> None:
        with backend_errors():
            self._topics.admin.delete_group(self._layout.group(subscription)).result()
        self._progress.forget()

    def bury(self, parcel: Parcel, error: str) -> ChannelFuture[None]:
        return self._send(self._dead.message(parcel, error))

    def dead_letters(self) -> Iterator[DeadLetter]:
        with backend_errors():
            yield from self._dead.letters()

    def discard(self, letters: Sequence[DeadLetter]) -> None:
        with backend_errors():
            self._dead.discard(letters)

    def get_count(self, key: str) -> int:
        return self._counts.get(key)

    def set_count(self, key: str, count: int) -> None:
        with backend_errors():
            self._counts.set(key, count)

    def close(self) -> None:
        with backend_errors():
            self._clients.close()

    def _create_topics(self) -> None:
        """Ahead of need, so that a worker that could not store a failure does not start."""
        if not self._has_topics:
            for topic in self._layout.events_topic, self._layout.later_topic, self._layout.dead_topic:
                self._topics.create(topic)
            self._has_topics = True

    def _send(self, message: Message, promise: Message | None = None) -> ChannelFuture[None]:
        """Done once both are answered. Only `drain` reads a promise, so its failure is not the event's."""
        stored: ChannelFuture[None] = ChannelFuture()
        report = functools.partial(_report, stored)
        with backend_errors():
            sent = self._producer.send_async(message)
            if promise is None:
                sent.add_done_callback(report)
            else:
                self._producer.send_async(promise).add_done_callback(lambda _: sent.add_done_callback(report))
        return stored


def _report(stored: ChannelFuture[None], sent: concurrent.futures.Future[SendResult]) -> None:
    if error := sent.exception():
        stored.set_exception(backend_errors.translate(error))
    elif (status := sent.result().status) is not SendStatus.OK:
        complaint = f"the broker took the event but cannot vouch for it ({status.name}): check its disk and replicas"
        stored.set_exception(BackendError(complaint))
    else:
        stored.set_result(None)
