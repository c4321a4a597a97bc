"""`qmesh serve`."""

import sys
from typing import Any

import click

from qmesh.cli.flags import ServerCommand, options_from, options_reader
from qmesh.plugin import Role


@click.command(cls=ServerCommand, role=Role.ALL_IN_ONE)
def serve(**flags: Any) -> None:
    """Run a broker and a name server until SIGTERM or Ctrl-C, as `twistd -n qmesh` does."""
    options = options_from(Role.ALL_IN_ONE, **flags)

    from twisted.logger import globalLogBeginner, textFileLogObserver

    from qmesh.json_log import json_observer
    from qmesh.service.server import Server

    observer = json_observer if options.log_format == "json" else textFileLogObserver
    globalLogBeginner.beginLoggingTo([observer(sys.stdout)], redirectStandardIO=False)
    Server(options, options_reader(Role.ALL_IN_ONE, **flags), Role.ALL_IN_ONE).run()
