"""`qmesh queue`."""

import json
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import click

from qmesh.admin.wording import counted, json_or_text
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.exits import Failure
from qmesh.cli.location import with_api
from qmesh.cli.parameters import match_option, pair, title_of, vhost_option
from qmesh.cli.prompts import confirm, json_option, yes_option


def _kind(queue: Mapping[str, Any]) -> str:
    flags = [flag for flag in ("durable", "exclusive", "auto_delete") if queue[flag]]
    return ", ".join(flags if queue["type"] == "classic" else [*flags, queue["type"]])


_COLUMNS: output.Columns = {
    "Queue": itemgetter("name"),
    "Vhost": itemgetter("vhost"),
    "Waiting": itemgetter("messages_ready"),
    "In flight": itemgetter("messages_unacknowledged"),
    "Consumers": itemgetter("consumers"),
    "Policy": lambda queue: ", ".join(filter(None, map(queue.get, ("policy", "operator_policy")))),
    "Kind": _kind,
}


@click.group()
def queue() -> None:
    """List, create, purge and delete AMQP queues."""


@queue.command("list")
@click.option("--vhost", metavar="NAME", help="Only those in this virtual host.")
@match_option
@json_option
@with_api
def list_(api: Api, vhost: str | None, match: str | None, as_json: bool) -> None:
    """List queues, with their messages and consumers."""
    queues = api.numbered_pages(path("queues") if vhost is None else path("queues", vhost), name=match)
    output.show_list(as_json, queues, _COLUMNS, "No queues.")


@queue.command()
@click.argument("name")
@vhost_option
@click.option("--transient", is_flag=True, help="Drop it and its messages at the next start.")
@click.option(
    "--argument", "arguments", type=pair, multiple=True, metavar="NAME=VALUE", help="Such as x-message-ttl=60000."
)
@json_option
@with_api
def create(api: Api, name: str, vhost: str, transient: bool, arguments: list[tuple[str, str]], as_json: bool) -> None:
    """Create a durable queue, unless the same one exists.

    An argument's value is read as JSON if it can be, and is otherwise text.
    """
    definition = {"durable": not transient, "arguments": {key: json_or_text(value) for key, value in arguments}}
    api.call("PUT", path("queues", vhost, name), definition)
    output.report(as_json, {"name": name, "vhost": vhost}, f"The {title_of('queue', name, vhost)} is ready.")


@queue.command()
@click.argument("name")
@vhost_option
@yes_option
@json_option
@with_api
def purge(api: Api, name: str, vhost: str, yes: bool, as_json: bool) -> None:
    """Drop the messages that wait in a queue. Those in flight stay."""
    title, waiting = title_of("queue", name, vhost), api.get(path("queues", vhost, name))["messages_ready"]
    confirm(yes, f"drop {counted(waiting, 'waiting message')} from the {title}")
    api.call("DELETE", path("queues", vhost, name, "contents"))
    output.report(as_json, {"name": name, "vhost": vhost}, f"Purged the {title}.")


@queue.command()
@click.argument("name")
@vhost_option
@click.option("--if-empty", is_flag=True, help="Fail if it holds messages.")
@click.option("--if-unused", is_flag=True, help="Fail if it has consumers.")
@yes_option
@json_option
@with_api
def delete(api: Api, name: str, vhost: str, if_empty: bool, if_unused: bool, yes: bool, as_json: bool) -> None:
    """Delete a queue with its messages and bindings."""
    title, held = title_of("queue", name, vhost), api.get(path("queues", vhost, name))["messages"]
    if if_empty and held:  # The broker would refuse too, but only after the question.
        raise Failure(f"the {title} is not empty: it holds {counted(held, 'message')}, waiting or in flight")
    confirm(yes, f"delete the {title} and its {counted(held, 'message')}")
    conditions = {"if-empty": json.dumps(if_empty), "if-unused": json.dumps(if_unused)}
    api.call("DELETE", path("queues", vhost, name), **conditions)
    output.report(as_json, {"name": name, "vhost": vhost}, f"Deleted the {title}.")
