"""Arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from qmesh.cli.api import path
from qmesh.cli.exits import Exit, Failure

vhost_option = click.option("--vhost", metavar="NAME", default="/", show_default=True, help="The virtual host.")
match_option = click.option("--match", metavar="TEXT", help="Only those whose name has this in it.")

limit_option = click.option("--limit", type=click.IntRange(1), metavar="N", help="Stop after this many.")


def place_arguments(*kinds: str, required: bool = True) -> Callable[[Any], Any]:
    """`queue NAME` and the like."""
    kind = click.argument("kind", type=click.Choice(kinds), required=required)
    name = click.argument("name", required=required)
    return lambda command: kind(name(vhost_option(command)))


def path_of(kind: str, name: str, vhost: str, *rest: str) -> str:
    return path("topics", name, *rest) if kind == "topic" else path(f"{kind}s", vhost, name, *rest)


def title_of(kind: str, name: str, vhost: str | None = "/") -> str:
    return f"{kind} {name!r}" if vhost in ("/", None) or kind == "topic" else f"{kind} {name!r} in vhost {vhost!r}"


def check_data_folder(folder: Path) -> None:
    if not (folder / "log").is_dir():
        cure = "name the data folder of a broker, such as qmesh-data/server"
        raise Failure(f"{folder} has no log folder in it: {cure}", Exit.MISUSED)


def milliseconds(text: str) -> int:
    """A duration, as the settings take one."""
    from qmesh.plugin.values import duration

    return duration(text) // timedelta(milliseconds=1)


def byte_count(text: str) -> int:
    from qmesh.plugin.values import size

    return size(text)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError(f"{text!r} is not NAME=VALUE")
    return name, value
