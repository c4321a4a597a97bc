"""The `qmesh` command. A subcommand's module is imported only when it is named, and imports what it needs to run."""

import difflib
import os
import pkgutil
import sys
from typing import Any

import click

from qmesh import __version__
from qmesh.cli.exits import Exit

_SECTIONS = {
    "Run a broker": {
        "serve": ("serve", "Run a broker, a name server and the console."),
        "reload": ("reload", "Take up changed settings without a restart."),
        "backup": ("backup", "Copy a running broker into a new data folder."),
        "verify": ("store", "Check the data folder of a stopped broker."),
        "repair": ("store", "Salvage a damaged data folder."),
        "cluster": ("cluster", "Show a replica set's members, and hand over the lead."),
    },
    "Look": {
        "status": ("status", "Show what a broker holds, and whether it is well."),
        "tail": ("messages", "Show messages without consuming them."),
        "trace": ("trace", "Find out where a message went."),
        "doctor": ("doctor", "Find out why a client can't connect."),
        "bench": ("bench", "Measure rate and latency."),
    },
    "Manage": {
        "queue": ("queues", "List, create, purge and delete queues."),
        "topic": ("topics", "List, create, purge and delete topics."),
        "group": ("topics", "Show consumer groups' lag, and reset their offsets."),
        "handler": ("handlers", "Show the lag and dead letters of an event bus's handlers."),
        "send": ("messages", "Publish a message."),
        "dead": ("dead", "List and replay dead letters."),
        "delayed": ("delayed", "List and cancel delayed messages."),
        "policy": ("policies", "List, set and delete policies."),
        "vhost": ("vhosts", "List, set up and delete virtual hosts."),
        "definitions": ("definitions", "Import and export RabbitMQ's definitions files."),
        "migrate": ("migrate", "Copy RabbitMQ's definitions, and move its messages here."),
        "user": ("users", "Manage users and their permissions."),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, (module, _) in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(f"{__name__}.{_MODULES[cmd_name]}:{cmd_name}") if cmd_name in _MODULES else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ctx.fail(f"Options go after the command, as in `qmesh COMMAND {error.option_name}`.")

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Click suggests only among the commands that are already imported."""
        nearest = difflib.get_close_matches(args[0], _MODULES, 1)
        if nearest and args[0] not in _MODULES and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {nearest[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in section.items()])

    def invoke(self, ctx: click.Context) -> Any:
        """Give Ctrl-C and a closed pipe their own exit statuses, since Click's 1 means that the broker refused."""
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, click.Abort):
            click.echo(err=True)
            sys.exit(Exit.INTERRUPTED)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
            sys.exit(Exit.PIPE_CLOSED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="qmesh")
def main() -> None:
    """The message broker you pip install."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
