"""What the `qmesh`, `qmesh-broker` and `qmesh-nameserver` plugins of twistd and twist point at."""

from collections.abc import Sequence

import click
from twisted.python import usage

from qmesh.cli.flags import flags_for, options_from
from qmesh.service.options import BrokerOptions, Role
from qmesh.service.server import Server


class Plugin:
    """Stands where a `ServiceMaker` expects a module."""

    def __init__(self, role: Role) -> None:
        self.role = role

    def Options(self) -> "Flags":
        return Flags(self.role)

    def makeService(self, flags: "Flags") -> Server:
        return Server(flags.options, self.role)


class Flags(usage.Options):
    """Hands the flags to Click, so that they mean what they do to `qmesh serve`, and a mistake takes one line."""

    options: BrokerOptions

    def __init__(self, role: Role) -> None:
        usage.Options.__init__(self)
        self._role = role

    def parseOptions(self, options: Sequence[str] | None = None) -> None:
        command = click.Command(self._role.value, params=flags_for(self._role))
        try:
            context = command.make_context(f"twistd [twistd options] {command.name}", list(options or ()))
        except click.exceptions.Exit as finished:
            raise SystemExit(finished.exit_code) from None
        except click.UsageError as error:
            raise SystemExit(f"qmesh: {error.format_message()} See `twistd {command.name} --help`.") from None
        self.options = options_from(self._role, **context.params)


ALL_IN_ONE = Plugin(Role.ALL_IN_ONE)
BROKER = Plugin(Role.BROKER)
NAME_SERVER = Plugin(Role.NAME_SERVER)
