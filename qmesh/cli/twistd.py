"""The options and service makers of the twistd plugins `qmesh`, `qmesh-broker` and `qmesh-nameserver`."""

# mypy: allow-untyped-calls

import os
import sys
from collections.abc import Sequence
from typing import Any

import click
from twisted.application.service import IService, MultiService
from twisted.logger import ILogObserver
from twisted.python import usage
from twisted.python.logfile import LogFile

from qmesh.cli.flags import ServerCommand, options_from, options_reader
from qmesh.json_log import json_observer
from qmesh.plugin import Role

_STDOUT = (None, "-")


class Plugin:
    """Has the `Options` and `makeService` that a `ServiceMaker` expects of a tap module."""

    def __init__(self, role: Role) -> None:
        self.role = role

    def Options(self) -> "Flags":
        return Flags(self.role)

    def makeService(self, flags: "Flags") -> IService:
        from qmesh.service.server import Server

        # Of a daemon's failure, twistd passes on only the first 100 bytes, which leaves out the cure.
        twistd: dict[str, Any] = flags.parent or {}
        logs_elsewhere = (
            not twistd.get("nodaemon", True) or twistd.get("syslog") or twistd.get("logfile") not in _STDOUT
        )
        terminal = os.fdopen(os.dup(2), "w") if logs_elsewhere else None
        server = Server(flags.options, flags.read_options, self.role, terminal)
        return _JsonLogging(server, twistd) if flags.options.log_format == "json" else server


class _JsonLogging(MultiService):
    """Has twistd or twist write JSON to wherever its own flags send the log, except to syslog."""

    def __init__(self, server: IService, runner: dict[str, Any]) -> None:
        super().__init__()
        self.addService(server)
        self._runner = runner
        runner["fileLogObserverFactory"] = json_observer  # twist's

    def setServiceParent(self, application: Any) -> None:
        super().setServiceParent(application)
        runner = self._runner
        if "logfile" in runner and not runner.get("syslog"):
            path = runner["logfile"] or ("-" if runner.get("nodaemon", True) else "twistd.log")
            file = sys.stdout if path == "-" else LogFile.fromFullPath(os.path.abspath(path))
            application.setComponent(ILogObserver, json_observer(file))


class Flags(usage.Options):
    """Hands the flags to Click, so that they mean what they do to `qmesh serve`, and a mistake takes one line."""

    def __init__(self, role: Role) -> None:
        usage.Options.__init__(self)
        self._role = role

    def parseOptions(self, options: Sequence[str] | None = None) -> None:
        command = ServerCommand(self._role.value, self._role)
        try:
            context = command.make_context(f"twistd {command.name}", list(options or ()))
        except click.exceptions.Exit as finished:
            raise SystemExit(finished.exit_code) from None
        self.options = options_from(self._role, **context.params)
        self.read_options = options_reader(self._role, **context.params)


ALL_IN_ONE = Plugin(Role.ALL_IN_ONE)
BROKER = Plugin(Role.BROKER)
NAME_SERVER = Plugin(Role.NAME_SERVER)
