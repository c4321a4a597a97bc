"""`qmesh dead`."""

import itertools
import sys
from collections.abc import Iterator
from operator import itemgetter

import click

from qmesh.admin import wording
from qmesh.admin.wording import counted
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import with_api
from qmesh.cli.messages import body_bytes_option, body_limit, body_of
from qmesh.cli.output import Item
from qmesh.cli.parameters import limit_option, path_of, place_arguments, title_of
from qmesh.cli.prompts import confirm, json_option, yes_option

_KINDS = ("queue", "topic", "group", "handler")
_REASONS_MAX = 100
_PLACE_COLUMNS: output.Columns = {
    "Kind": itemgetter("kind"),
    "Name": lambda place: f"{place['name']} (bus {place['bus']})" if "bus" in place else place["name"],
    "Vhost": itemgetter("vhost"),
    "Messages": lambda place: f"about {place['messages']:,}" if place.get("estimated") else place["messages"],
}
_LETTER_COLUMNS: output.Columns = {
    "Position": lambda letter: str(letter["position"]),
    "Died": lambda letter: wording.moment(letter["death"]["time_ms"] or letter["stored_ms"]),
    "In": lambda letter: f"{letter['death']['kind']} {letter['death']['name']}",
    "Reason": lambda letter: letter["death"]["reason"],
    "Body": body_of,
}

bus_option = click.option("--bus", metavar="NAME", help="The handler's event bus, if several have one of that name.")


@click.group()
def dead() -> None:
    """List and replay dead letters.

    They lie in a queue, in a topic, or in the %DLQ% topic of a consumer group, which `group NAME` stands for.
    `handler NAME` stands for those of an event bus's handler.
    """


@dead.command("list")
@place_arguments(*_KINDS, required=False)
@bus_option
@limit_option
@body_bytes_option
@json_option
@with_api
def list_dead(
    api: Api,
    kind: str | None,
    name: str | None,
    vhost: str,
    bus: str | None,
    limit: int | None,
    body_bytes: int | None,
    as_json: bool,
) -> None:
    """List the places that hold dead letters, or the letters in one."""
    if kind is None:
        items, columns = api.items(path("dead-letters")), _PLACE_COLUMNS
    elif name is None:
        raise click.UsageError(f"Give the name of the {kind}.")
    else:
        items = api.items(_letters_path(api, kind, name, vhost, bus), body_bytes=body_limit(body_bytes, as_json))
        columns = _LETTER_COLUMNS
    output.show_list(as_json, itertools.islice(items, limit), columns, "No dead letters.")


@dead.command()
@place_arguments(*_KINDS)
@bus_option
@click.option("--position", type=int, metavar="N", help="The one letter, as `qmesh dead list` shows it.")
@click.option("--all", "every", is_flag=True, help="Every letter that is there now.")
@yes_option
@json_option
@with_api
def replay(
    api: Api,
    kind: str,
    name: str,
    vhost: str,
    bus: str | None,
    position: int | None,
    every: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Send dead letters back to the queue, group or handler in which they died.

    Those that cannot go back stay where they are, and it exits with 5, or with 1 if none went.
    """
    if every == (position is not None):
        raise click.UsageError("Give either --position or --all.")
    route = f"{_letters_path(api, kind, name, vhost, bus)}/replay"
    if every:
        confirm(yes, f"replay every dead letter of the {title_of(kind, name, vhost)}")
    request = {"all": True} if every else {"position": position}
    replayed, skipped, reasons = 0, 0, list[str]()
    with output.progress("Replaying", None) as advance:
        for result in _replays(api, route, request):
            replayed, skipped = replayed + result["replayed"], skipped + result["skipped"]
            reasons = list(dict.fromkeys(reasons + result["reasons"]))[:_REASONS_MAX]
            advance(result["replayed"] + result["skipped"])
    text = f"Replayed {counted(replayed, 'dead letter')}" + (f", and left {skipped:,}:" if skipped else ".")
    output.report(as_json, {"replayed": replayed, "skipped": skipped, "reasons": reasons}, text)
    for reason in () if as_json else reasons:
        output.say(f"  {reason}")
    if skipped:
        sys.exit(Exit.PARTLY_DONE if replayed else Exit.FAILED)


def _replays(api: Api, route: str, request: Item) -> Iterator[Item]:
    yield (result := api.call("POST", route, request))
    replayed = 0
    while result["cursor"] is not None:
        replayed += result["replayed"]
        try:
            result = api.call("POST", route, {**request, "cursor": result["cursor"]})
        except Failure as error:
            status = Exit.PARTLY_DONE if replayed else error.status
            raise Failure(f"stopped after replaying {counted(replayed, 'dead letter')}: {error}", status) from None
        yield result


def _letters_path(api: Api, kind: str, name: str, vhost: str, bus: str | None) -> str:
    from qmesh.topic_names import dead_letter_topic

    if kind == "handler":
        return path("handlers", bus or _bus_of(api, name), name, "dead-letters")
    if kind == "group":
        for each in api.items(path("handlers")):
            if name in each["groups"]:
                raise click.UsageError(f"That group serves an event bus: say `handler {each['name']}` instead.")
        kind, name = "topic", dead_letter_topic(name)
    return path_of(kind, name, vhost, "dead-letters")


def _bus_of(api: Api, handler: str) -> str:
    buses: list[str] = [each["bus"] for each in api.items(path("handlers"), name=handler) if each["name"] == handler]
    if not buses:
        raise Failure(f"no event bus has a handler {handler!r}: `qmesh handler list` shows the names")
    if len(buses) > 1:
        raise click.UsageError(f"The buses {', '.join(buses)} each have that handler: choose one with --bus.")
    return buses[0]
