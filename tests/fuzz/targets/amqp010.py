"""AMQP 0-10: frames, methods, headers, maps and sets of ids."""

from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Call, Decoder, Limits, Transfers
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.frames import TransferEncoder, frame
from qmesh.protocols.amqp010.wire.properties import decode_header, encode_header
from qmesh.protocols.amqp010.wire.ranges import ids_in
from qmesh.protocols.amqp010.wire.values import amend_map, check_map, decode_map, encode_map
from tests.fuzz.harness import Parser, Target, commands_in, stream_parser
from tests.protocols.amqp010.wire import samples


def read_frames(reads):
    decoder = Decoder(Limits(frame_bytes_max=4096, body_bytes_max=200, segment_bytes_max=4096))
    for command in commands_in(reads, lambda data, out: (decoder.decode(data, 0, out), decoder.needed)):
        match command:
            case Transfers(channel, messages):
                yield from ((channel, message) for message in messages)
            case Call(_, m.MessageAccept(ranges)):
                yield command, ids_in(ranges, dict.fromkeys(range(9)), near=9)
            case _:
                yield command


def sample_frames(chance):
    for kind in [*m.CONTROLS.values(), *m.COMMANDS.values()]:
        yield frame(1, samples.packed(chance, kind), limit=chance.choice([40, 4096]))
    yield frame(1, m.MessageAccept(((1, 3),)))
    for size, limit in (0, 4096), (9, 4096), (99, 60), (201, 4096):
        encoder = TransferEncoder(1, samples.packed(chance, m.MessageTransfer), limit=limit)
        yield encoder.encode(encode_header(samples.header(chance)), bytes(size)) * 2


def read_header(data):
    header = decode_header(data)
    assert decode_header(encode_header(header)) == header
    read_map(header.message.application_headers or b"")


def read_map(data):
    check_map(data)
    try:
        assert decode_map(amend_map(data, {"a": 1}))["a"] == 1
        decode_map(data)
    except ProtocolError as error:
        raise AssertionError("a map that was accepted can't be read") from error


def sample_maps(chance):
    return [encode_map(samples.table(chance)) for _ in range(20)]


TARGET = Target(
    stream_parser(read_frames, ProtocolError, sample_frames),
    Parser(read_header, ProtocolError, lambda chance: [encode_header(samples.header(chance)) for _ in range(9)]),
    Parser(read_map, ProtocolError, sample_maps),
    Parser(decode_map, ProtocolError, sample_maps),
)
