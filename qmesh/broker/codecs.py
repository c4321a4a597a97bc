"""The neutral form of a message, and the codecs through which protocols convert to and from it."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import attrs
from zope.interface import Interface

from qmesh.broker.errors import UnconvertibleError
from qmesh.broker.message import Format, Message


@attrs.define(kw_only=True)
class NeutralMessage:
    body: bytes
    exchange: str = ""
    routing_key: str = ""
    """RocketMQ's tag."""
    extra_keys: tuple[str, ...] = ()
    """Further keys that it was routed with, such as AMQP's CC."""
    headers: dict[str, Any] = attrs.Factory(dict)
    """Values are None, bool, int, float, Decimal, str, bytes, aware datetimes, and lists and dicts of those."""
    persistent: bool = True
    priority: int | None = None
    ttl_ms: int | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    message_id: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    timestamp: datetime | None = None
    type: str | None = None
    user_id: str | None = None
    app_id: str | None = None


@attrs.frozen(kw_only=True)
class Amendment:
    """What the core changes when it dead-letters or delays a message. None leaves a field as it is."""

    headers: Mapping[str, Any]
    """Added or replaced. Their integers should be written 64 bits wide."""
    exchange: str | None = None
    routing_key: str | None = None
    """A new key also ends the extra keys."""
    clears_ttl: bool = False


class ICodec(Interface):
    """Knows one `Format`, and gets only payloads that its protocol has accepted. Any thread may call it."""

    def decode(message: Message) -> NeutralMessage:
        """Raises `UnconvertibleError`."""

    def encode(neutral: NeutralMessage) -> Message:
        """Raises `UnconvertibleError`, naming what the format can't carry."""


class IAmendingCodec(ICodec):
    """A codec whose format can hold any header, and so a dead letter's history."""

    def amend(message: Message, amendment: Amendment) -> Message:
        """A new message that differs in nothing else."""


class IKeyedCodec(ICodec):
    """A codec whose messages are routed after they are stored, so that it must find a key by itself."""

    def routing_key(message: Message) -> str:
        """Without the cost of decoding, and also of a message that `decode` would refuse."""


class ILenientCodec(ICodec):
    """A codec whose protocol stores parts of a message unchecked, so that they may prove unreadable."""

    def salvage(message: Message) -> NeutralMessage:
        """As `decode`, but leaving those parts out. `amend` must work on any such message."""


class Codecs:
    """Loads each codec on first use, since a stored message may be in the format of a listener that is off."""

    def __init__(self, load: Callable[[Format], ICodec]) -> None:
        self._load = load
        self._loaded: dict[int, ICodec] = {}

    def __getitem__(self, format: int) -> ICodec:
        if format not in self._loaded:
            self._loaded[format] = self._load(Format(format))
        return self._loaded[format]

    def decode(self, message: Message) -> NeutralMessage:
        return self[message.format].decode(message)

    def salvage(self, message: Message) -> NeutralMessage:
        """Whatever can be read of it: enough to dead-letter a message that no consumer could make sense of."""
        codec = self[message.format]
        return ILenientCodec(codec).salvage(message) if ILenientCodec.providedBy(codec) else codec.decode(message)

    def routing_key(self, message: Message) -> str:
        codec = self[message.format]
        if IKeyedCodec.providedBy(codec):
            return IKeyedCodec(codec).routing_key(message)
        return codec.decode(message).routing_key

    def headers(self, message: Message) -> Mapping[str, Any]:
        """For routing, which goes on without them if they can't be read."""
        try:
            return self.decode(message).headers
        except UnconvertibleError:
            return {}

    def convert(self, message: Message, format: Format) -> Message:
        """The message itself if it is in that format already. Raises `UnconvertibleError`."""
        if message.format == format:
            return message
        converted = self[format].encode(self.decode(message))
        converted.time_ms, converted.position = message.time_ms, message.position
        return converted

    def amend(self, message: Message, amendment: Amendment) -> Message:
        """A message whose format can't be amended moves to the first one that can, and can carry it."""
        refusal = UnconvertibleError("no protocol can hold the headers of a dead letter")
        for format in (Format(message.format), *Format):
            codec = self[format]
            if IAmendingCodec.providedBy(codec):
                try:
                    return IAmendingCodec(codec).amend(self.convert(message, format), amendment)
                except UnconvertibleError as error:
                    refusal = error
        raise refusal
