"""How 0-10 carries what other protocols have as plain text: a message's id, its type, and where replies go."""

import re
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from qmesh.protocols.amqp010.wire.properties import ReplyTo

TYPE_HEADER = "x-jms-type"  # where Qpid keeps it
MESSAGE_ID_HEADER = "x-message-id"  # for an id that isn't a UUID

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EXCHANGE_ADDRESS = re.compile(r"/exchange/([^/]+)/(.*)", re.DOTALL)


def put_id_and_type(
    headers: Mapping[str, Any], message_id: str | None, type: str | None
) -> tuple[UUID | None, dict[str, Any]]:
    """The id's property, and the headers with whatever has no property."""
    uuid = UUID(message_id) if _UUID.fullmatch(message_id or "") else None
    extras = {TYPE_HEADER: type, MESSAGE_ID_HEADER: None if uuid else message_id}
    return uuid, {**headers, **{name: text for name, text in extras.items() if text is not None}}


def take_id_and_type(headers: dict[str, Any], uuid: UUID | None) -> tuple[str | None, str | None]:
    """The reverse of `put_id_and_type`. It removes them from `headers`."""

    def take(name: str) -> str | None:
        return headers.pop(name) if isinstance(headers.get(name), str) else None

    return str(uuid) if uuid else take(MESSAGE_ID_HEADER), take(TYPE_HEADER)


def address_of(reply_to: ReplyTo | None) -> str | None:
    if reply_to is None:
        return None
    return f"/exchange/{reply_to.exchange}/{reply_to.routing_key}" if reply_to.exchange else reply_to.routing_key


def reply_to_of(address: str | None) -> ReplyTo | None:
    if address is None:
        return None
    match = _EXCHANGE_ADDRESS.fullmatch(address)
    return ReplyTo(*match.groups()) if match else ReplyTo("", address)
