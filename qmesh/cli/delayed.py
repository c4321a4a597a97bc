"""`qmesh delayed`."""

import itertools

import click

from qmesh.admin import wording
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.location import with_api
from qmesh.cli.messages import body_bytes_option, body_limit, body_of
from qmesh.cli.parameters import limit_option, title_of
from qmesh.cli.prompts import confirm, json_option, yes_option

_DELAYED_COLUMNS: output.Columns = {
    "Position": lambda message: str(message["position"]),
    "Due": lambda message: wording.moment(message["due_ms"]),
    "To": lambda message: title_of(**message["destination"]),
    "Key": lambda message: message.get("routing_key"),
    "Body": body_of,
}


@click.group()
def delayed() -> None:
    """List and cancel delayed messages, RocketMQ's retries among them."""


@delayed.command("list")
@limit_option
@body_bytes_option
@json_option
@with_api
def list_delayed(api: Api, limit: int | None, body_bytes: int | None, as_json: bool) -> None:
    """List delayed messages, the soonest first."""
    items = api.items(path("delayed"), body_bytes=body_limit(body_bytes, as_json))
    output.show_list(as_json, itertools.islice(items, limit), _DELAYED_COLUMNS, "No delayed messages.")


@delayed.command()
@click.argument("position", type=click.IntRange(0))
@yes_option
@json_option
@with_api
def cancel(api: Api, position: int, yes: bool, as_json: bool) -> None:
    """Drop a delayed message, by the position that `qmesh delayed list` shows."""
    confirm(yes, f"drop the delayed message at position {position}")
    api.call("DELETE", path("delayed", position))
    output.report(as_json, {"position": position}, f"Cancelled the delayed message at position {position}.")
