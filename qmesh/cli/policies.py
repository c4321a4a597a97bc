"""`qmesh policy`."""

import json
from operator import itemgetter

import click

from qmesh.admin.wording import json_or_text
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.location import with_api
from qmesh.cli.parameters import match_option, pair, title_of, vhost_option
from qmesh.cli.prompts import confirm, json_option, yes_option

_COLUMNS: output.Columns = {
    "Policy": itemgetter("name"),
    "Vhost": itemgetter("vhost"),
    "Pattern": itemgetter("pattern"),
    "Applies to": itemgetter("apply-to"),
    "Priority": itemgetter("priority"),
    "Definition": lambda policy: " ".join(f"{key}={json.dumps(value)}" for key, value in policy["definition"].items()),
}
_NAME_KEYS = ("alternate-exchange", "dead-letter-exchange", "dead-letter-routing-key")  # text, even if all digits

_operator_option = click.option("--operator", is_flag=True, help="Operator policies, which cap the others.")


@click.group()
def policy() -> None:
    """Give limits and dead-lettering to the queues and exchanges whose names match a pattern."""


@policy.command("list")
@click.option("--vhost", metavar="NAME", help="Only those in this virtual host.")
@_operator_option
@match_option
@json_option
@with_api
def list_(api: Api, vhost: str | None, operator: bool, match: str | None, as_json: bool) -> None:
    """List policies. `qmesh queue list` shows which one each queue follows."""
    policies = api.numbered_pages(_path(operator) if vhost is None else _path(operator, vhost), name=match)
    output.show_list(as_json, policies, _COLUMNS, "No operator policies." if operator else "No policies.")


@policy.command("set")
@click.argument("name")
@click.argument("pattern")
@click.argument("keys", type=pair, nargs=-1, required=True, metavar="KEY=VALUE...")
@vhost_option
@click.option("--priority", type=int, default=0, metavar="N", help="Of the policies that match, the highest applies.")
@click.option(
    "--apply-to",
    type=click.Choice(["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"]),
    default="all",
    show_default=True,
    help="What it is for.",
)
@_operator_option
@json_option
@with_api
def set_(
    api: Api,
    name: str,
    pattern: str,
    keys: list[tuple[str, str]],
    vhost: str,
    priority: int,
    apply_to: str,
    operator: bool,
    as_json: bool,
) -> None:
    """Add or replace a policy. It applies at once, also to the messages that already wait.

    PATTERN is a regular expression over names. A key is an argument without its x-, such as max-length=1000 or
    dead-letter-exchange=dead.
    """
    definition = {key: value if key in _NAME_KEYS else json_or_text(value) for key, value in keys}
    body = {"pattern": pattern, "definition": definition, "priority": priority, "apply-to": apply_to}
    api.call("PUT", _path(operator, vhost, name), body)
    output.report(as_json, {"name": name, "vhost": vhost, **body}, f"The {_title(operator, name, vhost)} is in effect.")


@policy.command()
@click.argument("name")
@vhost_option
@_operator_option
@yes_option
@json_option
@with_api
def delete(api: Api, name: str, vhost: str, operator: bool, yes: bool, as_json: bool) -> None:
    """Delete a policy. Its queues and exchanges then follow the next one that matches, if any does."""
    keys = ", ".join(api.get(_path(operator, vhost, name))["definition"])
    confirm(yes, f"delete the {_title(operator, name, vhost)}, which sets {keys}")
    api.call("DELETE", _path(operator, vhost, name))
    output.report(as_json, {"name": name, "vhost": vhost}, f"Deleted the {_title(operator, name, vhost)}.")


def _path(operator: bool, *names: str) -> str:
    return path("operator-policies" if operator else "policies", *names)


def _title(operator: bool, name: str, vhost: str) -> str:
    return title_of("operator policy" if operator else "policy", name, vhost)
