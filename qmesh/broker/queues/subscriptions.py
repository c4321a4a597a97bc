"""A queue's consumers, and whose turn it is."""

from __future__ import annotations

from bisect import insort
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

import attrs
from zope.interface import Interface

from qmesh.broker.queues.backlog import Delivery

if TYPE_CHECKING:
    from qmesh.broker.queues.queue import Queue


class Declined(Exception):
    """Raised by `IConsumer.deliver` to leave a message for other consumers. It never blocks those behind it."""

    @classmethod
    def as_unfit(cls, delivery: Delivery, error: Exception) -> Declined:
        """For a message that can't be put in the consumer's protocol, which the log is told."""
        delivery.queue.warn("A message in {queue} waits for another consumer: {reason!r}", error)
        return cls()


class IConsumer(Interface):
    """A protocol's end of a subscription. Called on the core's loop, and free to call the core back."""

    def can_take() -> bool:
        """Asked before each message. After a False, it isn't asked again until `Subscription.resume`."""

    def deliver(delivery: Delivery) -> None:
        """Take a message, or raise `Declined`."""

    def flush() -> None:
        """Follows each burst of deliveries."""

    def cancelled() -> None:
        """The queue was deleted."""


@attrs.define(eq=False)
class Subscription:
    queue: Queue
    consumer: IConsumer
    priority: int
    exclusive: bool
    in_rotation: bool = False
    active: bool = True

    def resume(self) -> None:
        """Say that the consumer may be able to take more."""
        if self.active and not self.in_rotation:
            self.queue.subscriptions.enter(self)
            self.queue.wake()

    @property
    def is_owed_more(self) -> bool:
        """Asked after `Queue.dispatch`: whether messages that it could take are still on their way."""
        return self.active and self.in_rotation and self.queue.has_more_coming

    def cancel(self, broker_is_stopping: bool = False) -> None:
        """End deliveries. Those already made stay unsettled."""
        if self.active and broker_is_stopping:  # which must not cost an auto-delete queue its messages
            self.queue.subscriptions.remove(self)
        elif self.active:
            self.queue.unsubscribe(self)


class Subscriptions:
    """Round robin among those of the highest priority that can take a message."""

    def __init__(self, single_active: bool) -> None:
        self._single_active = single_active
        self._sole: Subscription | None = None  # the single active one
        self._all: dict[Subscription, None] = {}
        self._rotations: list[tuple[int, deque[Subscription]]] = []  # by falling priority

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, subscription: object) -> bool:
        return subscription in self._all

    def __iter__(self) -> Iterator[Subscription]:
        return iter(self._all)

    def add(self, subscription: Subscription) -> None:
        self._all[subscription] = None
        if self._single_active and self._sole is None:
            self._sole = subscription
        self.enter(subscription)

    def remove(self, subscription: Subscription) -> None:
        del self._all[subscription]
        subscription.active = False
        if subscription.in_rotation:
            self._rotation(subscription.priority).remove(subscription)
        self._rotations = [each for each in self._rotations if each[1]]
        if subscription is self._sole:
            self._sole = max(self._all, key=attrgetter("priority"), default=None)
            if self._sole is not None:
                self.enter(self._sole)

    def enter(self, subscription: Subscription) -> None:
        if not subscription.in_rotation and self._sole in (None, subscription):
            subscription.in_rotation = True
            self._rotation(subscription.priority).append(subscription)

    def has_ready_consumer(self) -> bool:
        return self.next(turn=0) is not None

    def next(self, turn: int = 1) -> Subscription | None:
        for _, rotation in self._rotations:
            while rotation:
                subscription = rotation[0]
                if subscription.consumer.can_take():
                    rotation.rotate(-turn)
                    return subscription
                rotation.popleft().in_rotation = False
        return None

    def next_besides(self, decliners: tuple[object, ...]) -> Subscription | None:
        for _, rotation in self._rotations:
            for subscription in [each for each in rotation if each not in decliners]:
                if subscription.consumer.can_take():
                    return subscription
                rotation.remove(subscription)  # so that its `resume` wakes the queue
                subscription.in_rotation = False
        return None

    def _rotation(self, priority: int) -> deque[Subscription]:
        for each, rotation in self._rotations:
            if each == priority:
                return rotation
        rotation = deque()
        insort(self._rotations, (priority, rotation), key=lambda entry: -entry[0])
        return rotation
