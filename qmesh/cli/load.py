"""The load generator of `qmesh bench`: one thread keeps a number of messages in flight, and consumes them."""

import math
import os
import struct
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import attrs

from qmesh.cli import output
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import AMQP, Location
from qmesh.client import (
    Admin,
    BrokerError,
    ClientError,
    ConfigurationError,
    LoginRefusedError,
    Message,
    NoRouteCause,
    NoRouteError,
    Producer,
    PullConsumer,
    amqp_connect,
    retry_topic,
)
from qmesh.protocols.rocketmq.wire.codes import Response

PATIENCE_SECONDS = 15.0
"""The run fails when nothing comes back for this long."""

_STAMP = struct.Struct("<Qd")  # A message's number, and when it was sent.
_POLL_SECONDS = 0.2
_DENIALS = {403, Response.NO_PERMISSION}  # AMQP's code, and RocketMQ's.


@attrs.frozen
class Driver:
    """A queue or topic with a publisher and a consumer."""

    protocol: str
    send: Callable[[bytes], Future[Any]]
    receive: Callable[[], list[bytes]]
    """Waits a moment at most, and settles what it returns."""


@attrs.frozen
class Result:
    seconds: float
    latencies: list[float]
    """From publishing to receiving, shortest first."""

    @property
    def count(self) -> int:
        return len(self.latencies)

    def latency_ms(self, share: float) -> float:
        return 1000 * self.latencies[math.ceil(share * self.count) - 1]


def run(
    driver: Driver, count: int, size: int, in_flight: int, seconds: float, advance: Callable[[int], None]
) -> Result:
    filler = os.urandom(size - _STAMP.size)
    confirms: deque[Future[Any]] = deque()
    awaited: set[int] = set()
    latencies: list[float] = []
    sent = 0
    started = heard = time.perf_counter()
    while awaited or sent < count:
        while len(awaited) < in_flight and sent < count:
            confirms.append(driver.send(_STAMP.pack(sent, time.perf_counter()) + filler))
            awaited.add(sent)
            sent += 1
        bodies, now = driver.receive(), time.perf_counter()
        for number, sent_at in map(_STAMP.unpack_from, bodies):
            if number in awaited:  # Delivery is at least once.
                awaited.remove(number)
                latencies.append(now - sent_at)
                heard = now
        advance(len(bodies))
        # A queue may deliver before it confirms, and such a message is not done.
        while confirms and (confirms[0].done() or len(confirms) >= in_flight):
            confirms.popleft().result()
        if now - heard > PATIENCE_SECONDS:
            raise Failure(f"{len(awaited):,} of {sent:,} messages did not come back in {PATIENCE_SECONDS:g} s")
        if now - started > seconds:
            count = sent
    for confirm in confirms:
        confirm.result()
    return Result(time.perf_counter() - started, sorted(latencies))


@contextmanager
def driver_for(location: Location, in_flight: int, amqp_version: str) -> Iterator[Driver]:
    """Also turns a client's errors into the command's."""
    open_driver = partial(_open_queue, amqp_version) if location.scheme in AMQP else _open_topic
    try:
        with ExitStack() as stack:
            yield open_driver(stack, location.client_url, f"qmesh-bench-{uuid.uuid4().hex[:12]}", in_flight)
    except ClientError as error:
        raise Failure(str(error), _status_of(error)) from None


def _status_of(error: ClientError) -> Exit:
    if isinstance(error, ConfigurationError):
        return Exit.MISUSED
    if isinstance(error, LoginRefusedError) or (isinstance(error, BrokerError) and error.code in _DENIALS):
        return Exit.DENIED
    has_no_name_server = isinstance(error, NoRouteError) and error.cause is NoRouteCause.NO_NAME_SERVER
    return Exit.UNREACHABLE if has_no_name_server or isinstance(error, OSError) else Exit.FAILED


def _open_queue(version: str, stack: ExitStack, url: str, name: str, in_flight: int) -> Driver:
    # The consumer's connection declares and deletes, since a broker may have blocked the publisher's.
    consuming = stack.enter_context(amqp_connect(url, version=version, timeout=PATIENCE_SECONDS))
    consuming.declare_queue(name, auto_delete=True)  # So that it goes even if this process is killed.
    stack.callback(_remove, f"queue {name}", lambda: consuming.delete_queue(name))
    consumer = stack.enter_context(consuming.consume(name, prefetch=in_flight))
    publishing = stack.enter_context(amqp_connect(url, version=version, timeout=PATIENCE_SECONDS))

    def receive() -> list[bytes]:
        bodies: list[bytes] = []
        while delivery := consumer.receive(0 if bodies else _POLL_SECONDS):
            delivery.ack()
            bodies.append(delivery.body)
        return bodies

    return Driver(f"AMQP {version}", lambda body: publishing.publish_async("", name, body), receive)


def _open_topic(stack: ExitStack, url: str, name: str, in_flight: int) -> Driver:
    admin = stack.enter_context(Admin(url))

    def delete() -> None:
        admin.delete_group(name).result()
        for topic in (name, retry_topic(name)):
            admin.delete_topic(topic).result()

    admin.create_topic(name).result()
    stack.callback(_remove, f"topic and the group {name}", delete)
    consumer = stack.enter_context(PullConsumer(url, group=name, topics={name: "*"}))
    producer = stack.enter_context(Producer(url, group=name, compression=None, timeout=PATIENCE_SECONDS))
    return Driver(
        "RocketMQ",
        lambda body: producer.send_async(Message(name, body)),
        lambda: [message.body for message in consumer.poll(_POLL_SECONDS, in_flight)],
    )


def _remove(what: str, delete: Callable[[], object]) -> None:
    try:
        delete()
    except ClientError as error:
        output.remark(f"qmesh: could not remove the {what}, so delete it yourself")
        raise Failure(str(error), _status_of(error)) from None
