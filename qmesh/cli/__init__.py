"""The `qmesh` command. Each subcommand is a module here, and imports what it needs when it runs."""

import click

from qmesh import __version__
from qmesh.cli.serve import serve
from qmesh.cli.store import repair, verify


@click.group(commands=[serve, verify, repair], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="qmesh")
def main() -> None:
    """The message broker you pip install."""
