"""Assembles the pipeline of each AMQP connection."""

from collections.abc import Collection
from functools import partial

from qmesh.broker import Broker
from qmesh.net import Channel, ChannelPipeline
from qmesh.protocols.amqp09.handlers import CommandDecoder
from qmesh.protocols.amqp09.server.connection import STRANGER_LIMITS, Connection
from qmesh.protocols.amqp09.server.direct_replies import Requesters
from qmesh.protocols.amqp09.server.negotiation import Installer, LoginDeadline, VersionNegotiator
from qmesh.protocols.amqp09.wire.dialects import DIALECT_BY_HEADER, Dialect


class AmqpServer:
    """One for each broker, shared by its listeners. Closing a channel tells its client that the broker is stopping."""

    def __init__(self, broker: Broker, exclude: Collection[str] = ()) -> None:
        """`exclude` names versions to turn off, such as "0-8"."""
        self._broker = broker
        self._requesters: Requesters = {}
        self.installers: dict[bytes, Installer] = {
            header: partial(self._install, dialect)
            for header, dialect in DIALECT_BY_HEADER.items()
            if dialect.name not in exclude
        }
        """What each protocol header adds to a pipeline, the best version first."""
        if not self.installers:
            raise ValueError("every AMQP version is excluded: turn the listener off instead")

    def initialize(self, channel: Channel) -> None:
        channel.pipeline.add_last(LoginDeadline(), LoginDeadline.NAME).add_last(VersionNegotiator(self.installers))

    def _install(self, dialect: Dialect, pipeline: ChannelPipeline) -> None:
        decoding = CommandDecoder(dialect, STRANGER_LIMITS)
        connection = Connection(self._broker, dialect, decoding.decoder, self._requesters)
        pipeline.add_last(decoding).add_last(connection, Connection.NAME, loop=self._broker.loop)
