"""The built-in listeners and HTTP routes. They reach the server through `qmesh.plugin`, as another package would.

This module declares them, and each of the others is imported when its listener is on.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from qmesh.plugin import HttpRoutes, Listener, OptionError, Role, Setting, values
from qmesh.protocols.amqp.versions import VERSIONS
from qmesh.protocols.grpc.plugin import GRPC
from qmesh.protocols.stomp.plugin import STOMP

if TYPE_CHECKING:
    from qmesh.plugin import BrokerOptions


def offered_versions(options: BrokerOptions, address: str) -> list[str]:
    """The AMQP versions that are served at one address, the best first."""
    return [version for version in VERSIONS if not {version, f"{version}@{address}"} & set(options.exclude)]


def _parse_versions(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Each is a version, or `VERSION@LISTENER` to speak of one listener only."""
    by_spelling = {version.replace(".", "-"): version for version in VERSIONS}
    found = []
    for item in values.items(value):
        written, at, listener = item.partition("@")
        if (version := by_spelling.get(written.replace(".", "-"))) is None:
            raise ValueError(f"{written!r} is not an AMQP version that qmesh serves: use {', '.join(VERSIONS)}")
        found.append(version + at + listener)
    return tuple(found)


def _check_amqp(options: BrokerOptions) -> None:
    for _, at, listener in (item.partition("@") for item in options.exclude):
        if at and listener not in options.amqp:
            raise OptionError(f"exclude: {listener!r} is not an AMQP listener: write it just as it is in amqp")
    if not all(offered_versions(options, address) for address in options.amqp or [""]):
        raise OptionError("exclude: no AMQP version is left: keep one, or set amqp to off and exclude none")


def _check_rocketmq(options: BrokerOptions) -> None:
    if options.register and not options.rocketmq:
        raise OptionError("register: only a RocketMQ listener can be registered: set rocketmq to a port")


AMQP = Listener(
    "amqp",
    "qmesh.listeners.amqp:make_service",
    "Where AMQP clients connect.",
    [
        Setting(
            "exclude",
            (),
            _parse_versions,
            "AMQP versions to refuse, everywhere or, as in 0-10@5673, on one listener.",
            kind="VERSION[@LISTENER]",
        )
    ],
    check=_check_amqp,
    default_port="5672",
    in_process=True,
)
ROCKETMQ = Listener(
    "rocketmq",
    "qmesh.listeners.rocketmq:RocketMQService",
    "Where RocketMQ clients send and consume.",
    [
        Setting("register", (), values.peers, "Name servers to register with."),
        Setting("register_as", None, values.text, "The user whose secret key signs the registration."),
    ],
    check=_check_rocketmq,
    default_port="10911",
    in_process=True,
)
NAME_SERVER = Listener(
    "nameserver",
    "qmesh.listeners.nameserver:NameService",
    "Where RocketMQ clients ask for routes.",
    roles=(Role.ALL_IN_ONE, Role.NAME_SERVER),
    default_port="9876",
    in_process=True,
)
HTTP = Listener(
    "http",
    "qmesh.listeners.http:make_service",
    "Where the console, the management API and the metrics are.",
    [
        Setting(
            "http_hosts",
            (),
            values.items,
            "Host names by which browsers and tools reach the HTTP listener.",
            is_reloadable=True,
        )
    ],
    default_port="15672",
    connections_max=128,  # Counted apart, so that an operator can still get in when the other listeners are full.
)

LISTENERS: tuple[Listener, ...] = (AMQP, ROCKETMQ, NAME_SERVER, HTTP, STOMP, GRPC)
ROUTES = (
    HttpRoutes("api", "qmesh.admin.api:make_routes"),
    HttpRoutes("console", "qmesh.admin.console.plugin:make_routes"),
)
