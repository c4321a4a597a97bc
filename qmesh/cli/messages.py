"""`qmesh send` and `qmesh tail`."""

import base64
import os
import time
import uuid
from typing import Any, BinaryIO

import click

from qmesh.admin import wording
from qmesh.admin.wording import counted
from qmesh.cli import output
from qmesh.cli.api import PAGE_SIZE, Api, path
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import with_api
from qmesh.cli.output import Item
from qmesh.cli.parameters import milliseconds, pair, path_of, place_arguments, title_of
from qmesh.cli.prompts import has_terminal, json_option

BODY_BYTES_MAX = 16 * 2**20
POLL_SECONDS = 0.25

_DEFAULT_EXCHANGE = "amq.default"
_OPTIONS_BY_KIND = {"queue": set(), "exchange": {"--key", "--delay"}, "topic": {"--key", "--tag", "--delay"}}

body_bytes_option = click.option(
    "--body-bytes", type=int, metavar="N", help="Show this much of each body.  [default: 200, or 4096 with --json]"
)


def body_limit(body_bytes: int | None, as_json: bool) -> int:
    return (4096 if as_json else 200) if body_bytes is None else body_bytes


def body_of(message: Item) -> str:
    if message["error"] is not None:
        return f"({counted(message['body_bytes'], 'byte')} that can't be read: {message['error']})"
    body = message["body"] if message["encoding"] == "text" else f"base64:{message['body']}"
    return f"{body}… ({counted(message['body_bytes'], 'byte')})" if message["truncated"] else str(body)


def id_of(message: Item) -> str:
    return str((message.get("properties") or {}).get("message_id", ""))


@click.command()
@place_arguments("queue", "exchange", "topic")
@click.argument("body", required=False)
@click.option("--file", type=click.File("rb"), help="Take the body from this file.")
@click.option("--key", metavar="TEXT", help="An exchange's routing key, or a topic message's key.")
@click.option("--tag", metavar="TEXT", help="A topic message's tag.")
@click.option("--header", "headers", type=pair, multiple=True, metavar="NAME=VALUE", help="A header or property.")
@click.option("--delay", type=milliseconds, metavar="DURATION", help="For a topic or a delayed-message exchange.")
@json_option
@with_api
def send(
    api: Api,
    kind: str,
    name: str,
    vhost: str,
    body: str | None,
    file: BinaryIO | None,
    key: str | None,
    tag: str | None,
    headers: list[tuple[str, str]],
    delay: int | None,
    as_json: bool,
) -> None:
    """Publish one persistent message, and wait until it is on disk.

    Its body is BODY, or --file, or else all of stdin. It fails if no queue takes the message.
    """
    given = {flag for flag, value in {"--key": key, "--tag": tag, "--delay": delay}.items() if value is not None}
    if unfit := given - _OPTIONS_BY_KIND[kind]:
        raise click.UsageError(f"{min(unfit)} has no meaning for this {kind}.")
    encoded = base64.b64encode(_read_body(body, file)).decode()
    if kind == "topic":
        fields = {"tag": tag, "keys": None if key is None else [key], "properties": dict(headers), "delay_ms": delay}
        message = {field: value for field, value in fields.items() if value is not None}
        sent = api.call("POST", path("topics", name, "send"), {"body": encoded, "encoding": "base64", **message})
    else:
        exchange, routing_key = (_DEFAULT_EXCHANGE, name) if kind == "queue" else (name, key or "")
        sent = _publish(api, vhost, exchange, routing_key, encoded, dict(headers), delay)
    output.report(as_json, sent, f"Sent {sent['message_id']} to the {title_of(kind, name, vhost)}.")


def _read_body(argument: str | None, file: BinaryIO | None) -> bytes:
    if argument is not None and file is not None:
        raise click.UsageError("Give BODY or --file, not both.")
    if argument is not None:
        return os.fsencode(argument)
    if file is None and has_terminal():
        output.remark("Type the body, and end it with Ctrl-D.")
    body = (file or click.open_file("-", "rb")).read(BODY_BYTES_MAX + 1)
    if len(body) > BODY_BYTES_MAX:
        raise Failure(f"the body is over {BODY_BYTES_MAX // 2**20} MiB: send it with a client library", Exit.MISUSED)
    return body


def _publish(
    api: Api, vhost: str, exchange: str, routing_key: str, encoded: str, headers: dict[str, Any], delay: int | None
) -> Item:
    if delay is not None:
        if api.get(path("exchanges", vhost, exchange))["type"] != "x-delayed-message":
            raise Failure(f"the exchange {exchange!r} would not wait: --delay needs one of type x-delayed-message")
        headers["x-delay"] = delay
    properties = {"message_id": str(uuid.uuid4()), "delivery_mode": 2, "headers": headers}
    message = {"routing_key": routing_key, "properties": properties, "payload": encoded, "payload_encoding": "base64"}
    if not api.call("POST", path("exchanges", vhost, exchange, "publish"), message)["routed"]:
        if exchange == _DEFAULT_EXCHANGE:
            raise Failure(f"there is no {title_of('queue', routing_key, vhost)}: `qmesh queue create` makes one")
        raise Failure(f"the message was dropped, since no binding of {exchange!r} matches the key {routing_key!r}")
    return {"message_id": properties["message_id"]}


@click.command()
@place_arguments("queue", "topic")
@click.option("--last", "-n", type=int, default=10, show_default=True, metavar="N", help="Begin with this many.")
@click.option("--follow", "-f", is_flag=True, help="Go on with new messages until Ctrl-C.")
@body_bytes_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each, with its properties and headers.")
@with_api
def tail(
    api: Api, kind: str, name: str, vhost: str, last: int, follow: bool, body_bytes: int | None, as_json: bool
) -> None:
    """Show the latest messages of a queue or topic, without consuming them.

    It includes those that consumers have taken, for as long as the log holds them.
    """
    source, cut = path_of(kind, name, vhost, "tail"), body_limit(body_bytes, as_json)
    page = api.get(source, last=last, body_bytes=cut)
    if not (page["items"] or follow or as_json):
        output.remark("No messages.")
    while True:
        if page["missed"]:
            output.remark(f"{counted(page['missed'], 'message')} left the log too soon to be shown.")
        for entry in page["items"]:
            output.report(as_json, entry, _line(entry))
        if not follow:
            return
        if not page["more"]:
            time.sleep(POLL_SECONDS)
        page = api.get(source, cursor=page["cursor"], limit=PAGE_SIZE, body_bytes=cut)


def _line(entry: Item) -> str:
    in_queue = entry["partition"] is None
    place = f"{entry['state'].replace('_', ' '):<9}" if in_queue else f"{entry['partition']}:{entry['offset']}"
    if in_queue and entry["state"] in ("kept", "removed"):  # a stream, whose consumers start from offsets
        place = str(entry["offset"])
    key = f"[{entry['routing_key']}] " if entry.get("routing_key") else ""
    return f"{wording.moment(entry['stored_ms'])}  {place}  {key}{body_of(entry)}"
