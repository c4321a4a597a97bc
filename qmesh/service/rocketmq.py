"""Puts RocketMQ's parts together: the broker's front, the name server and the registrar."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from qmesh.broker import Broker, Users
from qmesh.net import Address, Channel, EventLoop, NetError, TlsContext
from qmesh.service import addresses
from qmesh.service.errors import StartupError
from qmesh.service.listeners import Listeners
from qmesh.service.options import BrokerOptions

if TYPE_CHECKING:
    from qmesh.nameserver import TopicSource
    from qmesh.protocols.rocketmq.wire.signing import AccessKey


def serve_rocketmq(core: Broker, options: BrokerOptions, listeners: Listeners, wanted: list[str]) -> TopicSource:
    from qmesh.protocols.rocketmq.server.server import RocketMQServer

    advertise = options.advertise
    advertised = addresses.advertised([Address.parse(each) for each in wanted], advertise) if advertise else None
    server = RocketMQServer(core, options.rocketmq_settings(advertised))
    listeners.bind("rocketmq", wanted, server.initialize)
    return server


def serve_names(
    loop: EventLoop,
    users: Users,
    options: BrokerOptions,
    listeners: Listeners,
    wanted: list[str],
    topics: TopicSource | None,
) -> Callable[[], object]:
    """Returns what stops it."""
    from qmesh.nameserver import NameServer

    names = NameServer(loop, users)
    if topics is not None:
        bound = listeners.addresses("rocketmq")

        def address_for(asker: Channel) -> str:
            return addresses.for_route(bound, options.advertise, asker.local_address)

        names.add_local_broker(options.cluster, options.name, topics, address_for)
    listeners.bind("nameserver", wanted, names.initialize)
    names.start()
    return names.stop


def register(core: Broker, options: BrokerOptions, listeners: Listeners, topics: TopicSource) -> Callable[[], object]:
    """Returns what leaves the name servers again, blocking."""
    from qmesh.nameserver import Registrar, RegistrationError

    address = addresses.advertised(listeners.addresses("rocketmq"), options.advertise)
    if options.register_as and not _key_of(core.users, options.register_as):
        raise StartupError(
            f"register_as: this broker has no user {options.register_as!r} with a secret key: "
            "add one, with the same secret key as on the name servers"
        )
    try:
        registrar = Registrar(
            core.loop,
            options.register,
            cluster=options.cluster,
            name=options.name,
            address=address,
            source=topics,
            key=lambda: _key_of(core.users, options.register_as),
            tls=_registration_tls(options),
        )
    except (RegistrationError, NetError) as error:
        raise StartupError(f"register: {error}") from error
    registrar.start()
    return lambda: registrar.stop().result()


def _key_of(users: Users, name: str | None) -> AccessKey | None:
    from qmesh.protocols.rocketmq.wire.signing import AccessKey

    user = users.accounts.get(name or "")
    return AccessKey(user.name, user.secret_key.decode()) if user and user.secret_key else None


def _registration_tls(options: BrokerOptions) -> TlsContext | None:
    """The broker shows its own certificate to a name server that asks for one."""
    if not any(Address.parse(name_server).scheme == "tls" for name_server in options.register):
        return None
    return TlsContext.client(options.tls_ca, options.tls_certificate, options.tls_key)
