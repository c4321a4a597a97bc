"""The content header, which carries a message's properties.

class 60 (2) | weight (2) | body size (8) | flags (2) | the properties whose flag is set, from bit 15 down
"""

import struct

from msgspec import Struct

from qmesh.protocols.amqp09.wire.errors import malformed
from qmesh.protocols.amqp09.wire.fields import Blob, LongLong, Octet, Reader, Text, layout
from qmesh.protocols.amqp09.wire.tables import SIZE, check_table

BASIC_CLASS = 60
HEADER_START = struct.Struct(">HHQH")
TRANSIENT, PERSISTENT = 1, 2
DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"

Summary = tuple[int, bool]
"""A message's priority, and whether it needs a scan: see `summarize`."""

_DIRECT_REPLY_TO = DIRECT_REPLY_TO.encode()
_C = ord("C")  # one byte is much quicker to look for than several
_size_at = SIZE.unpack_from


class Properties(Struct, omit_defaults=True, repr_omit_defaults=True):
    """A message's properties. `headers` stays encoded, for `decode_table`, since few readers need it."""

    content_type: Text | None = None
    content_encoding: Text | None = None
    headers: Blob | None = None
    delivery_mode: Octet | None = None
    priority: Octet | None = None
    correlation_id: Text | None = None
    reply_to: Text | None = None
    expiration: Text | None = None
    message_id: Text | None = None
    timestamp: LongLong | None = None
    type: Text | None = None
    user_id: Text | None = None
    app_id: Text | None = None
    cluster_id: Text | None = None


def encode_header(properties: Properties, body_size: int) -> bytes:
    flags, present = 0, []
    for index, (name, field_type) in enumerate(layout(Properties).items()):
        value = getattr(properties, name)
        if value is not None:
            flags |= 0x8000 >> index
            present.append(field_type.write(value))
    return HEADER_START.pack(BASIC_CLASS, 0, body_size, flags) + b"".join(present)


def decode_header(header: bytes) -> Properties:
    reader = Reader(header, HEADER_START.size - 2)
    flags = reader.number(2)
    field_types = enumerate(layout(Properties).values())
    return Properties(*[each.read(reader) if flags & 0x8000 >> index else None for index, each in field_types])


def summarize(header: bytes, flags: int) -> Summary:
    """Check a whole content header without decoding it, and pick out what a broker needs of every message.

    A message needs a scan if the broker must read more: it has an expiration or a user id, asks for a direct reply,
    or may have a CC or BCC header. This runs for each publish, so it is spelled out instead of following the layout.
    """
    at = 14
    needs_scan = False
    priority = 0
    try:
        if flags & 0x8000:  # content_type
            at += header[at] + 1
        if flags & 0x4000:  # content_encoding
            at += header[at] + 1
        if flags & 0x2000:  # headers
            (size,) = _size_at(header, at)
            at += 4 + size
            if size and at <= len(header):
                check_table(header, at - size, at)
                needs_scan = _C in header and (b"\x02CC" in header or b"\x03BCC" in header)
        if flags & 0x1000:  # delivery_mode
            at += 1
        if flags & 0x0800:  # priority
            priority = header[at]
            at += 1
        if flags & 0x0400:  # correlation_id
            at += header[at] + 1
        if flags & 0x0200:  # reply_to
            needs_scan |= header.startswith(_DIRECT_REPLY_TO, at + 1)
            at += header[at] + 1
        if flags & 0x0100:  # expiration
            needs_scan = True
            at += header[at] + 1
        if flags & 0x0080:  # message_id
            at += header[at] + 1
        if flags & 0x007F:
            if flags & 0x0040:  # timestamp
                at += 8
            if flags & 0x0020:  # type
                at += header[at] + 1
            if flags & 0x0010:  # user_id
                needs_scan = True
                at += header[at] + 1
            if flags & 0x0008:  # app_id
                at += header[at] + 1
            if flags & 0x0004:  # cluster_id
                at += header[at] + 1
            if flags & 0x0003:
                raise malformed("a content header flags a property that does not exist")
    except (IndexError, struct.error):
        raise malformed("a property runs past the end of its content header") from None
    if at != len(header):
        raise malformed("a content header's size does not match its properties")
    return priority, needs_scan
