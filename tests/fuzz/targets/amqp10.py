"""AMQP 1.0: frames, performatives, values and a message's sections."""

from decimal import Decimal
from uuid import UUID

from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire import sections as s
from qmesh.protocols.amqp10.wire.decoder import decode
from qmesh.protocols.amqp10.wire.errors import AmqpError
from qmesh.protocols.amqp10.wire.frames import AMQP_HEADER, HEARTBEAT_FRAME, TransferEncoder, encode_frame
from qmesh.protocols.amqp10.wire.values import Described, Reader, Symbol, encode, encode_symbols
from tests.fuzz.harness import Parser, Target, commands_in, stream_parser
from tests.protocols.amqp10.wire.test_decoder import PERFORMATIVES, meaning
from tests.protocols.conversion_samples import random_neutral


def read_frames(reads):
    for command in commands_in(reads, lambda data, out: decode(data, 0, out)):
        yield from meaning([command])


def sample_frames(_):
    yield from (encode_frame(1, each) for each in PERFORMATIVES)
    yield AMQP_HEADER + HEARTBEAT_FRAME + encode_frame(1, p.Disposition(p.RECEIVER, 1, 2, True, p.Accepted())) * 2
    for settled in False, True:
        yield b"".join(TransferEncoder(1, 2, settled, 64).frames(3, bytes(50))) * 2


def sample_values(chance):
    yield from (encode(random_neutral(chance).headers) for _ in range(9))
    yield encode([UUID(int=1), Decimal("1.5"), Described(Symbol("a"), {1: 2.0})])
    yield from (encode_symbols(["a", "b"]), b"\xe0\x07\x02\0\x53\x01\x50\x01\x02", b"\x73\0\0\0a", b"\x74\x32\x80\0\1")


def read_message(data):
    for kind, _, value_at, _, end in s.find_sections(data):
        if kind == s.PROPERTIES:
            s.has_user_or_expiry(data, value_at, end)
    sections = s.Sections(data)
    sections.replacing(s.HEADER, sections.fields(s.Header).encode())
    sections.fields(s.Properties)
    for kind in s.DELIVERY_ANNOTATIONS, s.ANNOTATIONS, s.APPLICATION_PROPERTIES, s.FOOTER:
        sections.map(kind)


def sample_messages(chance):
    bodies = [(s.DATA, b"abc"), (s.SEQUENCE, [1]), (s.VALUE, "text"), (s.VALUE, Described(Symbol("a"), 1))]
    for kind, body in bodies * 2:
        neutral = random_neutral(chance)
        properties = s.Properties(neutral.message_id, None, "to", reply_to="/queues/q", creation_time=neutral.timestamp)
        yield b"".join(
            (
                s.Header(True, neutral.priority, neutral.ttl_ms).encode(),
                s.encode_section(s.ANNOTATIONS, {Symbol("x-a"): 1, Symbol("x-opt-headers"): {"b": [1]}}),
                properties.encode(),
                s.encode_section(s.APPLICATION_PROPERTIES, neutral.headers),
                s.encode_section(kind, body),
                encode(Described(Symbol("amqp:footer:map"), {})),
            )
        )


TARGET = Target(
    stream_parser(read_frames, AmqpError, sample_frames),
    Parser(lambda data: Reader(data).value(), AmqpError, sample_values),
    Parser(read_message, AmqpError, sample_messages),
)
