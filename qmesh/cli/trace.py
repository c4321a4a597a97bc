"""`qmesh trace`."""

import sys

import click

from qmesh.admin import wording
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.exits import Exit
from qmesh.cli.location import with_api
from qmesh.cli.messages import body_bytes_option, body_limit, body_of, id_of
from qmesh.cli.output import Item
from qmesh.cli.parameters import title_of
from qmesh.cli.prompts import json_option


@click.command()
@click.argument("key", metavar="KEY-OR-ID")
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=20, show_default=True, metavar="N", help="The newest this many."
)
@body_bytes_option
@json_option
@with_api
def trace(api: Api, key: str, limit: int, body_bytes: int | None, as_json: bool) -> None:
    """Find out where a message went, whatever protocol it came by.

    KEY-OR-ID is a message id, a correlation id, a routing key, or one of RocketMQ's tags or keys. A retry, a dead
    letter and a released delayed message are further copies, shown in order. Exits with 1 if nothing is found.
    """
    found: list[Item] = []
    with output.progress("Searching the log", None, in_bytes=True) as advance:
        for page in api.pages(path("trace"), key=key, limit=limit, body_bytes=body_limit(body_bytes, as_json)):
            found += page["items"]
            advance(page["searched_bytes"], page["remaining_bytes"])
            if len(found) >= limit:
                break
    has_more = len(found) > limit or page["cursor"] is not None
    found, whole_since_ms = found[:limit][::-1], page["whole_since_ms"]
    if as_json:
        output.show_json({"items": found, "more": has_more, "whole_since_ms": whole_since_ms})
    else:
        _show(key, found, has_more, whole_since_ms)
    if not found:
        sys.exit(Exit.FAILED)


def _show(key: str, found: list[Item], has_more: bool, whole_since_ms: int | None) -> None:
    for number, message in enumerate(found):
        if number:
            output.say()
        output.show_facts(_facts(message))
    if not found:
        output.remark(f"No message that you may read has the id or key {key!r}. One that no queue took is not stored.")
    if has_more:
        output.remark("There may be older ones: raise --limit.")
    elif whole_since_ms is not None:
        output.remark(f"Settled messages from before {wording.moment(whole_since_ms)} may have left the log.")


def _facts(message: Item) -> list[tuple[str, str]]:
    when = f"{wording.moment(message['stored_ms'])}, " if message["stored_ms"] is not None else ""
    facts = [
        ("Message", f"{id_of(message) or '(no id)'}, found by its {message['matched'].replace('_', ' ')}"),
        ("Stored", f"{when}at position {message['position']}, from {message['protocol']}"),
    ]
    if message["error"] is None:
        exchange = f"exchange {message['exchange']!r}" if message["exchange"] else "the default exchange"
        facts.append(("Sent to", f"{exchange}, with the key {message['routing_key']!r}"))
    facts.append(("Body", body_of(message)))
    if death := message["death"]:
        facts.append(("Died", f"in {title_of(death['kind'], death['name'])}: {death['reason']}"))
    for place in message["places"]:
        facts.append(("Now", _describe(place)))
        facts += [("", f"  group {group['name']!r}: {_state(group)}") for group in place["groups"]]
    return facts


def _describe(place: Item) -> str:
    if place["kind"] == "deleted":
        return "gone, with its queue or topic"
    kind = "a transaction for topic" if place["kind"] == "transaction" else place["kind"]
    where = title_of(kind, place["name"], place["vhost"])
    if place["due_ms"] is not None:
        state = {"delayed": "delayed until", "cancelled": "cancelled, and was due"}.get(place["state"], "released at")
        return f"{state} {wording.moment(place['due_ms'])}, for {where}"
    if place["partition"] is not None and place["offset"] is not None:
        where += f", partition {place['partition']}, offset {place['offset']}"
    return f"{_state(place)}: {where}"


def _state(place: Item) -> str:
    return str(place["state"]).replace("dead_", "dead-").replace("_", " ")
