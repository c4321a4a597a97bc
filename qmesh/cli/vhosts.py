"""`qmesh vhost`."""

from operator import itemgetter

import click

from qmesh.admin.wording import counted
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.limits import change_limits, given_limits, limit_options, limits_text
from qmesh.cli.location import with_api
from qmesh.cli.prompts import confirm, json_option, yes_option

_COLUMNS: output.Columns = {
    "Vhost": itemgetter("name"),
    "Messages": itemgetter("messages"),
    "Queue type": itemgetter("default_queue_type"),
    "Limits": limits_text,
    "Tags": lambda host: ", ".join(host["tags"]),
    "Description": itemgetter("description"),
}


@click.group()
def vhost() -> None:
    """List, set up and delete virtual hosts, which keep applications' queues and exchanges apart."""


@vhost.command("list")
@json_option
@with_api
def list_(api: Api, as_json: bool) -> None:
    """List virtual hosts, with their settings and limits."""
    limits = {each["vhost"]: each["value"] for each in api.numbered_pages(path("vhost-limits"))}
    hosts = ({**host, "limits": limits.get(host["name"], {})} for host in api.numbered_pages(path("vhosts")))
    output.show_list(as_json, hosts, _COLUMNS, "No virtual hosts.")


@vhost.command("set")
@click.argument("name")
@click.option("--description", metavar="TEXT", help="What it is for.")
@click.option("--tags", metavar="TAG,...", help="Words to find it by.")
@click.option("--default-queue-type", metavar="TYPE", help="For new durable queues that name none, such as quorum.")
@click.option("--protect/--no-protect", default=None, help="Whether to refuse its deletion.")
@limit_options("connections", "queues")
@json_option
@with_api
def set_(
    api: Api,
    name: str,
    description: str | None,
    tags: str | None,
    default_queue_type: str | None,
    protect: bool | None,
    as_json: bool,
    **limits: int | None,
) -> None:
    """Create a virtual host, or change one. What is not given stays as it is."""
    metadata = {"description": description, "tags": tags, "default_queue_type": default_queue_type}
    api.call("PUT", path("vhosts", name), metadata | {"protected_from_deletion": protect})
    change_limits(api, "vhost", name, given_limits(limits))
    output.report(as_json, {"name": name}, f"The vhost {name!r} is ready.")


@vhost.command()
@click.argument("name")
@yes_option
@json_option
@with_api
def delete(api: Api, name: str, yes: bool, as_json: bool) -> None:
    """Delete a virtual host with all that it holds, and close its connections."""
    held = api.get(path("vhosts", name))["messages"]
    confirm(yes, f"delete the vhost {name!r} with its queues, its policies and its {counted(held, 'message')}")
    api.call("DELETE", path("vhosts", name))
    output.report(as_json, {"name": name}, f"Deleted the vhost {name!r}.")
