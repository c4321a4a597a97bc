"""`IBackend` on the RocketMQ client."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

from zope.interface import implementer

from qmesh.client import Admin, Message, Producer, SendResult, SendStatus
from qmesh.events.backends.rocketmq.consumer import RocketMQConsumer
from qmesh.events.backends.rocketmq.crash_counts import CrashCounts
from qmesh.events.backends.rocketmq.dead_letters import DeadLetterTopic
from qmesh.events.backends.rocketmq.layout import Layout
from qmesh.events.backends.rocketmq.ordered import OrderedConsumer
from qmesh.events.backends.rocketmq.progress import Progress
from qmesh.events.backends.rocketmq.topics import TIMEOUT_SECONDS, Topics, backend_errors
from qmesh.events.envelopes import DeadLetter, Envelope, Subscription
from qmesh.events.errors import BackendError
from qmesh.events.interfaces import IBackend, IBackendConsumer, IOrderedConsumer
from qmesh.logs import get_logger
from qmesh.net import ChannelFuture
from qmesh.net.lean_future import LeanFuture

log = get_logger("qmesh.events")


@implementer(IBackend)
class RocketMQBackend:
    def __init__(self, url: str, bus: str) -> None:
        self._url = url
        self._layout = Layout(bus)
        with backend_errors(), contextlib.ExitStack() as clients:
            producer = Producer(url, group="qmesh-events", timeout=TIMEOUT_SECONDS, stop_order=False)
            self._producer = clients.enter_context(producer)
            self._topics = Topics(clients.enter_context(Admin(url)), self._producer)
            self._clients = clients.pop_all()
        self._progress = Progress(self._layout, self._topics)
        self._dead = DeadLetterTopic(self._layout.dead_topic, self._topics)
        self._counts = CrashCounts(self._layout.dead_topic, self._topics)
        self._groups = {self._layout.dead_topic}
        self._has_topics = False

    def store(self, envelope: Envelope, delay: float) -> ChannelFuture[None]:
        return self._send(envelope, *self._layout.messages(envelope, delay))

    def subscribe(self, handler: str, types: Collection[str], concurrency: int) -> IBackendConsumer:
        with backend_errors():
            return RocketMQConsumer(self._url, self._layout, self._counts, self._prepare(handler, types), self._groups)

    def subscribe_ordered(self, handler: str, types: Collection[str]) -> IOrderedConsumer:
        self._groups.add(self._layout.lock_group(handler))
        with backend_errors():
            subscriptions = self._prepare(handler, types)
            return OrderedConsumer(self._url, self._layout, self._counts, subscriptions, self._groups, self._send)

    def unfinished(self, subscriptions: Collection[Subscription]) -> list[Subscription]:
        with backend_errors():
            self._create_topics()
            return self._progress.unfinished(subscriptions)

    def retire(self, subscription: Subscription) -> None:
        with backend_errors():
            self._topics.admin.delete_group(self._layout.group_of(subscription)).result()
        self._progress.forget()

    def dead_letter(self, envelope: Envelope, error: str) -> ChannelFuture[None]:
        return self._send(envelope, self._dead.message(envelope, error))

    def dead_letters(self) -> Iterator[DeadLetter]:
        with backend_errors():
            yield from self._dead.letters()

    def discard(self, letters: Sequence[DeadLetter]) -> None:
        with backend_errors():
            self._dead.discard(letters)

    def get_crash_count(self, key: str) -> int:
        return self._counts.get(key)

    def set_crash_count(self, key: str, count: int) -> None:
        with backend_errors():
            self._counts.set(key, count)

    def close(self) -> None:
        with backend_errors():
            self._clients.close()

    def _prepare(self, handler: str, types: Collection[str]) -> list[Subscription]:
        subscriptions = [Subscription(handler, name) for name in types]
        self._groups.update(map(self._layout.group_of, subscriptions))
        self._create_topics()
        return subscriptions

    def _create_topics(self) -> None:
        """Create the topics now, so that a worker which could not store a retry or dead letter fails at its start."""
        if not self._has_topics:
            for topic in self._layout.events_topic, self._layout.later_topic, self._layout.dead_topic:
                self._topics.create(topic)
            self._has_topics = True

    def _send(self, envelope: Envelope, message: Message, notice: Message | None = None) -> ChannelFuture[None]:
        """Send a message and its timer notice, if any. Only `drain` reads notices, so a notice's failure is ignored."""
        stored: ChannelFuture[None] = LeanFuture()
        report = functools.partial(_report, envelope, stored)
        try:  # This costs less than `with backend_errors()`.
            sent = self._producer.send_async(message, order_key=envelope.key)
            if notice is None:
                sent.add_done_callback(report)
            else:
                self._producer.send_async(notice).add_done_callback(lambda _: sent.add_done_callback(report))
        except backend_errors.kinds as error:
            raise backend_errors.translate(error) from error
        return stored


def _report(envelope: Envelope, stored: ChannelFuture[None], sent: concurrent.futures.Future[SendResult]) -> None:
    """A publisher hears of a status other than OK. A worker doesn't, or it would store its retry again and again."""
    if error := sent.exception():
        stored.set_exception(backend_errors.translate(error))
        return
    if (status := sent.result().status) is not SendStatus.OK:
        problem = f"the broker has the event, but not yet safely ({status.name}): check its disk and replicas"
        if envelope.handler is None:
            stored.set_exception(BackendError(problem))
            return
        log.warning("A retry or dead letter of %s: %s", envelope.handler, problem)
    stored.set_result(None)
