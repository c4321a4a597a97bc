"""The messages that carry a bus's events, and the groups and filters that read them."""

import time
import uuid

from qmesh.bus_names import DUE_MS, FAILURES, HANDLER, TIMER, TIMER_NOTICE, TIMER_TAG, BusNames
from qmesh.client import Message, ReceivedMessage
from qmesh.events.envelopes import Envelope, Subscription
from qmesh.protocols.rocketmq.wire.properties import UNTIMED


class Layout(BusNames):
    def group_of(self, subscription: Subscription) -> str:
        return self.group(subscription.handler, subscription.type)

    def tags(self, subscription: Subscription) -> tuple[str, str]:
        """The tag of its type's events, and the tag of its own retries."""
        return subscription.type, self.retry_tag(subscription.handler, subscription.type)

    def filter(self, subscription: Subscription) -> str:
        return " || ".join(self.tags(subscription))

    def messages(self, envelope: Envelope, delay: float) -> list[Message]:
        """The messages to send: the event and, if it is delayed, a notice that tells `drain` of its timer."""
        if envelope.handler is None and not delay:
            return [Message(self.events_topic, envelope.body, tag=envelope.type)]
        tag = envelope.type if envelope.handler is None else self.retry_tag(envelope.handler, envelope.type)
        properties = {FAILURES: str(envelope.failures)}
        if not delay:
            return [Message(self.later_topic, envelope.body, tag=tag, properties=properties)]
        timer = {TIMER: uuid.uuid4().hex, DUE_MS: str(int((time.time() + delay) * 1000) + 1)}
        properties |= timer | {UNTIMED: "1"}
        return [
            Message(self.later_topic, envelope.body, tag=tag, properties=properties, delay=delay),
            Message(self.later_topic, b"-", tag=TIMER_NOTICE, properties=timer | {TIMER_TAG: tag}),
        ]

    def forwarded(self, envelope: Envelope) -> Message:
        """A delayed or replayed event on its way to its key's queue. The type's tag passes every release's filter."""
        assert envelope.handler is not None
        properties = {HANDLER: envelope.handler, FAILURES: str(envelope.failures)}
        return Message(self.events_topic, envelope.body, tag=envelope.type, properties=properties)


def int_property(message: ReceivedMessage, name: str) -> int:
    text = message.properties.get(name, "")
    return int(text[:18]) if text.isdecimal() else 0
