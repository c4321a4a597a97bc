"""Resolves the source or target that a client attaches to (3.5) into a queue or an exchange."""

from __future__ import annotations

import attrs

from qmesh.broker import BrokerError, IQueue, NotFoundError, Session
from qmesh.protocols.amqp10.server.addresses import Address, parse_address
from qmesh.protocols.amqp10.server.errors import no_transactions, not_implemented
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.composites import compose
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.values import Described

_RABBITMQ_CAPABILITIES = {"rabbitmq:volatile-queue", "rabbitmq:temporary-queue"}
_TOPIC_CAPABILITIES = {"topic", "temporary-topic"}
_STREAM_ARGUMENTS = {
    "rabbitmq:stream-offset-spec": "x-stream-offset",
    "rabbitmq:stream-filter": "x-stream-filter",
    "rabbitmq:stream-match-unfiltered": "x-stream-match-unfiltered",
}
"""The filters that a stream takes, each with the consumer argument that it stands for."""


@attrs.frozen
class Node:
    name: str | None
    """The address to tell the client."""
    address: Address | None = None
    """None for a target that leaves it to each message's `to`."""
    queue: IQueue | None = None
    is_temporary: bool = False

    def release(self, core: Session) -> None:
        if self.queue is not None and self.is_temporary:
            core.release_queue(self.queue)


def open_target(core: Session, target: object) -> Node:
    if isinstance(target, p.Coordinator):
        raise no_transactions()
    if not isinstance(target, p.Target):
        raise AmqpError(Condition.INVALID_FIELD, "a sender needs a target")
    if target.dynamic:
        core.publishable_exchange("")
        return _dynamic_node(core, target)
    if not target.address:
        return Node(target.address)
    address = parse_address(target.address)
    core.publishable_exchange(address.exchange)
    if address.queue_name is None or address.queue_name in core.host.direct_replies:
        return Node(target.address, address)
    return Node(target.address, address, _queue_at(core, address, target))


def open_source(core: Session, source: object) -> Node:
    if not isinstance(source, p.Source) or not (source.address or source.dynamic):
        raise AmqpError(Condition.NOT_FOUND, "a receiver needs a source with an address, or a dynamic one")
    if unbuilt := [name for name, value in (source.filter or {}).items() if not _argument_for(name, value)]:
        names = ", ".join(repr(str(name)) for name in unbuilt)
        raise not_implemented(f"filters and selectors ({names})", "receive from an exchange by key instead")
    if source.distribution_mode not in (None, "move", "copy"):
        raise not_implemented(f"the distribution-mode {str(source.distribution_mode)!r}", "use move or copy")
    if source.dynamic or not source.address:
        return _dynamic_node(core, source)
    address = parse_address(source.address)
    if address.queue_name is not None:
        core.access.check_consume(address.queue_name)  # before the address makes its queue
        return Node(source.address, address, _queue_at(core, address, source))
    if source.durable or source.expiry_policy == "never" or "shared" in source.capabilities:
        raise not_implemented("durable or shared subscriptions", "bind a queue to the exchange, and receive from that")
    node = attrs.evolve(_temporary_node(core), name=source.address, address=address)
    assert node.queue is not None
    try:
        core.bind(address.exchange, node.queue.name, address.key or "")
    except BrokerError:
        node.release(core)
        raise
    return node


def stream_arguments_of(source: p.Source) -> dict[str, object]:
    """The filters of a source that `open_source` has accepted, as consumer arguments."""
    return {
        _argument_for(name, value): value.value if isinstance(value, Described) else value
        for name, value in (source.filter or {}).items()
    }


def _argument_for(name: object, value: object) -> str:
    """A filter's name is the client's choice. Older clients give no descriptor, and put it in the name."""
    return _STREAM_ARGUMENTS.get(str(value.descriptor if isinstance(value, Described) else name), "")


def _queue_at(core: Session, address: Address, terminus: p.Source | p.Target) -> IQueue:
    """The queue at an address, even if it is exclusive to another connection, since replies go to such queues."""
    _check_not_topic(terminus)
    host, name = core.host, address.queue_name or ""
    if name in host.queues:
        return host.queues[name]
    if not (address.declares and name) or name.startswith("amq."):
        raise NotFoundError(f"no queue {name!r} in vhost {host.name!r}: declare it, or attach to /queue/NAME")
    return core.declare_queue(name)


def _dynamic_node(core: Session, terminus: p.Source | p.Target) -> Node:
    _check_not_topic(terminus)
    for name, value in (terminus.dynamic_node_properties or {}).items():
        if (name, compose(value)) not in (("lifetime-policy", p.DeleteOnClose()), ("supported-dist-modes", "move")):
            raise not_implemented(f"this {str(name)!r} for a dynamic node", "it is a queue that ends with its link")
    node = _temporary_node(core)
    if _RABBITMQ_CAPABILITIES.intersection(terminus.capabilities):  # its clients send only to this form of address
        return attrs.evolve(node, name=f"/queues/{node.name}")
    return node


def _temporary_node(core: Session) -> Node:
    queue = core.declare_queue(durable=False, exclusive=True)
    return Node(queue.name, Address("", queue.name), queue, is_temporary=True)


def _check_not_topic(terminus: p.Source | p.Target) -> None:
    if _TOPIC_CAPABILITIES.intersection(terminus.capabilities):
        raise not_implemented("the topic capability for a queue's address", "use the address /topic/KEY")


def echoed(terminus: object) -> p.Terminus | None:
    """The client's own end of a link, which it expects to see in the answer."""
    return type(terminus)(terminus.address) if isinstance(terminus, p.Source | p.Target) else None
