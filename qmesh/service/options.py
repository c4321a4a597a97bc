"""Every setting, declared once. Flags, TOML keys, variables, `vm://` queries and the manual derive from this."""

import enum
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import attrs

from qmesh.broker import Account, BrokerSettings
from qmesh.protocols.amqp.versions import VERSIONS
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.service import values
from qmesh.service.accounts import account, accounts
from qmesh.service.errors import OptionError


class Role(enum.Enum):
    """What a server process runs, named after its twistd plugin."""

    ALL_IN_ONE = "qmesh"
    BROKER = "qmesh-broker"
    NAME_SERVER = "qmesh-nameserver"


_ALL = tuple(Role)
_BROKERS = (Role.ALL_IN_ONE, Role.BROKER)
_NAME_SERVERS = (Role.ALL_IN_ONE, Role.NAME_SERVER)
_CORE = BrokerSettings()
_ROCKETMQ = RocketMQSettings()
# The log measures a record, and the span of a segment, in 32 bits.
_RANGES = {
    "message_bytes_max": ("1", "1GiB"),
    "segment_bytes": ("64KiB", "1GiB"),
    "workers": ("1", "256"),
    "channels_max": ("1", "65535"),
}


@attrs.frozen
class Setting:
    """A field of `BrokerOptions`, as people meet it.

    `server_default` replaces `default` in a server process, which opens its listeners without being asked.
    """

    name: str
    default: Any
    convert: Callable[[Any], Any]
    help: str
    roles: tuple[Role, ...]
    server_default: str | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def kind(self) -> str:
        return "TABLE" if self.convert is accounts else values.KINDS[self.convert]

    @property
    def is_secret(self) -> bool:
        """Such a setting has no flag, since anyone can read a command line."""
        return self.convert in (values.secret, accounts)

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple) and not self.is_secret

    @property
    def shown_default(self) -> str:
        return self.server_default or values.show(self.default, self.convert)

    def parse(self, value: Any, label: str) -> Any:
        """Convert a value. `label` is what the user called the setting, for the error."""
        try:
            return None if value is None and self.default is None else self.convert(value)
        except ValueError as error:
            raise OptionError(f"{label}: {error}") from None


SETTINGS: dict[str, Setting] = {}


def _about(help: str, roles: tuple[Role, ...] = _BROKERS, server_default: str | None = None) -> dict[str, Any]:
    return {"help": help, "roles": roles, "server_default": server_default}


def _declare(_: type, fields: list[Any]) -> list[Any]:
    """Fill `SETTINGS`, and have each field's errors name it."""
    SETTINGS.update({each.name: Setting(each.name, each.default, each.converter, **each.metadata) for each in fields})
    return [
        each.evolve(converter=functools.partial(setting.parse, label=each.name), repr=not setting.is_secret)
        for each, setting in zip(fields, SETTINGS.values(), strict=True)
    ]


@attrs.frozen(kw_only=True, field_transformer=_declare)
class BrokerOptions:
    """A broker's settings, each in any form that a flag or the configuration file takes. See docs/configuration.md."""

    data: str = attrs.field(
        default="./qmesh-data/server",
        converter=values.folder,
        metadata=_about("The folder that holds the messages, or 'memory' to keep nothing after a stop."),
    )
    amqp: tuple[str, ...] = attrs.field(
        default=(), converter=values.listeners, metadata=_about("Where AMQP clients connect.", server_default="5672")
    )
    rocketmq: tuple[str, ...] = attrs.field(
        default=(),
        converter=values.listeners,
        metadata=_about("Where RocketMQ clients send and consume.", server_default="10911"),
    )
    nameserver: tuple[str, ...] = attrs.field(
        default=(),
        converter=values.listeners,
        metadata=_about("Where RocketMQ clients ask for routes.", _NAME_SERVERS, server_default="9876"),
    )
    http: tuple[str, ...] = attrs.field(
        default=(),
        converter=values.listeners,
        metadata=_about("Where the console, the management API and the metrics are.", server_default="15672"),
    )
    http_hosts: tuple[str, ...] = attrs.field(
        default=(),
        converter=values.items,
        metadata=_about("Host names by which browsers and tools reach the HTTP listener."),
    )
    users: tuple[Account, ...] = attrs.field(
        default=(), converter=accounts, metadata=_about("The users to make if there are none yet.", _ALL)
    )
    admin_user: str = attrs.field(
        default="admin", converter=values.text, metadata=_about("The name of the first administrator.", _ALL)
    )
    admin_password: str | None = attrs.field(
        default=None,
        converter=values.secret,
        metadata=_about("Makes that administrator, with this password, if there are no users yet.", _ALL),
    )
    admin_secret_key: str | None = attrs.field(
        default=None,
        converter=values.secret,
        metadata=_about("The same, with this key to sign RocketMQ requests.", _ALL),
    )
    allow_anonymous: bool = attrs.field(
        default=False,
        converter=values.switch,
        metadata=_about("Let anyone who can reach a listener in as guest.", _ALL),
    )
    tls_certificate: str | None = attrs.field(
        default=None, converter=values.file, metadata=_about("The PEM certificate chain of tls:// listeners.", _ALL)
    )
    tls_key: str | None = attrs.field(
        default=None, converter=values.file, metadata=_about("Its private key, unless that is in the same file.", _ALL)
    )
    tls_client_ca: str | None = attrs.field(
        default=None,
        converter=values.file,
        metadata=_about("The authorities that vouch for client certificates.", _ALL),
    )
    tls_ca: str | None = attrs.field(
        default=None,
        converter=values.file,
        metadata=_about("The authorities that vouch for name servers, if not the system's."),
    )
    exclude: tuple[str, ...] = attrs.field(
        default=(),
        converter=values.amqp_versions,
        metadata=_about("AMQP versions to refuse, everywhere or, as in 0-10@5673, on one listener."),
    )
    workers: int = attrs.field(
        default=1, converter=values.count, metadata=_about("Event loops that serve connections.", _ALL)
    )
    name: str = attrs.field(
        default=_ROCKETMQ.broker_name,
        converter=values.name,
        metadata=_about("This broker's name, unique in its cluster."),
    )
    cluster: str = attrs.field(
        default=_ROCKETMQ.cluster, converter=values.name, metadata=_about("The name of this broker's cluster.")
    )
    register: tuple[str, ...] = attrs.field(
        default=(), converter=values.peers, metadata=_about("Name servers to register with.")
    )
    register_as: str | None = attrs.field(
        default=None, converter=values.text, metadata=_about("The user whose secret key signs the registration.")
    )
    advertise: str | None = attrs.field(
        default=None,
        converter=values.advertised,
        metadata=_about("Where clients reach the RocketMQ listener, if not at the address it is bound to."),
    )
    virtual_hosts: tuple[str, ...] = attrs.field(
        default=(), converter=values.items, metadata=_about("AMQP virtual hosts to make, beside '/'.")
    )
    retention: timedelta = attrs.field(
        default=timedelta(milliseconds=_CORE.retention_ms),
        converter=values.duration,
        metadata=_about("How long a topic keeps messages that everyone has read."),
    )
    auto_create_topics: bool = attrs.field(
        default=_ROCKETMQ.auto_create_topics,
        converter=values.switch,
        metadata=_about("Make a topic when a RocketMQ client first sends to it."),
    )
    delay_levels: tuple[timedelta, ...] = attrs.field(
        default=tuple(timedelta(seconds=level) for level in _ROCKETMQ.delay_levels),
        converter=values.durations,
        metadata=_about("RocketMQ's delay levels, which also space out retries."),
    )
    transaction_check_after: timedelta = attrs.field(
        default=timedelta(seconds=_ROCKETMQ.transaction_check_after),
        converter=values.duration,
        metadata=_about("When a producer is first asked about an open transaction."),
    )
    transaction_check_interval: timedelta = attrs.field(
        default=timedelta(seconds=_ROCKETMQ.transaction_check_interval),
        converter=values.duration,
        metadata=_about("How often it is asked again."),
    )
    transaction_checks_max: int = attrs.field(
        default=_ROCKETMQ.transaction_checks_max,
        converter=values.count,
        metadata=_about("How many times it is asked before the message is set aside."),
    )
    message_bytes_max: int = attrs.field(
        default=_CORE.message_bytes_max, converter=values.size, metadata=_about("The largest message body, up to 1GiB.")
    )
    cache_bytes: int = attrs.field(
        default=_CORE.cache_bytes,
        converter=values.size,
        metadata=_about("About how much of the waiting messages is also kept in memory."),
    )
    segment_bytes: int = attrs.field(
        default=_CORE.segment_bytes,
        converter=values.size,
        metadata=_about("The size of a log file, from 64KiB to 1GiB, but at most a 32nd of the disk."),
    )
    disk_reserve_bytes: int = attrs.field(
        default=_CORE.disk_reserve_bytes,
        converter=values.size,
        metadata=_about("Publishers stop when less is free. At most a quarter of the disk."),
    )
    connections_max: int = attrs.field(
        default=50_000, converter=values.count, metadata=_about("Client connections, logged in or not.", _ALL)
    )
    channels_max: int = attrs.field(
        default=_CORE.channels_max,
        converter=values.count,
        metadata=_about("Channels or sessions of an AMQP connection."),
    )
    consumers_max: int = attrs.field(
        default=_CORE.consumers_max,
        converter=values.count,
        metadata=_about("Consumers or links of an AMQP connection."),
    )
    unsettled_max: int = attrs.field(
        default=_CORE.unsettled_max,
        converter=values.count,
        metadata=_about("Unacknowledged deliveries of a queue, for each priority."),
    )
    queues_max: int = attrs.field(
        default=_CORE.queues_max, converter=values.count, metadata=_about("Queues in a virtual host.")
    )
    exchanges_max: int = attrs.field(
        default=_CORE.exchanges_max, converter=values.count, metadata=_about("Exchanges in a virtual host.")
    )
    bindings_max: int = attrs.field(
        default=_CORE.bindings_max, converter=values.count, metadata=_about("Bindings in a virtual host.")
    )
    topics_max: int = attrs.field(default=_CORE.topics_max, converter=values.count, metadata=_about("Topics."))
    auto_created_topics_max: int = attrs.field(
        default=_ROCKETMQ.auto_created_topics_max,
        converter=values.count,
        metadata=_about("Topics beyond which a send makes no new one."),
    )
    groups_max: int = attrs.field(
        default=_ROCKETMQ.groups_max, converter=values.count, metadata=_about("RocketMQ consumer groups.")
    )
    partitions_max: int = attrs.field(
        default=_CORE.partitions_max, converter=values.count, metadata=_about("Queues in a topic.")
    )
    half_messages_max: int = attrs.field(
        default=_CORE.half_messages_max, converter=values.count, metadata=_about("Open RocketMQ transactions.")
    )

    def __attrs_post_init__(self) -> None:
        if self.register and not self.rocketmq:
            raise OptionError("register: only a RocketMQ listener can be registered: set rocketmq to a port")
        for _, at, listener in (item.partition("@") for item in self.exclude):
            if at and listener not in self.amqp:
                raise OptionError(f"exclude: {listener!r} is not an AMQP listener: write it just as it is in amqp")
        if not all(map(self.amqp_versions, self.amqp or [""])):
            raise OptionError("exclude: no AMQP version is left: keep one, or set amqp to off and exclude none")
        for name, (least, most) in _RANGES.items():
            if not SETTINGS[name].convert(least) <= (value := getattr(self, name)) <= SETTINGS[name].convert(most):
                raise OptionError(f"{name}: {value} is out of range: give from {least} to {most}")
        if not self.transaction_check_interval:
            raise OptionError("transaction_check_interval: checks cannot follow each other at once: give 1ms or more")
        self.first_users()

    def first_users(self) -> tuple[Account, ...]:
        given = {"password": self.admin_password, "secret_key": self.admin_secret_key}
        if not (secrets := {key: value for key, value in given.items() if value is not None}):
            if self.admin_user != SETTINGS["admin_user"].default:
                raise OptionError("admin_user: that user has no secret: set admin_password or admin_secret_key too")
            return self.users
        if any(each.name == self.admin_user for each in self.users):
            raise OptionError(f"admin_user: {self.admin_user!r} is also among the users: define it once")
        try:
            return (account(self.admin_user, secrets | {"administrator": True}), *self.users)
        except ValueError as error:
            raise OptionError(f"admin_user: {error}") from None

    def amqp_versions(self, listener: str) -> list[str]:
        """Those that a listener offers, best first."""
        return [version for version in VERSIONS if not {version, f"{version}@{listener}"} & set(self.exclude)]

    def core_settings(self) -> BrokerSettings:
        own = {"retention_ms": self.retention // timedelta(milliseconds=1), "users": self.first_users()}
        return BrokerSettings(**self._shared(BrokerSettings) | own)

    def rocketmq_settings(self, advertised: str | None) -> RocketMQSettings:
        return RocketMQSettings(broker_name=self.name, advertised=advertised, **self._shared(RocketMQSettings))

    def _shared(self, part: type) -> dict[str, Any]:
        """The settings that a part knows by the same name."""
        return {name: _in_seconds(getattr(self, name)) for name in attrs.fields_dict(part) if name in SETTINGS}


def _in_seconds(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_in_seconds, value))
    return value.total_seconds() if isinstance(value, timedelta) else value
