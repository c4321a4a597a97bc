"""A client's messages that have been read but not handled, and the order in which they are taken."""

import weakref
from collections import deque
from typing import Any, Protocol

from qmesh.broker.runtime.resource_alarm import ResourceAlarm

OBJECT_BYTES = 400
"""What a decoded message is taken to cost besides its bytes."""


class Classifier(Protocol):
    """The methods by which a `SessionHandler` says what kind of message each one is."""

    def stores_messages(self, message: Any) -> bool: ...

    def may_overtake(self, message: Any) -> bool: ...

    def size_of(self, message: Any) -> int: ...


class PendingMessages:
    """First in, first out, except that acknowledgements overtake a publish that waits for a full disk."""

    def __init__(self, alarm: ResourceAlarm, classifier: Classifier) -> None:
        self.unseen: deque[Any] = deque()
        """Add new messages here."""
        self.held_bytes = 0
        """The size of the messages that are set aside until the disk has room."""
        self._held: deque[Any] = deque()
        self._alarm = alarm
        self._classifier: Classifier = weakref.proxy(classifier)  # a cycle would outlive the connection

    def __bool__(self) -> bool:
        return bool(self.unseen or self._held)

    @property
    def total_bytes(self) -> int:
        return self.held_bytes + sum(map(self._size_of, self.unseen))

    def take(self) -> Any | None:
        """The next message to handle, or None if there is none that can be handled now."""
        is_blocked, unseen, held = self._alarm.blocked_reason is not None, self.unseen, self._held
        can_publish = not (is_blocked or self._alarm.congested)
        if held and can_publish:
            self.held_bytes -= self._size_of(held[0])
            return held.popleft()
        if unseen and not held and (can_publish or not self._classifier.stores_messages(unseen[0])):
            return unseen.popleft()
        while unseen and is_blocked:
            message = unseen.popleft()
            if self._classifier.may_overtake(message):
                return message
            held.append(message)
            self.held_bytes += self._size_of(message)
        return None

    def clear(self) -> None:
        self.unseen.clear()
        self._held.clear()
        self.held_bytes = 0

    def _size_of(self, message: Any) -> int:
        return OBJECT_BYTES + self._classifier.size_of(message)
