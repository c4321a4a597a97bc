"""The AMQP listener, which serves every version on one port."""

import pkgutil
from functools import partial

from qmesh.listeners import addresses, offered_versions
from qmesh.net import ChannelPipeline
from qmesh.plugin import Broker, ListenerContext
from qmesh.protocols.amqp.negotiation import negotiate
from qmesh.protocols.amqp.versions import VERSION_BY_HEADER

INSTALLERS = {
    "1.0": "qmesh.protocols.amqp10.server.pipeline:install",
    "0-10": "qmesh.protocols.amqp010.server.pipeline:install",
    "0-9-1": "qmesh.protocols.amqp09.server.pipeline:install",
    "0-9": "qmesh.protocols.amqp09.server.pipeline:install",
    "0-8": "qmesh.protocols.amqp09.server.pipeline:install",
}
"""Each is imported when a client first asks for its version."""


def make_service(context: ListenerContext) -> None:
    for address in context.addresses:
        offered = offered_versions(context.options, address)
        context.listen(partial(negotiate, offered, partial(install, context.broker)), [address])
    context.announce("AMQP", addresses.amqp_url(context.bound("amqp")[0], context.users.guest.is_current))


def install(broker: Broker, header: bytes, pipeline: ChannelPipeline) -> None:
    pkgutil.resolve_name(INSTALLERS[VERSION_BY_HEADER[header]])(broker, header, pipeline)
