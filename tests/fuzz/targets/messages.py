"""The framers and the object codec of `qmesh.net`, events, and what a broker tells a name server."""

from datetime import UTC, datetime
from functools import partial

import attrs
import msgspec

from qmesh.events import Event, codec
from qmesh.events.errors import UndecodableEvent
from qmesh.nameserver.registration import check_advertised
from qmesh.nameserver.routes import queues_by_topic
from qmesh.net import (
    DecoderError,
    DelimiterBasedFrameDecoder,
    EmbeddedChannel,
    LengthFieldBasedFrameDecoder,
    ObjectCodec,
)
from qmesh.protocols.rocketmq.wire.bodies import RegisterBroker, TopicConfig, TopicConfigs
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.fastjson import decode_body, encode_body
from tests.fuzz.harness import Parser, Target, stream_parser, text_parser


@attrs.frozen
class Like:
    post: int
    tags: list[str]


class Note(msgspec.Struct):
    text: str
    numbers: list[int]
    extras: dict[str, float]


def passed_on(make_handler, reads):
    channel = EmbeddedChannel(make_handler())
    try:
        channel.write_inbound(*reads)
    finally:
        yield from channel.inbound


def framer(make_handler, sample):
    return stream_parser(partial(passed_on, make_handler), DecoderError, lambda _: [sample * 3])


def read_object(frame):
    return list(passed_on(partial(ObjectCodec, Note), [frame]))


def sample_events(_):
    return [codec.encode(Event("like", 1, "me", Like(7, ["é"]), id="a", time=datetime.fromtimestamp(1, UTC)))]


def read_registration(body):
    queues_by_topic("b", decode_body(body, RegisterBroker).topic_config_serialize_wrapper.topic_config_table)


def sample_registrations(_):
    return [encode_body(RegisterBroker(TopicConfigs({name: TopicConfig(name, 4, 4) for name in "ab"})))]


TARGET = Target(
    framer(partial(LengthFieldBasedFrameDecoder, 300, strip=4), b"\0\0\0\2ab"),
    framer(partial(LengthFieldBasedFrameDecoder, 300, offset=2, width=3, adjustment=-5), b"ab\0\0\7cd"),
    framer(partial(DelimiterBasedFrameDecoder, 30), b"a\r\nbc\n"),
    framer(partial(DelimiterBasedFrameDecoder, 30, b"END", b"\0", strip=False), b"aENDb\0"),
    Parser(read_object, DecoderError, lambda _: [msgspec.msgpack.encode(Note("a", [1, 2**40], {"b": 1.5}))]),
    Parser(codec.decode, UndecodableEvent, sample_events),
    Parser(partial(codec.decode, event_type=Like), UndecodableEvent, sample_events),
    Parser(read_registration, Refusal, sample_registrations),
    text_parser(partial(check_advertised, name_servers=["192.0.2.1:1"]), Refusal, ["h:1", "::1:2", "[::]:3"]),
)
