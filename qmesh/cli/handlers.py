"""`qmesh handler`."""

from operator import itemgetter

import click

from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.location import with_api
from qmesh.cli.parameters import match_option
from qmesh.cli.prompts import json_option

_COLUMNS: output.Columns = {
    "Bus": itemgetter("bus"),
    "Name": itemgetter("name"),
    "Lag": itemgetter("lag"),
    "Dead letters": itemgetter("dead_letters"),
    "Event types": lambda each: ", ".join(each["types"]),
}


@click.group()
def handler() -> None:
    """Watch the handlers of event buses."""


@handler.command("list")
@match_option
@json_option
@with_api
def list_handlers(api: Api, match: str | None, as_json: bool) -> None:
    """List the handlers, with their lag and dead letters."""
    output.show_list(as_json, api.items(path("handlers"), name=match), _COLUMNS, "No handlers.")
