"""The options and the column for the limits of users and virtual hosts."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from qmesh.cli.api import Api, path
from qmesh.cli.output import Item
from qmesh.cli.parameters import byte_count

Changes = Mapping[str, int | None]
"""By option, as in `max_queues`. None leaves a limit as it is, and -1 takes it away."""


def _size(text: str) -> int:
    return -1 if text == "-1" else byte_count(text)


def limit_options(*counted: str) -> Callable[[Any], Any]:
    """`--max-stored-bytes`, and an option such as `--max-queues` for each of `counted`."""

    def decorate(command: Any) -> Any:
        help = "-1 takes the limit away."
        command = click.option("--max-stored-bytes", type=_size, metavar="SIZE", help=f"Such as 10GB. {help}")(command)
        for what in reversed(counted):
            command = click.option(f"--max-{what}", type=click.IntRange(-1), metavar="N", help=help)(command)
        return command

    return decorate


def given_limits(changes: Changes) -> dict[str, int]:
    return {option.replace("_", "-"): value for option, value in changes.items() if value is not None}


def change_limits(api: Api, kind: str, name: str, limits: Mapping[str, int]) -> None:
    for limit, value in limits.items():
        if value == -1:
            api.call("DELETE", path(f"{kind}-limits", name, limit))
        else:
            api.call("PUT", path(f"{kind}-limits", name, limit), {"value": value})


def limits_text(owner: Item) -> str:
    return " ".join(f"{name}={value}" for name, value in owner["limits"].items())
