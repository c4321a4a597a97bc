"""Puts the parts of the broker front together."""

import ipaddress
from collections.abc import Callable
from typing import Final

from qmesh.broker import Broker
from qmesh.broker import Connection as CoreConnection
from qmesh.net import Address, Channel
from qmesh.protocols.rocketmq.server.admin import Admin
from qmesh.protocols.rocketmq.server.catalog import Catalog
from qmesh.protocols.rocketmq.server.clients import Clients
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.front import TopicFront
from qmesh.protocols.rocketmq.server.intake import Intake
from qmesh.protocols.rocketmq.server.locks import QueueLeases
from qmesh.protocols.rocketmq.server.lookups import Lookups
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.offsets import Offsets
from qmesh.protocols.rocketmq.server.pulling import Pulling
from qmesh.protocols.rocketmq.server.replies import Replies
from qmesh.protocols.rocketmq.server.reports import Rate, Reports
from qmesh.protocols.rocketmq.server.requests import adapt
from qmesh.protocols.rocketmq.server.retries import Retries
from qmesh.protocols.rocketmq.server.rights import VIRTUAL_HOST
from qmesh.protocols.rocketmq.server.sending import Sending
from qmesh.protocols.rocketmq.server.sessions import Service
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.protocols.rocketmq.server.transactions import Transactions
from qmesh.protocols.rocketmq.wire.bodies import TopicConfig, TopicConfigs
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.records import Host

LOGIN_BYTES_MAX: Final = 8 * 1024 * 1024
"""The largest send, and what may be read while another loop checks its signature."""

_SWEEP_SECONDS: Final = 10


class RocketMQServer:
    """Build it on any thread, before anything else uses the broker. It then lives on the broker's loop."""

    def __init__(self, broker: Broker, settings: RocketMQSettings | None = None) -> None:
        settings = settings or RocketMQSettings()
        now = broker.loop.clock.seconds
        self._broker = broker
        self._advertised = _as_host(settings.advertised)
        self._catalog = catalog = Catalog(broker, settings)
        self._members = members = Members(now)
        self._leases = leases = QueueLeases(now)
        self._offsets = offsets = Offsets(broker, settings, catalog, members)
        broker.topics.front = TopicFront(broker, catalog, members, offsets)
        self._pulling = pulling = Pulling(broker, catalog, members, offsets)
        self._transactions = transactions = Transactions(broker, settings, catalog, members)
        retries = Retries(broker, settings, catalog, leases)
        self._intake = intake = Intake(broker)
        self._rates = Rate(lambda: intake.message_count), Rate(lambda: pulling.message_count)
        tables = (
            pulling.handlers,
            offsets.handlers,
            retries.handlers,
            transactions.handlers,
            Replies(broker, members).handlers,
            Clients(catalog, members, leases).handlers,
            Lookups(broker, catalog).handlers,
            Admin(broker, catalog, offsets).handlers,
            Reports(broker, settings, catalog, members, *self._rates).handlers,
        )
        handlers = {code: intake.after_store(adapt(handler)) for table in tables for code, handler in table.items()}
        handlers |= Sending(broker, settings, catalog, intake, retries, transactions).handlers
        self.service = Service(broker.loop, broker.users, handlers, LOGIN_BYTES_MAX)
        broker.loop.execute(self._start)

    def initialize(self, channel: Channel) -> None:
        """Fill the pipeline of a new connection."""
        Connection(
            self.service, channel, self._catalog, self._advertised, self._enrol, self._intake.store, self._disconnect
        )

    def topic_config(self, name: str) -> TopicConfig | None:
        return self._catalog.topic_config(name)

    def topic_configs(self) -> TopicConfigs:
        """What to tell name servers."""
        return TopicConfigs(self._catalog.topic_configs())

    def watch_topics(self, changed: Callable[[], object]) -> None:
        self._broker.topics.watchers.append(changed)

    def _start(self) -> None:
        self._transactions.start()
        self._broker.scheduler.call_every(1000 * _SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._members.expire()
        self._leases.expire()
        self._offsets.sweep()
        for rate in self._rates:
            rate.sample(_SWEEP_SECONDS)

    def _enrol(self, connection: Connection) -> None:
        user = connection.user
        secret_key = user.secret_key

        def evict(reason: str) -> None:
            connection.dismiss(Refusal(Response.NO_PERMISSION, reason))

        def review() -> None:
            if user.secret_key != secret_key:
                evict(f"the secret key of user {user.name!r} has changed")
            elif not connection.is_closed:
                self._pulling.review(connection)
                self._members.review(connection)

        if not connection.is_closed:
            self._broker.connections.add(
                CoreConnection(
                    protocol="RocketMQ",
                    channel=connection.channel,
                    user=user,
                    virtual_host=VIRTUAL_HOST,
                    evict=evict,
                    review=review,
                    properties={"platform": connection.language, "version": str(connection.version)},
                )
            )

    def _disconnect(self, connection: Connection) -> None:
        self._pulling.disconnect(connection)
        self._offsets.save()
        self._members.disconnect(connection)


def _as_host(advertised: str | None) -> Host | None:
    """A message id has room for an IP address, and not for a name."""
    try:
        address = Address.parse(advertised or "")
        return str(ipaddress.ip_address(address.host)), address.port
    except ValueError:
        return None
