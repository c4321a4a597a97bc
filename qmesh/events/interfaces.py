"""The seams of the bus: handlers above it, back ends below."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from zope.interface import Attribute, Interface

from qmesh.events.envelopes import DeadLetter, Delivery, Envelope, Subscription
from qmesh.net import ChannelFuture


class IEventHandler(Interface):
    """A handler that `EventBus.scan` and `EventBus.load_plugins` find, and `EventBus.register` takes.

    It may also have `name`, `retries`, `backoff` and `concurrency`, which mean what they do to `EventBus.handler`.
    """

    event_types: Collection[Any] = Attribute("The names, enum members and classes of the events that it handles.")

    def handle(event: Any) -> Any:
        """Act on one event, or raise to be given it again later. May be `async`, and is called concurrently."""


class IBackendConsumer(Interface):
    """This worker's share of one handler's events. Any thread may call it."""

    def start(deliver: Callable[[list[Delivery]], None]) -> None:
        """Lend a bounded number of events to `deliver`, which must not block. Outages are outlasted, not raised."""

    def holds(delivery: Delivery) -> bool:
        """False once the event has passed to another worker, so that there is no use in starting on it."""

    def finish(delivery: Delivery) -> None:
        """Record, shortly, that the handler needs this delivery no more. Never blocks."""

    def pause() -> None:
        """Fetch no more. What is lent stays lent."""

    def close() -> None:
        """Record what is finished, and leave the rest to other workers. Blocks."""


class IBackend(Interface):
    """Where one bus keeps its events. Any thread may call it, and its failures are `BackendError`s."""

    def store(envelope: Envelope, delay: float) -> ChannelFuture[None]:
        """Store an event for delivery after `delay` seconds. Blocks while too many writes are pending."""

    def subscribe(handler: str, types: Collection[str], concurrency: int) -> IBackendConsumer:
        """A consumer for a handler that runs `concurrency` events at once.

        Consumers of one subscription share its events. A new subscription starts at the oldest event that is kept.
        """

    def unfinished(subscriptions: Collection[Subscription]) -> list[Subscription]:
        """Those with an event that is delayed, waiting or lent. Empty only if at one moment all had none."""

    def retire(subscription: Subscription) -> None:
        """Forget the subscription, so that no event is kept for its sake."""

    def dead_letter(envelope: Envelope, error: str) -> ChannelFuture[None]:
        """Keep the envelope as a dead letter of its handler. Done once stored."""

    def dead_letters() -> Iterator[DeadLetter]:
        """Every handler's dead letters, oldest first."""

    def discard(letters: Sequence[DeadLetter]) -> None:
        """Remove dead letters. One that is gone already is no error."""

    def get_crash_count(key: str) -> int:
        """What this worker, or the one that had the event before, set under this key. Zero if none, or if it is old."""

    def set_crash_count(key: str, count: int) -> None:
        """Blocks until it is stored."""

    def close() -> None:
        """Wait for what is being stored, and release every connection and thread. Close the consumers first."""
