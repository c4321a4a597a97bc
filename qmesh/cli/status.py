"""`qmesh status`."""

import sys
from collections.abc import Iterator
from datetime import timedelta

import click

from qmesh.admin.wording import counted, size
from qmesh.cli import output
from qmesh.cli.api import Api, Unauthorized, path
from qmesh.cli.exits import Exit
from qmesh.cli.location import with_api
from qmesh.cli.output import Item
from qmesh.cli.prompts import json_option


@click.command()
@json_option
@with_api
def status(api: Api, as_json: bool) -> None:
    """Show what a broker holds, and whether it is well. Exits with 1 if it has stopped its publishers.

    The counts cover what the user may see. Memory and disk need the monitoring tag.
    """
    overview, node = api.get(path("overview")), _node(api)
    if as_json:
        output.show_json({**overview, "resources": node})
    else:
        output.show_facts(_facts(api, overview, node))
    if overview["blocked"]:
        sys.exit(Exit.FAILED)


def _node(api: Api) -> Item | None:
    try:
        node: Item = api.get(path("nodes"))[0]
    except Unauthorized:
        return None
    return node


def _facts(api: Api, overview: Item, node: Item | None) -> Iterator[tuple[str, str]]:
    objects, queued, traffic = overview["object_totals"], overview["queue_totals"], overview["message_stats"]
    product, uptime = overview["product_version"], timedelta(seconds=overview["uptime"] // 1000)
    yield "Broker", f"{overview['node']} at {api.location}, version {product}, up {uptime}"
    yield "State", f"publishers are stopped: {overview['blocked']}" if overview["blocked"] else "running"
    ports = dict.fromkeys(f"{each['protocol']} {each['port']}" for each in overview["listeners"])
    yield "Listeners", ", ".join(ports)
    yield "Clients", f"{counted(objects['connections'], 'connection')}, {counted(objects['consumers'], 'consumer')}"
    held = f"{counted(queued['messages_ready'], 'message')} waiting and {queued['messages_unacknowledged']:,} in flight"
    yield "Queues", f"{objects['queues']:,}, with {held}"
    yield "Topics", f"{objects['topics']:,}"
    yield "Traffic", f"{traffic['publish']:,} published and {traffic['deliver_get']:,} delivered since the start"
    if node is not None and "replica_set" in node:
        yield "Replicas", "; ".join(map(_describe_member, node["replica_set"]["members"]))
    if node is not None:
        yield "Memory", "unknown" if node["mem_used"] is None else size(node["mem_used"])
        yield "Disk", f"{size(node['disk_free'])} free, and publishers stop at {size(node['disk_free_limit'])}"


def _describe_member(member: Item) -> str:
    if member["role"] != "follower":
        return f"{member['node']} {'leads' if member['role'] == 'leader' else 'is down'}"
    lag = "not linked" if member["lag_bytes"] is None else f"{size(member['lag_bytes'])} behind"
    return f"{member['node']} follows, {'in sync' if member['in_sync'] else 'not in sync'}, {lag}"
