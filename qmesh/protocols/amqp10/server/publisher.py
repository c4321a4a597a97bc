"""Checks a link's messages for the core, decoding no more of each than the broker must act on."""

from __future__ import annotations

from datetime import datetime

from qmesh.broker import NO_TTL, Message, PublishAddress
from qmesh.broker.queues.arguments import TTL_MS_MAX
from qmesh.broker.session.session import Session
from qmesh.protocols.amqp10.server.addresses import checked_name, parse_address
from qmesh.protocols.amqp10.server.nodes import Node
from qmesh.protocols.amqp10.server.payloads import DEFAULT_PRIORITY, FORMAT, route_prefix
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.sections import (
    DATA,
    DELIVERY_ANNOTATIONS,
    FOOTER,
    HEADER,
    PROPERTIES,
    Header,
    Properties,
    Sections,
    find_sections,
    has_user_or_expiry,
)
from qmesh.protocols.amqp10.wire.values import epoch_ms

_Route = tuple[PublishAddress, bytes]
"""Where a message goes, and the start of a payload that says so."""

BYTES_BEFORE_BODY_MAX = 128 * 1024  # since those may have to be decoded

_HEADER_BYTES_KEPT = 64


class Publisher:
    def __init__(self, core: Session, node: Node) -> None:
        self._node = node
        self._access = core.access
        self._scheduler = core.broker.scheduler
        address = node.address
        self._fixed_route = _route(address.exchange, address.key) if address and address.key is not None else None
        self._header, self._ttl_and_priority = b"", (NO_TTL, DEFAULT_PRIORITY)  # the latest, since most are alike

    def check(self, message: bytes) -> tuple[PublishAddress, Message]:
        """Raises `AmqpError` or `BrokerError` if it is refused."""
        ttl_ms, priority, body_bytes = NO_TTL, DEFAULT_PRIORITY, 0
        route = self._fixed_route
        needs_decoding = False
        for kind, start, value_at, content_at, end in find_sections(message):
            if kind >= DATA:
                if kind != FOOTER:
                    body_bytes += end - content_at
            elif end > BYTES_BEFORE_BODY_MAX:
                raise AmqpError(
                    Condition.RESOURCE_LIMIT_EXCEEDED,
                    f"properties and annotations may take {BYTES_BEFORE_BODY_MAX} bytes: move large values to the body",
                )
            elif kind == HEADER:
                is_known = message[start:end] == self._header
                ttl_ms, priority = self._ttl_and_priority if is_known else self._read_header(message[start:end])
            elif kind == PROPERTIES:
                needs_decoding = needs_decoding or has_user_or_expiry(message, value_at, end)
            elif kind == DELIVERY_ANNOTATIONS:
                needs_decoding = True
        if needs_decoding or route is None:
            sections = Sections(message)
            properties = sections.fields(Properties)
            if properties.user_id:
                self._access.check_user_id(properties.user_id.decode(errors="surrogateescape"))
            ttl_ms = self._shorter_ttl(ttl_ms, properties.absolute_expiry_time)
            route = route or self._route_by(properties)
            message = sections.replacing(DELIVERY_ANNOTATIONS, b"")  # they are for this hop alone
        queue = self._node.queue
        if queue is not None and queue.deleted:
            raise AmqpError(Condition.RESOURCE_DELETED, f"{queue} was deleted")
        address, prefix = route
        return address, Message(FORMAT, prefix + message, body_bytes, ttl_ms, priority)

    def _read_header(self, section: bytes) -> tuple[int, int]:
        header = Sections(section).fields(Header)
        found = (
            NO_TTL if header.ttl is None else header.ttl,
            DEFAULT_PRIORITY if header.priority is None else header.priority,
        )
        if len(section) <= _HEADER_BYTES_KEPT:
            self._header, self._ttl_and_priority = section, found
        return found

    def _shorter_ttl(self, ttl_ms: int, expiry: datetime | int | None) -> int:
        expiry_ms = epoch_ms(expiry) if isinstance(expiry, datetime) else expiry
        if not expiry_ms:  # some clients write 0 for none
            return ttl_ms
        remaining_ms = self._scheduler.from_client(expiry_ms) - self._scheduler.now_ms()
        return min(max(remaining_ms, 0), TTL_MS_MAX if ttl_ms == NO_TTL else ttl_ms)

    def _route_by(self, properties: Properties) -> _Route:
        address = self._node.address
        if address is None:
            if not properties.to:
                raise AmqpError(Condition.INVALID_FIELD, "this link's target has no address, so a message needs a 'to'")
            address = parse_address(properties.to)
        return _route(address.exchange, checked_name(properties.subject or "") if address.key is None else address.key)


def _route(exchange: str, key: str) -> _Route:
    return PublishAddress(exchange, key), route_prefix(exchange, key)
