"""The options and service makers of the twistd plugins `qmesh`, `qmesh-broker` and `qmesh-nameserver`."""

import os
from collections.abc import Sequence

import click
from twisted.application.service import IService
from twisted.python import usage

from qmesh.cli.flags import ServerCommand, options_from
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
        twistd: dict[str, object] = flags.parent or {}
        logs_elsewhere = (
            not twistd.get("nodaemon", True) or twistd.get("syslog") or twistd.get("logfile") not in _STDOUT
        )
        return Server(flags.options, self.role, os.fdopen(os.dup(2), "w") if logs_elsewhere else None)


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


ALL_IN_ONE = Plugin(Role.ALL_IN_ONE)
BROKER = Plugin(Role.BROKER)
NAME_SERVER = Plugin(Role.NAME_SERVER)
