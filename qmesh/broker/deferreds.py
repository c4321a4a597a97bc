"""Lets a coroutine await the core, whose own calls end in callbacks because those cost less."""

from collections.abc import Callable
from typing import Any, TypeVar

from twisted.internet.defer import Deferred

from qmesh.broker.broker import Broker

T = TypeVar("T")


def result_of(call: Callable[..., None], *args: object) -> Deferred[Any]:
    """Await a call to the core that ends with `done` and `failed` callbacks."""
    result: Deferred[Any] = Deferred()
    call(*args, result.callback, result.errback)
    return result


def synced(broker: Broker) -> Deferred[None]:
    """Await everything done so far being on disk. It fails with a `BlockedError` if that never will be."""
    result: Deferred[None] = Deferred()
    broker.when_synced(lambda: result.callback(None), result.errback)
    return result


def next_turn(broker: Broker) -> Deferred[None]:
    """Let the loop serve others before a long job goes on."""
    result: Deferred[None] = Deferred()
    broker.loop.execute(result.callback, None)
    return result


def in_background(broker: Broker, job: Callable[..., T], *args: object) -> Deferred[T]:
    return result_of(broker.store.in_background, lambda: job(*args))
