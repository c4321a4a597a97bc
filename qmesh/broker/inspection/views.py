"""Messages as people see them, whatever protocol they came by. Decoding can be slow, so this runs off the loop."""

import base64
import codecs
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from qmesh.broker.errors import UnconvertibleError
from qmesh.broker.inspection.pages import PAGE_BYTES_MAX, Paging, View
from qmesh.broker.messages.codecs import Codecs, NeutralMessage
from qmesh.broker.messages.message import Message

_PROPERTIES = (
    *("message_id", "correlation_id", "reply_to", "type", "content_type", "content_encoding"),
    *("user_id", "app_id", "priority", "ttl_ms", "persistent"),
)

Decoded = NeutralMessage | UnconvertibleError


class Viewer:
    """Describes the messages of one page, and knows when that is full."""

    def __init__(self, codecs: Codecs, paging: Paging) -> None:
        self._codecs = codecs
        self._body_bytes = paging.body_bytes
        self._room_bytes = PAGE_BYTES_MAX
        self.room = paging.limit
        """How many more the page can take."""

    def decode(self, message: Message) -> Decoded:
        try:
            return self._codecs.decode(message)
        except UnconvertibleError as error:
            return error

    def view(self, message: Message, decoded: Decoded | None = None) -> View:
        decoded = decoded or self.decode(message)
        neutral = decoded if isinstance(decoded, NeutralMessage) else NeutralMessage(body=b"")
        body_bytes = len(neutral.body) if neutral is decoded else message.body_bytes
        shown = neutral.body[: self._body_bytes]
        self._room_bytes -= len(shown) + max(len(message.payload) - message.body_bytes, 0)
        self.room = self.room - 1 if self._room_bytes > 0 else 0
        properties = {name: getattr(neutral, name) for name in _PROPERTIES} | {
            "timestamp_ms": neutral.timestamp and round(neutral.timestamp.timestamp() * 1000)
        }
        return {
            "position": message.position,
            "stored_ms": message.time_ms,
            "protocol": self._codecs.name_of(message.format),
            "exchange": jsonable(neutral.exchange),
            "routing_key": jsonable(neutral.routing_key),
            "properties": {name: jsonable(value) for name, value in properties.items() if value is not None},
            "headers": jsonable(neutral.headers),
            **_body(shown, is_whole=len(shown) == body_bytes),
            "body_bytes": body_bytes,
            "error": None if neutral is decoded else jsonable(str(decoded)),
        }


def jsonable(value: Any) -> Any:
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case bytes():
            return _body(value, is_whole=True)["body"]
        case Mapping():
            return {str(jsonable(key)): jsonable(each) for key, each in value.items()}
        case list() | tuple():
            return [jsonable(each) for each in value]
        case datetime():
            return value.isoformat()
    is_json = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def _body(data: bytes, is_whole: bool) -> View:
    """A body as text, even if it was truncated within a character, or else as base64."""
    try:
        body, encoding = codecs.getincrementaldecoder("utf-8")().decode(data, final=is_whole), "text"
    except UnicodeError:
        body, encoding = base64.b64encode(data).decode(), "base64"
    return {"body": body, "encoding": encoding, "truncated": not is_whole}
