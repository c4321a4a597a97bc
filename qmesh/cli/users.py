"""`qmesh user`."""

import functools
import secrets
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from qmesh.cli import output
from qmesh.cli.accounts import Accounts, ApiAccounts
from qmesh.cli.api import Api
from qmesh.cli.exits import Failure
from qmesh.cli.limits import given_limits, limit_options, limits_text
from qmesh.cli.location import HTTP, Command, Location, ca_option, url_option
from qmesh.cli.output import Item
from qmesh.cli.parameters import vhost_option
from qmesh.cli.prompts import confirm, json_option, new_secret, yes_option

NEW_PASSWORD_VARIABLE = "QMESH_SET_PASSWORD"
NEW_KEY_VARIABLE = "QMESH_SET_KEY"

_ADMINISTRATOR = "administrator"
_SECRETS = {"has_password": "password", "has_secret_key": "key"}
_data_option = click.option(
    "--data",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Work on the data folder of a stopped broker, with no login.",
)


@click.group()
@_data_option
def user(data: Path | None) -> None:
    """Manage users and their permissions. It needs an administrator, or --data.

    A new password or key is typed at a prompt, or else is the first line of stdin. QMESH_SET_PASSWORD and QMESH_SET_KEY
    win over both.
    """


def _with_accounts(command: Command) -> Command:
    @functools.wraps(command)
    def run(url: str, ca: str | None, data: Path | None, **arguments: Any) -> Any:
        context = click.get_current_context()
        if (data := data or cast(click.Context, context.parent).params["data"]) is None:
            return command(ApiAccounts(Api(Location.given(url, ca, HTTP))), **arguments)
        if context.get_parameter_source("url") is ParameterSource.COMMANDLINE:
            raise click.UsageError("Give --url or --data, not both.")

        from qmesh.cli.folder_accounts import accounts_in

        with accounts_in(data) as accounts:
            return command(accounts, **arguments)

    return json_option(_data_option(url_option(ca_option(run))))


@user.command("list")
@_with_accounts
def list_(accounts: Accounts, as_json: bool) -> None:
    """List users, with their tags, permissions and limits."""
    columns: output.Columns = {
        "User": itemgetter("name"),
        "Tags": lambda user: ", ".join(user["tags"]),
        "Has": lambda user: ", ".join(secret for field, secret in _SECRETS.items() if user[field]),
        "Permissions": _permissions,
        "Limits": limits_text,
    }
    output.show_list(as_json, accounts.everyone(), columns, "No users but the built-in guest.")


def _permissions(user: Item) -> str:
    if _ADMINISTRATOR in user["tags"]:
        return "all"
    return "; ".join(f"{vhost}: {_patterns(each)}" for vhost, each in user["permissions"].items()) or "none"


def _patterns(patterns: dict[str, str]) -> str:
    return ", ".join(f"{right} '{pattern}'" for right, pattern in patterns.items() if pattern) or "connect only"


@user.command()
@click.argument("name")
@click.option("--administrator", is_flag=True, help="May do everything. The first one ends guest's access.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Such as monitoring.")
@click.option("--no-password", is_flag=True, help="For one who has only a secret key or a client certificate.")
@_with_accounts
def add(accounts: Accounts, name: str, administrator: bool, tags: list[str], no_password: bool, as_json: bool) -> None:
    """Add a user, who has no permissions yet."""
    everyone = accounts.everyone()
    if any(each["name"] == name for each in everyone):
        raise Failure(f"there is a user {name!r} already: `qmesh user passwd` changes its password")
    tags = [*tags, *[_ADMINISTRATOR] * administrator]
    is_first = _is_first_administrator(everyone, tags, has_password=not no_password)
    accounts.put(name, tags=tags, **{} if no_password else {"password": _new_password(name)})
    hint = "" if _ADMINISTRATOR in tags else " `qmesh user permit` lets it into a virtual host."
    output.report(as_json, {"name": name, "first_administrator": is_first}, f"Added the user {name!r}.{hint}")
    if is_first:
        _tell_that_guest_has_ended(name)


@user.command()
@click.argument("name")
@click.option("--add", "added", metavar="TAG", multiple=True, help="Such as administrator or monitoring.")
@click.option("--remove", "removed", metavar="TAG", multiple=True, help="One that the user has.")
@_with_accounts
def tag(accounts: Accounts, name: str, added: list[str], removed: list[str], as_json: bool) -> None:
    """Change a user's tags, and so make or unmake an administrator. Its other tags stay."""
    if not (added or removed):
        raise click.UsageError("Give --add or --remove.")
    found = _find(accounts, name)
    if absent := set(removed) - set(found["tags"]):
        raise Failure(f"{name!r} has no tag {min(absent)!r}: `qmesh user list` shows what it has")
    tags = list(dict.fromkeys([*(each for each in found["tags"] if each not in removed), *added]))
    is_first = _is_first_administrator(accounts.everyone(), tags, found["has_password"])
    accounts.put(name, tags=tags)
    result = {"name": name, "tags": tags, "first_administrator": is_first}
    output.report(as_json, result, f"The tags of {name!r} are now: {', '.join(tags) or 'none'}.")
    if is_first:
        _tell_that_guest_has_ended(name)


def _is_first_administrator(everyone: list[Item], tags: list[str], has_password: bool) -> bool:
    is_first = _ADMINISTRATOR in tags and not any(_ADMINISTRATOR in each["tags"] for each in everyone)
    if is_first and not has_password:
        raise click.UsageError("The first administrator needs a password, as nobody else could manage the broker.")
    return is_first


def _tell_that_guest_has_ended(name: str) -> None:
    output.remark("That is the first administrator, so guest and unsigned RocketMQ requests have stopped working,")
    output.remark(f"unless the broker has allow_anonymous. From now on, give --url http://{name}@HOST:PORT.")


@user.command()
@click.argument("name")
@_with_accounts
def passwd(accounts: Accounts, name: str, as_json: bool) -> None:
    """Change a user's password."""
    _find(accounts, name)
    accounts.put(name, password=_new_password(name))
    output.report(as_json, {"name": name}, f"Changed the password of {name!r}.")


@user.command()
@click.argument("name")
@click.option("--generate", is_flag=True, help="Make a random one, and print it this once.")
@click.option("--remove", is_flag=True, help="Take it away.")
@_with_accounts
def key(accounts: Accounts, name: str, generate: bool, remove: bool, as_json: bool) -> None:
    """Set the secret key with which a user signs RocketMQ requests. The access key is the user's name."""
    if generate and remove:
        raise click.UsageError("Give --generate or --remove, not both.")
    _find(accounts, name)
    if generate:
        accounts.put(name, secret_key=(secret := secrets.token_hex(20)))
        output.report(as_json, {"name": name, "secret_key": secret}, secret)
    else:
        accounts.put(name, secret_key="" if remove else new_secret(f"new secret key of {name}", NEW_KEY_VARIABLE))
        output.report(as_json, {"name": name}, f"{'Removed' if remove else 'Set'} the secret key of {name!r}.")


@user.command()
@click.argument("name")
@yes_option
@_with_accounts
def delete(accounts: Accounts, name: str, yes: bool, as_json: bool) -> None:
    """Delete a user, and close its connections."""
    _find(accounts, name)
    confirm(yes, f"delete the user {name!r} and close its connections")
    accounts.delete(name)
    output.report(as_json, {"name": name}, f"Deleted the user {name!r}.")


@user.command()
@click.argument("name")
@vhost_option
@click.option("--configure", metavar="PATTERN", help="What it may declare and delete.")
@click.option("--write", metavar="PATTERN", help="What it may publish to.")
@click.option("--read", metavar="PATTERN", help="What it may consume from.")
@click.option("--all", "everything", is_flag=True, help="'.*' for each pattern that is not given.")
@_with_accounts
def permit(accounts: Accounts, name: str, vhost: str, everything: bool, as_json: bool, **given: str | None) -> None:
    """Set a user's permissions in a virtual host, in place of those it had there.

    A pattern is a regular expression over names, and one that is left out matches nothing. The topic T is the name
    qmesh.topic.T and the consumer group G is qmesh.group.G, both in the virtual host /.
    """
    if not everything and set(given.values()) == {None}:
        raise click.UsageError("Give --configure, --write, --read or --all.")
    default = ".*" if everything else ""
    patterns = {right: default if (each := given[right]) is None else each for right in ("configure", "write", "read")}
    accounts.permit(name, vhost, patterns)
    text = f"In vhost {vhost!r}, {name!r} now has: {_patterns(patterns)}."
    output.report(as_json, {"name": name, "vhost": vhost, **patterns}, text)


@user.command()
@click.argument("name")
@vhost_option
@yes_option
@_with_accounts
def forbid(accounts: Accounts, name: str, vhost: str, yes: bool, as_json: bool) -> None:
    """Take away a user's permissions in a virtual host, and close its connections there."""
    found = _find(accounts, name)
    if _ADMINISTRATOR in found["tags"]:
        raise Failure(f"{name!r} is an administrator, who may do everything: `qmesh user tag` can change that")
    if vhost not in found["permissions"]:
        raise Failure(f"{name!r} has no permissions in vhost {vhost!r}: `qmesh user list` shows what it has")
    confirm(yes, f"shut the user {name!r} out of vhost {vhost!r}")
    accounts.forbid(name, vhost)
    output.report(as_json, {"name": name, "vhost": vhost}, f"{name!r} may no longer use vhost {vhost!r}.")


@user.command()
@click.argument("name")
@limit_options("connections", "channels", "queues")
@_with_accounts
def limit(accounts: Accounts, name: str, as_json: bool, **changes: int | None) -> None:
    """Set a user's limits, which hold across all virtual hosts. What is not given stays as it is."""
    if not (limits := given_limits(changes)):
        raise click.UsageError("Give a limit, such as --max-connections 100.")
    _find(accounts, name)
    accounts.limit(name, limits)
    now = _find(accounts, name)
    text = f"The limits of {name!r} are now: {limits_text(now) or 'none'}."
    output.report(as_json, {"name": name, "limits": now["limits"]}, text)


def _find(accounts: Accounts, name: str) -> Item:
    for each in accounts.everyone():
        if each["name"] == name:
            return each
    raise Failure(f"there is no user {name!r}: `qmesh user list` shows who there is")


def _new_password(name: str) -> str:
    return new_secret(f"new password of {name}", NEW_PASSWORD_VARIABLE)
