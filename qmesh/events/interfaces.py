"""The interfaces of event handlers and of back ends."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from zope.interface import Attribute, Interface

from qmesh.events.envelopes import DeadLetter, Envelope, EventDelivery, Subscription
from qmesh.net import ChannelFuture


class IEventHandler(Interface):
    """A handler that `EventBus.scan` and `EventBus.load_plugins` find, and `EventBus.register` takes.

    It may also have `name`, `retries`, `backoff`, `concurrency` and `ordered`, as `EventBus.handler` takes them.
    """

    event_types: Collection[Any] = Attribute("The names, enum members and classes of the events that it handles.")

    def handle(event: Any) -> Any:
        """Act on one event, or raise to be given it again later. May be `async`, and is called concurrently."""


class IBackendConsumer(Interface):
    """This worker's share of one handler's events. Any thread may call it."""

    def start(deliver: Callable[[list[EventDelivery]], None]) -> None:
        """Begin to call `deliver`, which must not block, keeping the number of unfinished deliveries bounded.

        The consumer reconnects by itself while the back end is down, and raises no error for that.
        """

    def holds(delivery: EventDelivery) -> bool:
        """False once the event has passed to another worker, so that there is no use in starting on it."""

    def finish(delivery: EventDelivery) -> None:
        """Acknowledge a delivery. It never blocks, so the back end may be told a little later."""

    def pause() -> None:
        """Fetch no more events, and keep those already delivered."""

    def close() -> None:
        """Record what is finished, and leave the rest to other workers. Blocks."""


class IOrderedConsumer(IBackendConsumer):
    """Delivers all events of a key, whatever their types, to one worker at a time and in the order of their storing.

    When a key passes to another worker, that one starts at or before the key's first unfinished event.
    """

    def begin(delivery: EventDelivery) -> bool:
        """Whether the handler may start on it now. If so, its key stays here until `finish` or `suspend`."""

    def suspend(delivery: EventDelivery) -> None:
        """Note that the handler has ended and the delivery is unfinished. `begin` may be called for it again."""


class IBackend(Interface):
    """Where one bus keeps its events. Any thread may call it, and its failures are `BackendError`s."""

    def store(envelope: Envelope, delay: float) -> ChannelFuture[None]:
        """Store an event for delivery after `delay` seconds.

        While too many writes are pending it may block, but never on a thread that runs an event loop.
        """

    def subscribe(handler: str, types: Collection[str], concurrency: int) -> IBackendConsumer:
        """A consumer for a handler that runs `concurrency` events at once.

        Consumers of one subscription share its events. A new subscription starts at the oldest event that is kept.
        """

    def subscribe_ordered(handler: str, types: Collection[str]) -> IOrderedConsumer:
        """Like `subscribe`, and with the same stored progress, for an ordered handler."""

    def unfinished(subscriptions: Collection[Subscription]) -> list[Subscription]:
        """The subscriptions with an event that is delayed, waiting or running. Empty only if all were idle at once."""

    def retire(subscription: Subscription) -> None:
        """Forget the subscription, so that no event is kept for its sake."""

    def dead_letter(envelope: Envelope, error: str) -> ChannelFuture[None]:
        """Keep the envelope as a dead letter of its handler. Done once stored."""

    def dead_letters() -> Iterator[DeadLetter]:
        """Every handler's dead letters, oldest first."""

    def discard(letters: Sequence[DeadLetter]) -> None:
        """Remove dead letters. One that is gone already is no error."""

    def get_crash_count(key: str) -> int:
        """The count that any worker last set for a `suspect_key`. Zero if there is none, or if it has expired."""

    def set_crash_count(key: str, count: int) -> None:
        """Store a count, and block until it is stored."""

    def close() -> None:
        """Wait for what is being stored, and release every connection and thread. Close the consumers first."""
