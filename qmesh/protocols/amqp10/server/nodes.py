"""From the source or target that a client asks for to a queue or an exchange (3.5)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from qmesh.broker import BrokerError, NotFoundError, Queue
from qmesh.broker.access.rules import GENERATED_QUEUE, Access
from qmesh.protocols.amqp10.server.addresses import Address, parse_address
from qmesh.protocols.amqp10.server.errors import no_transactions, not_implemented
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.composites import compose
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition

if TYPE_CHECKING:
    from qmesh.protocols.amqp10.server.connection import Connection

_TOPIC_CAPABILITIES = {"topic", "temporary-topic"}


@attrs.frozen
class Node:
    name: str | None
    """The address to tell the client."""
    address: Address | None = None
    """None for a target that leaves it to each message's `to`."""
    queue: Queue | None = None
    is_temporary: bool = False

    def release(self) -> None:
        if self.queue is not None and self.is_temporary:
            self.queue.virtual_host.remove_queue(self.queue)


def open_target(connection: Connection, target: object) -> Node:
    if isinstance(target, p.Coordinator):
        raise no_transactions()
    if not isinstance(target, p.Target):
        raise AmqpError(Condition.INVALID_FIELD, "a sender needs a target")
    if target.dynamic:
        connection.access.check_publish("")
        return _dynamic_node(connection, target)
    if not target.address:
        return Node(target.address)
    address = parse_address(target.address)
    connection.access.check_publish(address.exchange)
    if address.queue_name is None:
        connection.host.publishable_exchange(address.exchange)
        return Node(target.address, address)
    return Node(target.address, address, _queue_at(connection, address, target))


def open_source(connection: Connection, source: object) -> Node:
    if not isinstance(source, p.Source) or not (source.address or source.dynamic):
        raise AmqpError(Condition.NOT_FOUND, "a receiver needs a source with an address, or a dynamic one")
    if source.filter:
        names = ", ".join(repr(str(name)) for name in source.filter)
        raise not_implemented(f"filters and selectors ({names})", "receive from an exchange by key instead")
    if source.distribution_mode not in (None, "move", "copy"):
        raise not_implemented(f"the distribution-mode {str(source.distribution_mode)!r}", "use move or copy")
    access = connection.access
    if source.dynamic or not source.address:
        access.check_consume(GENERATED_QUEUE)
        return _dynamic_node(connection, source)
    address, host = parse_address(source.address), connection.host
    access.check_consume(GENERATED_QUEUE if address.queue_name is None else address.queue_name)
    if address.queue_name is not None:
        return Node(source.address, address, host.queue(_queue_at(connection, address, source).name, connection))
    if source.durable or source.expiry_policy == "never" or "shared" in source.capabilities:
        raise not_implemented("durable or shared subscriptions", "bind a queue to the exchange, and receive from that")
    access.check_bind(address.exchange, GENERATED_QUEUE)
    node = attrs.evolve(_temporary_node(connection), name=source.address, address=address)
    assert node.queue is not None
    try:
        host.topology.bind(address.exchange, node.queue, address.key or "", {})
    except BrokerError:
        node.release()
        raise
    return node


def check_source(access: Access, node: Node) -> None:
    """Whether an open source may go on. One for an exchange is a queue and a binding that last as long as its link."""
    assert node.queue is not None and node.address is not None
    access.check_consume(node.queue.name)
    if node.address.queue_name is None:
        access.check_bind(node.address.exchange, node.queue.name)


def _queue_at(connection: Connection, address: Address, terminus: p.Source | p.Target) -> Queue:
    """Even one that is another connection's, since that is where replies go."""
    _check_not_topic(terminus)
    host, name = connection.host, address.queue_name or ""
    if name in host.queues:
        return host.queues[name]
    if not (address.declares and name) or name.startswith("amq."):
        raise NotFoundError(f"no queue {name!r} in vhost {host.name!r}: declare it, or attach to /queue/NAME")
    connection.access.check_declare_queue(name, {})
    return host.declare_queue(name, connection)


def _dynamic_node(connection: Connection, terminus: p.Source | p.Target) -> Node:
    _check_not_topic(terminus)
    for name, value in (terminus.dynamic_node_properties or {}).items():
        if (name, compose(value)) not in (("lifetime-policy", p.DeleteOnClose()), ("supported-dist-modes", "move")):
            raise not_implemented(f"this {str(name)!r} for a dynamic node", "it is a queue that ends with its link")
    return _temporary_node(connection)


def _temporary_node(connection: Connection) -> Node:
    connection.access.check_declare_queue("", {})
    queue = connection.host.declare_queue("", connection, durable=False, exclusive=True)
    return Node(queue.name, Address("", queue.name), queue, is_temporary=True)


def _check_not_topic(terminus: p.Source | p.Target) -> None:
    if _TOPIC_CAPABILITIES.intersection(terminus.capabilities):
        raise not_implemented("the topic capability for a queue's address", "use the address /topic/KEY")


def echoed(terminus: object) -> p.Terminus | None:
    """The client's own end of a link, which it expects to see in the answer."""
    return type(terminus)(terminus.address) if isinstance(terminus, p.Source | p.Target) else None
