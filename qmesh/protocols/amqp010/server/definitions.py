"""Declaring, binding, querying and deleting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from qmesh.broker import ExchangeDefinition, IQueue, ResourceLockedError
from qmesh.protocols.amqp010.server.arguments import ALTERNATE, queue_arguments
from qmesh.protocols.amqp010.server.codec import neutral_value
from qmesh.protocols.amqp010.server.errors import check_not_qmf, not_implemented
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.errors import ErrorCode, SessionError
from qmesh.protocols.amqp010.wire.values import encode_map

if TYPE_CHECKING:
    from qmesh.protocols.amqp010.server.session import Session

_SELECTOR = "x-filter-jms-selector"
_REROUTING = "the moving of a deleted queue's messages to its alternate exchange"


class Definitions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._connection = session.connection
        self._core = session.core
        self._host = session.core.host
        self._topology = self._host.topology
        self._claimed: WeakSet[IQueue] = WeakSet()
        """This session's exclusive queues. One that isn't auto-delete outlives the session, and a restart."""

    def check_no_selector(self, arguments: Mapping[str, Any]) -> None:
        if arguments.get(_SELECTOR) and not self._connection.applies_selectors:
            raise not_implemented(_SELECTOR, "filter in the client, or bind to a headers exchange")

    # Exchanges

    def declare_exchange(self, method: m.ExchangeDeclare) -> None:
        name, alternate = method.exchange, method.alternate_exchange
        check_not_qmf(name)
        table = neutral_value(method.arguments) | ({ALTERNATE: alternate} if alternate else {})
        if not method.passive:
            self._core.access.check_declare_exchange(name, table)  # also if it exists
            _check_not_default(name)
        if method.passive or name in self._topology.exchanges:
            existing = self._topology.exchange(name)
            if method.type not in ("", existing.definition.type):
                raise SessionError(ErrorCode.NOT_ALLOWED, f"{existing} is of type {existing.definition.type!r}")
            if alternate and alternate != existing.alternate:
                raise SessionError(ErrorCode.NOT_ALLOWED, f"{existing} has another alternate exchange")
            return
        if name.startswith(("amq.", "qpid.")):
            raise SessionError(ErrorCode.NOT_ALLOWED, f"{name!r} starts with 'amq.' or 'qpid.', which are reserved")
        if alternate:
            self._topology.exchange(alternate)
        self._core.declare_exchange(
            ExchangeDefinition(
                name=name, type=method.type, durable=method.durable, auto_delete=method.auto_delete, table=table
            )
        )

    def delete_exchange(self, method: m.ExchangeDelete) -> None:
        _check_not_default(method.exchange)
        self._core.delete_exchange(method.exchange, method.if_unused, must_exist=True)

    def query_exchange(self, method: m.ExchangeQuery) -> m.ExchangeQueryResult:
        check_not_qmf(method.name)
        if (exchange := self._topology.exchanges.get(method.name)) is None:
            return m.ExchangeQueryResult(not_found=True)
        definition = exchange.definition
        return m.ExchangeQueryResult(definition.type, definition.durable, arguments=_shown(definition.table))

    # Queues

    def readable_queue(self, name: str) -> IQueue:
        return self._core.readable_queue(_named(name))

    def declare_queue(self, method: m.QueueDeclare) -> None:
        """If the queue exists, the specification has all but `exclusive` ignored."""
        if not method.passive:
            self._core.access.check_declare_queue(method.queue, {})  # also if it exists
        if method.passive or _named(method.queue) in self._host.queues:
            queue = self._core.queue(_named(method.queue))
            queue.touch()
        else:
            arguments = queue_arguments(neutral_value(method.arguments), method.alternate_exchange)
            if method.alternate_exchange:
                self._topology.exchange(method.alternate_exchange)
                if method.auto_delete:
                    raise not_implemented(_REROUTING, "declare it without auto-delete or an alternate exchange")
            queue = self._core.declare_queue(
                method.queue,
                durable=method.durable,
                exclusive=method.exclusive and method.auto_delete,
                auto_delete=method.auto_delete and not method.exclusive,
                arguments=arguments,
            )
        if method.exclusive and queue not in self._claimed:
            if method.passive:
                raise ResourceLockedError(f"{queue} is not this session's, so it can't be exclusive")
            self._claimed.add(self._core.claim(queue.name))

    def release_claims(self) -> None:
        for queue in list(self._claimed):
            self._core.release_claim(queue)
            if queue.definition.owner is not None:
                self._connection.deleted_queues.add(queue)
                self._core.release_queue(queue)
        self._claimed.clear()

    def delete_queue(self, method: m.QueueDelete) -> None:
        self._core.access.check_delete(method.queue)  # before any other refusal
        queue = self._core.queue(_named(method.queue))
        if ALTERNATE in queue.definition.table and queue.message_count():
            raise not_implemented(_REROUTING, f"consume or purge {queue} first")
        self._core.delete_queue(queue.name, method.if_unused, method.if_empty)
        self._connection.deleted_queues.add(queue)

    def purge_queue(self, method: m.QueuePurge) -> None:
        self._core.purge_queue(_named(method.queue))

    def query_queue(self, method: m.QueueQuery) -> m.QueueQueryResult:
        """A missing queue is a result with no name."""
        if (queue := self._host.queues.get(method.queue)) is None:
            return m.QueueQueryResult()
        definition, is_owned = queue.definition, queue.definition.owner is not None
        return m.QueueQueryResult(
            queue=queue.name,
            alternate_exchange=queue.arguments.dead_letter_exchange,
            durable=definition.survives_restart,
            exclusive=is_owned or queue in self._session.broker.connections.claims,
            auto_delete=is_owned or definition.auto_delete,
            arguments=_shown(definition.table),
            message_count=min(queue.message_count(), m.UNLIMITED),
            subscriber_count=len(queue.subscriptions) + len(queue.browsers),
        )

    # Bindings

    def bind(self, method: m.ExchangeBind) -> None:
        check_not_qmf(method.exchange)
        self.check_no_selector(method.arguments)
        key = _key_of(method)
        if not method.exchange and key == method.queue:
            self._core.queue(_named(method.queue))  # every queue has this binding already
            return
        _check_not_default(method.exchange)
        self._core.bind(method.exchange, _named(method.queue), key, _binding_table(method.arguments))

    def unbind(self, method: m.ExchangeUnbind) -> None:
        """exchange.unbind has no arguments, so it removes every binding with that key."""
        self._core.access.check_bind(method.exchange, method.queue)  # also if there is none
        _check_not_default(method.exchange)
        queue, exchange = self._core.queue(_named(method.queue)), self._topology.exchange(method.exchange)
        keys = {_key_of(method)}
        if not method.binding_key and exchange.definition.type in ("fanout", "headers"):
            keys = {"", queue.name}  # where keys don't route, clients mix up an empty one with none
        for binding in self._topology.bindings_to(queue):
            if binding.source is exchange and binding.key in keys:
                self._core.unbind(exchange.name, queue.name, binding.key, binding.table)

    def query_binding(self, method: m.ExchangeBound) -> m.ExchangeBoundResult:
        """Each criterion is judged among the queue's bindings if it has any to that exchange, and else among all."""
        check_not_qmf(method.exchange)
        exchange, queue = self._topology.exchanges.get(method.exchange), self._host.queues.get(method.queue)
        result = m.ExchangeBoundResult(exchange is None, bool(method.queue) and queue is None)
        if exchange is None:
            return result
        key, table = method.binding_key, _binding_table(method.arguments)
        if not exchange.name:
            result.key_not_matched = bool(key) and (key != queue.name if queue else key not in self._host.queues)
            result.args_not_matched = bool(table)
            return result
        own = [each for each in self._topology.bindings_to(queue) if each.source is exchange] if queue else []
        candidates = own or exchange.bindings
        result.queue_not_matched = queue is not None and not own
        result.key_not_matched = bool(key) and not any(each.key == key for each in candidates)
        result.args_not_matched = bool(table) and not any(each.table == table for each in candidates)
        return result


def _named(queue: str) -> str:
    if not queue:
        raise SessionError(ErrorCode.ILLEGAL_ARGUMENT, "a queue needs a name: in AMQP 0-10 the client chooses it")
    return queue


def _check_not_default(exchange: str) -> None:
    if not exchange:
        raise SessionError(ErrorCode.INVALID_ARGUMENT, "the default exchange can't be changed: name another")


def _key_of(method: m.ExchangeBind | m.ExchangeUnbind) -> str:
    return method.queue if method.binding_key is None else method.binding_key


def _binding_table(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An empty selector is none. Another is kept, since JMS tells by it whether a durable subscription has changed."""
    return {name: neutral_value(value) for name, value in arguments.items() if name != _SELECTOR or value}


def _shown(table: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments to show in a query result. Another protocol may have declared some that 0-10 can't carry."""
    try:
        encode_map(table)
    except ValueError as error:
        raise SessionError(ErrorCode.PRECONDITION_FAILED, f"its arguments can't be shown: {error}") from None
    return dict(table)
