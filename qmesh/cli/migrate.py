"""`qmesh migrate`."""

from __future__ import annotations

import http.client
import sys
from base64 import b64encode
from collections.abc import Callable, Iterator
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
    moved = 0
    with output.progress("Moving messages", sum(queue.get("messages") or 0 for queue in queues)) as advance:
        for vhost, some in groupby(queues, itemgetter("vhost")):
            try:
                with _connect(rabbit, amqp_port, vhost) as connection:
                    for queue in some:
                        count, reason = _move_queue(api, connection, queue, advance)
                        moved += count
                        if reason is not None:
                            left.append({"kind": "messages", "name": queue["name"], "vhost": vhost, "reason": reason})
            except ClientError as error:
                left.append({"kind": "messages", "name": "", "vhost": vhost, "reason": str(error)})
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


def _move_queue(
    api: Api, source: AmqpConnection, queue: Item, advance: Callable[[int], None]
) -> tuple[int, str | None]:
    """Returns how many were moved, and why some are left. It stops at those that were there when it began."""
    name, here = queue["name"], path("queues", queue["vhost"], queue["name"])
    if queue.get("exclusive"):  # it ends with its connection anyway
        return 0, None
    if queue.get("type") == "stream":
        return 0, "a stream's messages can't be taken out of it: let its readers finish there"
    if not (count := source.message_count(name)):
        return 0, None
    if queue.get("auto_delete"):
        return 0, "RabbitMQ would delete the queue when we stop consuming: let its consumers finish there"
    moved = 0
    try:
        api.get(here)
        with source.consume(name, prefetch=min(2 * BATCH_MAX, count)) as consumer:
            for batch in _batches(consumer, count):
                answer = api.call("POST", f"{here}/import", [_encode(each) for each in batch])
                for delivery in batch[: answer["stored"]]:
                    delivery.ack()
                moved += answer["stored"]
                advance(answer["stored"])
                if answer["reason"] is not None:
                    return moved, answer["reason"]
    except Failure as failure:
        if failure.status is not Exit.FAILED:
            raise
        return moved, failure.message
    remaining = source.message_count(name)
    return (
        moved,
        f"{remaining:,} are left: stop its publishers and consumers there, and run this again" if remaining else None,
    )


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
