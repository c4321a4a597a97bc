"""`qmesh cluster`."""

import time
from pathlib import Path
from typing import Any

import click

from qmesh.admin import wording
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.flags import ServerCommand, options_from
from qmesh.cli.location import with_api
from qmesh.cli.parameters import check_data_folder
from qmesh.cli.prompts import confirm, json_option, yes_option
from qmesh.plugin import Role, StartupError

SWITCHOVER_SECONDS_MAX = 30.0
_POLL_SECONDS = 0.1


@click.group()
def cluster() -> None:
    """Look after a replica set. Any member's URL will do."""


@cluster.command()
@json_option
@with_api
def status(api: Api, as_json: bool) -> None:
    """Show each member's role and lag. Exits with 1 if publishers are stopped, or a member has a problem."""
    found = api.get(path("cluster"))
    if as_json:
        output.show_json(found)
    else:
        columns: output.Columns = {
            "Node": lambda member: member["node"],
            "Role": lambda member: member["role"],
            "In sync": lambda member: "yes" if member["in_sync"] else "no",
            "Lag": lambda member: None if member["lag_bytes"] is None else wording.size(member["lag_bytes"]),
            "Version": lambda member: member["version"],
        }
        output.show_list(False, found["members"], columns, "The set has no members.")
        output.say(f"Epoch {found['epoch']}. An acknowledgement needs {found['copies_min']} copies.")
    if found["problems"]:
        raise Failure("; ".join(found["problems"]))


@cluster.command()
@click.argument("node", required=False)
@json_option
@with_api
def switchover(api: Api, node: str | None, as_json: bool) -> None:
    """Hand the lead to NODE, or to any follower that is in sync, and wait until it serves."""
    successor = api.call("POST", path("cluster", "switchover", *[node] * (node is not None)))["leader"]
    former, deadline = api.location, time.monotonic() + SWITCHOVER_SECONDS_MAX
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        try:
            leader = Api(former).get(path("cluster"))["node"]
        except Failure:
            continue
        if leader == successor:
            return output.report(as_json, {"leader": leader}, f"Node {leader} leads.")
    raise Failure(f"node {successor} has not taken over: see `qmesh cluster status` and its log", Exit.PARTLY_DONE)


@cluster.command()
@click.argument("node")
@json_option
@with_api
def remove(api: Api, node: str, as_json: bool) -> None:
    """Forget a member that has been stopped for good."""
    api.call("DELETE", path("cluster", "members", node))
    output.report(as_json, {"removed": node}, f"Removed node {node}.")


@cluster.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@yes_option
def detach(folder: Path, yes: bool) -> None:
    """Turn the data folder of a stopped member into that of a single broker, for good.

    If the member was not in sync, what was acknowledged since is not in it.
    """
    from qmesh.broker import FileDisk, StoreError
    from qmesh.replication.detach import detach

    check_data_folder(folder)
    confirm(yes, f"take {folder} out of its replica set for good")
    try:
        detach(FileDisk(folder))
    except (StoreError, OSError) as error:
        raise Failure(str(error)) from error
    output.say(f"{folder} now starts as a single broker, without --etcd.")


@cluster.command(cls=ServerCommand, role=Role.ALL_IN_ONE)
def reset(**flags: Any) -> None:
    """Have etcd forget a set whose members are all stopped, so that a detached folder can found it anew.

    It takes the settings of `qmesh serve`.
    """
    from qmesh.replication.detach import reset
    from qmesh.replication.interfaces import CoordinatorError
    from qmesh.service.member import etcd_settings

    if not (options := options_from(Role.ALL_IN_ONE, **flags)).etcd:
        raise Failure("name the set with a member's own settings, --etcd among them", Exit.MISUSED)
    try:
        existed = reset(etcd_settings(options))
    except (CoordinatorError, StartupError) as error:
        raise Failure(str(error)) from error
    output.say(f"etcd {'has forgotten' if existed else 'knew nothing of'} {options.name} of {options.cluster}.")
