"""`qmesh topic` and `qmesh group`."""

import time
from datetime import datetime
from operator import itemgetter

import click

from qmesh.admin import wording
from qmesh.admin.wording import counted
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.location import with_api
from qmesh.cli.parameters import byte_count, match_option, milliseconds
from qmesh.cli.prompts import confirm, json_option, yes_option

_TOPIC_COLUMNS: output.Columns = {
    "Topic": itemgetter("name"),
    "Partitions": itemgetter("partitions"),
    "Messages": itemgetter("messages"),
    "Size": lambda topic: wording.size(topic["bytes"]),
    "Groups": itemgetter("groups"),
    "Lag": itemgetter("lag"),
}
_GROUP_COLUMNS: output.Columns = {
    "Group": itemgetter("name"),
    "Members": itemgetter("members"),
    "Lag": itemgetter("lag"),
    "Dead letters": itemgetter("dead_letters"),
    "Handler": lambda group: group["handler"] or "",
    "Lag by topic": lambda group: ", ".join(f"{each['topic']} {each['lag']:,}" for each in group["topics"]),
}
_RESET_COLUMNS: output.Columns = {
    "Partition": itemgetter("partition"),
    "Offset before": itemgetter("before"),
    "Offset now": itemgetter("after"),
}


@click.group()
def topic() -> None:
    """List, create, purge and delete topics."""


@topic.command("list")
@match_option
@json_option
@with_api
def list_topics(api: Api, match: str | None, as_json: bool) -> None:
    """List topics, each with the lag of its slowest group."""
    output.show_list(as_json, api.items(path("topics"), name=match), _TOPIC_COLUMNS, "No topics.")


@topic.command()
@click.argument("name")
@click.option("--partitions", type=int, metavar="N", help="What RocketMQ calls its queues.  [default: 4]")
@click.option("--max-age", type=milliseconds, metavar="DURATION", help="Drop older messages, even unread ones.")
@click.option("--max-size", type=byte_count, metavar="SIZE", help="Drop the oldest beyond this, even unread ones.")
@yes_option
@json_option
@with_api
def create(
    api: Api, name: str, partitions: int | None, max_age: int | None, max_size: int | None, yes: bool, as_json: bool
) -> None:
    """Create a topic, or change what is given of one that exists. It asks before it tightens a limit on messages."""
    fields = {"partitions": partitions, "age_ms_max": max_age, "bytes_max": max_size}
    given = {key: value for key, value in fields.items() if value is not None}
    if limits := given.keys() - {"partitions"}:
        old = next((each for each in api.items(path("topics"), name=name) if each["name"] == name), None)
        if old and old["messages"] and any(old[key] is None or given[key] < old[key] for key in limits):
            confirm(
                yes, f"limit the topic {name!r}, and drop any of its {counted(old['messages'], 'message')} past that"
            )
    api.call("PUT", path("topics", name), given)
    output.report(as_json, {"name": name}, f"The topic {name!r} is ready.")


@topic.command()
@click.argument("name")
@yes_option
@json_option
@with_api
def purge(api: Api, name: str, yes: bool, as_json: bool) -> None:
    """Drop all of a topic's messages, read or not. Delayed ones and retries stay."""
    confirm(yes, f"drop {_held_by(api, name)} from the topic {name!r}")
    purged = api.call("DELETE", path("topics", name, "contents"))["purged"]
    text = f"Dropped {counted(purged, 'message')} from the topic {name!r}."
    output.report(as_json, {"name": name, "purged": purged}, text)


@topic.command()
@click.argument("name")
@yes_option
@json_option
@with_api
def delete(api: Api, name: str, yes: bool, as_json: bool) -> None:
    """Delete a topic with its messages and its groups' offsets."""
    confirm(yes, f"delete the topic {name!r} and its {_held_by(api, name)}")
    api.call("DELETE", path("topics", name))
    output.report(as_json, {"name": name}, f"Deleted the topic {name!r}.")


def _held_by(api: Api, name: str) -> str:
    return counted(api.get(path("topics", name))["messages"], "message")


@click.group()
def group() -> None:
    """Show consumer groups' lag, and reset their offsets."""


@group.command("list")
@match_option
@json_option
@with_api
def list_groups(api: Api, match: str | None, as_json: bool) -> None:
    """List consumer groups, with the messages that each has yet to finish."""
    output.show_list(as_json, api.items(path("groups"), name=match), _GROUP_COLUMNS, "No consumer groups.")


def _point_in_time(text: str) -> str | int:
    if text in ("earliest", "latest"):
        return text
    try:
        if "-" in text:
            return round(datetime.fromisoformat(text).timestamp() * 1000)
        return round(time.time() * 1000) - milliseconds(text)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not earliest, latest, a time like 2030-01-31T09:00, or an age like 2h") from None


@group.command()
@click.argument("name")
@click.argument("topic")
@click.option(
    "--to",
    type=_point_in_time,
    required=True,
    metavar="WHEN",
    help="earliest, latest, a time such as 2030-01-31T09:00 (local unless it has an offset), or an age such as 2h.",
)
@yes_option
@json_option
@with_api
def reset(api: Api, name: str, topic: str, to: str | int, yes: bool, as_json: bool) -> None:
    """Make a group read a topic again, or skip ahead. Its members may stay running."""
    place = wording.moment(to) if isinstance(to, int) else f"its {to} offsets"
    lags = {each["topic"]: each["lag"] for each in api.get(path("groups", name))["topics"]}
    standing = f"where it is {counted(lags[topic], 'message')} behind" if topic in lags else "which it has never read"
    confirm(yes, f"move the group {name!r} in the topic {topic!r}, {standing}, to {place}")
    result = api.call("POST", path("groups", name, "reset"), {"topic": topic, "to": to})
    if as_json:
        output.show_json(result)
    else:
        output.show_list(False, result["offsets"], _RESET_COLUMNS, "The topic has no partitions.")
