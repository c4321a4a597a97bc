"""The topics, groups, tags and properties of a bus's messages."""

import hashlib
import re
import time
import uuid

import attrs

from qmesh.client import Message, ReceivedMessage
from qmesh.events.envelopes import Envelope, Subscription
from qmesh.protocols.rocketmq.wire.properties import UNTIMED

# Tags of our own have an @, which no event type has.
TIMER_NOTICE = "@promise"
MARKER = "@marker"
LETTER = "@letter"
TOMBSTONE = "@tombstone"
CRASH_COUNT = "@note"

COUNT = "qmesh.count"
DUE_MS = "qmesh.due"
FAILURES = "qmesh.failures"
TIMER = "qmesh.timer"
TIMER_TAG = "qmesh.tag"


@attrs.frozen
class Layout:
    bus: str

    @property
    def events_topic(self) -> str:
        return f"qmesh-events-{self.bus}"

    @property
    def later_topic(self) -> str:
        return f"qmesh-later-{self.bus}"

    @property
    def dead_topic(self) -> str:
        return f"qmesh-dead-{self.bus}"

    def group(self, subscription: Subscription) -> str:
        """A subscription's consumer group: unique by its digest, and within the 120 characters that brokers allow.

        It begins with the bus's name, so that one permission covers a bus.
        """
        words = f"{self.bus} {subscription.handler} {subscription.type}"
        readable = re.sub(r"[^A-Za-z0-9_]", "-", f"{subscription.handler} {subscription.type}")
        return f"{self.bus}-{readable[len(self.bus) - 99 :]}-{hashlib.sha256(words.encode()).hexdigest()[:16]}"

    def tags(self, subscription: Subscription) -> tuple[str, str]:
        """The tag of its type's events, and the tag of its own retries."""
        return subscription.type, f"@{self.group(subscription)}"

    def filter(self, subscription: Subscription) -> str:
        return " || ".join(self.tags(subscription))

    def messages(self, envelope: Envelope, delay: float) -> list[Message]:
        """The messages to send: the event and, if it is delayed, a notice that tells `drain` of its timer."""
        if envelope.handler is None and not delay:
            return [Message(self.events_topic, envelope.body, tag=envelope.type)]
        tag = envelope.type if envelope.handler is None else self.tags(Subscription(envelope.handler, envelope.type))[1]
        properties = {FAILURES: str(envelope.failures)}
        if not delay:
            return [Message(self.later_topic, envelope.body, tag=tag, properties=properties)]
        timer = {TIMER: uuid.uuid4().hex, DUE_MS: str(int((time.time() + delay) * 1000) + 1)}
        properties |= timer | {UNTIMED: "1"}
        return [
            Message(self.later_topic, envelope.body, tag=tag, properties=properties, delay=delay),
            Message(self.later_topic, b"-", tag=TIMER_NOTICE, properties=timer | {TIMER_TAG: tag}),
        ]


def int_property(message: ReceivedMessage, name: str) -> int:
    text = message.properties.get(name, "")
    return int(text[:18]) if text.isdecimal() else 0
