"""`qmesh migrate`."""

from __future__ import annotations

import http.client
import sys
import time
from base64 import b64encode
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.definitions import REPORT_COLUMNS
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import HTTP, SOURCE_PASSWORD_VARIABLE, Location, with_api
from qmesh.cli.output import Item
from qmesh.cli.prompts import confirm, json_option, yes_option

if TYPE_CHECKING:
    from qmesh.client import AmqpConnection, AmqpConsumer, Delivery

BATCH_MAX = 500
BATCH_BYTES_MAX = 4 << 20
SILENCE_SECONDS_MAX = 5.0
STATISTICS_SECONDS_MAX = 12.0
"""RabbitMQ's API lags by up to two rounds of its statistics, which are five seconds apart."""
_STILL_IN_USE = "stop its publishers and consumers there, and run this again"
_NOT_FOUND = 404
_ACCOUNTS = ("users", "permissions", "topic_permissions")


class _RabbitApi(Api):
    def _recognise(self, connection: http.client.HTTPConnection) -> None:
        """This one is meant to be RabbitMQ, and is only read."""


@click.command()
@click.argument("source", metavar="SOURCE")
@click.option("--amqp-port", type=click.IntRange(1, 65535), help="RabbitMQ's.  [default: 5672, or 5671 for https]")
@click.option("--partial", is_flag=True, help="Also import what would lack a policy, or some of its keys.")
@yes_option
@json_option
@with_api
def migrate(api: Api, source: str, amqp_port: int | None, partial: bool, yes: bool, as_json: bool) -> None:
    """Copy RabbitMQ's definitions, and move its waiting messages here.

    SOURCE is its management API, as http[s]://[USER@]HOST:PORT, with the password in QMESH_SOURCE_PASSWORD. A message
    leaves RabbitMQ only once it is on disk here, so after an interruption run it again.

    It lists what was not carried over, and then exits with 5.
    """
    from qmesh.client import ClientError

    rabbit = _RabbitApi(Location.given(source, None, HTTP, "source", SOURCE_PASSWORD_VARIABLE))
    definitions = rabbit.get(path("definitions"))
    queues = sorted(rabbit.numbered_pages(path("queues")), key=itemgetter("vhost", "name"))
    confirm(yes, f"take the messages out of {len(queues):,} queues at {rabbit.location}, and import its users")

    def import_(sections: dict[str, Any]) -> list[Item]:
        return list(api.call("POST", path("definitions"), sections, partial=str(partial).lower())["not_imported"])

    left = import_({name: section for name, section in definitions.items() if name not in _ACCOUNTS})
    moved, reasons = 0, dict[tuple[str, str], str]()  # why messages were left, by virtual host and queue

    def count(amount: int) -> None:
        nonlocal moved
        moved += amount
        advance(amount)

    with output.progress("Moving messages", sum(queue.get("messages") or 0 for queue in queues)) as advance:
        for vhost, some in groupby(queues, itemgetter("vhost")):
            try:
                with _connect(rabbit, amqp_port, vhost) as connection:
                    for name, reason in _move_queues(api, connection, list(some), count):
                        reasons.setdefault((vhost, name), reason)
            except ClientError as error:
                reasons[vhost, ""] = str(error)
    reasons |= _held_by_consumers(rabbit, reasons)
    left += [{"kind": "messages", "name": name, "vhost": host, "reason": why} for (host, name), why in reasons.items()]
    # Last, since an imported administrator ends guest's access, or changes the password that we are using.
    left += import_({name: definitions[name] for name in _ACCOUNTS if name in definitions})
    output.report(as_json, {"moved": moved, "not_imported": left}, f"Moved {moved:,} messages.")
    if left and not as_json:
        output.say("Not carried over:", "yellow")
        output.show_list(False, left, REPORT_COLUMNS, "")
    if left:
        sys.exit(Exit.PARTLY_DONE)


def _connect(rabbit: Api, port: int | None, vhost: str) -> AmqpConnection:
    from qmesh.client import amqp_connect

    scheme, default_port = ("amqps", 5671) if rabbit.location.uses_tls else ("amqp", 5672)
    host = f"[{rabbit.host}]" if ":" in rabbit.host else rabbit.host
    where = replace(rabbit.location, scheme=scheme, hosts=f"{host}:{port or default_port}", path=quote(vhost, safe=""))
    return amqp_connect(where.client_url, version="0-9-1")


def _move_queues(
    api: Api, source: AmqpConnection, queues: list[Item], advance: Callable[[int], None]
) -> Iterator[tuple[str, str]]:
    """Yields the name of each queue that keeps messages, with the reason. One may come twice."""
    from qmesh.client import BrokerError

    def recount(queue: Item) -> str | None:
        remaining = source.message_count(queue["name"])
        return f"{remaining:,} are left: {_STILL_IN_USE}" if remaining else None

    # Count only once all have moved, since a later queue's messages may expire into an earlier one meanwhile.
    for step in (lambda queue: _move_queue(api, source, queue, advance)), recount:
        for queue in queues:
            try:
                reason = None if queue.get("exclusive") else step(queue)  # it ends with its connection anyway
            except BrokerError as refusal:
                reason = None if refusal.code == _NOT_FOUND else str(refusal)
            if reason is not None:
                yield queue["name"], reason


def _held_by_consumers(rabbit: Api, reported: Container[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Unacknowledged messages, which AMQP doesn't count. It waits for our own to leave RabbitMQ's statistics."""
    deadline = time.monotonic() + STATISTICS_SECONDS_MAX
    while True:
        held = {
            place: f"consumers there hold {count:,} unacknowledged: {_STILL_IN_USE}"
            for queue in rabbit.numbered_pages(path("queues"))
            if (count := queue.get("messages_unacknowledged")) and not queue.get("exclusive")
            if (place := (queue["vhost"], queue["name"])) not in reported
        }
        if not held or time.monotonic() > deadline:
            return held
        time.sleep(1)


def _move_queue(api: Api, source: AmqpConnection, queue: Item, advance: Callable[[int], None]) -> str | None:
    """Move the messages that wait in it now. Returns why it could not move them all."""
    name, here = queue["name"], path("queues", queue["vhost"], queue["name"])
    if queue.get("type") == "stream":
        return "a stream's messages can't be taken out of it: let its readers finish there"
    if not (count := source.message_count(name)):
        return None
    if queue.get("auto_delete"):
        return "RabbitMQ would delete the queue when we stop consuming: let its consumers finish there"
    try:
        api.get(here)
        with source.consume(name, prefetch=min(2 * BATCH_MAX, count)) as consumer:
            for batch in _batches(consumer, count):
                answer = api.call("POST", f"{here}/import", [_encode(each) for each in batch])
                for delivery in batch[: answer["stored"]]:
                    delivery.ack()
                advance(answer["stored"])
                if answer["reason"] is not None:
                    return str(answer["reason"])
    except Failure as failure:
        if failure.status is not Exit.FAILED:
            raise
        return failure.message
    return None


def _batches(consumer: AmqpConsumer, count: int) -> Iterator[list[Delivery]]:
    """Other consumers, or a TTL, may take some of the `count` first."""
    while count and (first := consumer.receive(SILENCE_SECONDS_MAX)) is not None:
        batch, size = [first], len(first.body)
        while len(batch) < min(BATCH_MAX, count) and size < BATCH_BYTES_MAX and (more := consumer.receive(0.01)):
            batch.append(more)
            size += len(more.body)
        count -= len(batch)
        yield batch


def _encode(delivery: Delivery) -> list[str]:
    header, body = (b64encode(each).decode() for each in (delivery.content_header, delivery.body))
    return [delivery.exchange, delivery.routing_key, header, body]
