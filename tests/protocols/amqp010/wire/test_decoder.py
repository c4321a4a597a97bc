import contextlib
import random

from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Call, Decoder, Limits, Oversized, Transfers
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.frames import FRAME_START, TransferEncoder, frame
from qmesh.protocols.amqp010.wire.properties import decode_header, encode_header
from qmesh.testing import TestCase
from tests.protocols.amqp010.wire import samples

TRANSFER = m.MessageTransfer("x")


def decode(*reads, **limits):
    decoder, unread, items = Decoder(Limits(**limits)), b"", []
    for data in reads:
        unread += data
        unread = unread[decoder.decode(unread, 0, items) :]
    return items


def transfer(body, channel=1, header=b"head", limit=65535):
    return TransferEncoder(channel, TRANSFER, limit=limit).encode(header, body)


def frames_of(data):
    while data:
        size = FRAME_START.unpack_from(data)[2]
        yield data[:size]
        data = data[size:]


class DecoderTests(TestCase):
    def test_the_bytes_of_a_control_and_a_command(self):
        self.assertEqual(
            frame(2, m.SessionAttach(b"s", True)).hex(" ", -4), "0f000013 00000002 00000000 02010300 000173"
        )
        self.assertEqual(frame(2, m.QueuePurge("q"), True).hex(" ", -4), "0f010014 00010002 00000000 08030101 01000171")

    def test_every_method_round_trips(self):
        chance = random.Random(1)
        for kind in [*m.CONTROLS.values(), *m.COMMANDS.values()] * 5:
            method = samples.packed(chance, kind)
            sync = isinstance(method, m.Command) and chance.random() < 0.5
            expected = Transfers(3, [(method, b"", b"")], sync) if kind is m.MessageTransfer else Call(3, method, sync)
            self.assertEqual(decode(frame(3, method, sync, chance.choice([20, 65535]))), [expected])

    def test_headers_round_trip(self):
        for seed in range(200):
            header = samples.header(random.Random(seed))
            self.assertEqual(decode_header(encode_header(header)), header, seed)

    def test_any_split(self):
        accept = m.MessageAccept(((4, 9),))
        data = transfer(b"one") + transfer(b"") + transfer(b"x" * 50, limit=32) + frame(1, accept) + transfer(b"two", 2)
        bodies = [(TRANSFER, b"head", body) for body in (b"one", b"", b"x" * 50, b"two")]
        for cut in range(len(data)):
            self.assertEqual(
                decode(data[:cut], data[cut:]), [Transfers(1, bodies[:3]), Call(1, accept), Transfers(2, bodies[3:])]
            )

    def test_channels_and_tracks_interleave(self):
        control = frame(1, m.SessionFlush())
        pairs = zip(frames_of(transfer(b"a", 1)), frames_of(transfer(b"b", 2)), strict=True)
        items = decode(b"".join(control + one + other for one, other in pairs))
        self.assertEqual(items[:3], [Call(1, m.SessionFlush())] * 3)
        self.assertEqual([(each.channel, each.messages[0][2]) for each in items[3:]], [(1, b"a"), (2, b"b")])

    def test_a_body_beyond_the_limit_is_skipped(self):
        for limit in 32, 65535:
            items = decode(transfer(b"x" * 101, limit=limit) + transfer(b"x" * 100, limit=limit), body_bytes_max=100)
            self.assertEqual(items, [Oversized(1, 101), Transfers(1, [(TRANSFER, b"head", b"x" * 100)])])

    def test_refusals(self):
        command, header, body = frames_of(transfer(b"x"))
        unfinished = b"".join(next(frames_of(transfer(b"x", channel))) for channel in range(100))
        for data, limits in [
            (transfer(b"x" * 5000)[:60], {"frame_bytes_max": 4096}),
            (transfer(b"", header=b"h" * 101), {"segment_bytes_max": 100}),
            (unfinished, {"body_bytes_max": 100, "segment_bytes_max": 100}),
            (b"GET / HTTP/1.1\r\n", {}),
            (body, {}),
            (command + header + header, {}),
            (command + command, {}),
            (b"\x0b" + frame(1, m.TxCommit())[1:] + header + body, {}),
        ]:
            self.assertRaises(ProtocolError, decode, data, **limits)

    def test_damage_raises_nothing_else(self):
        whole = transfer(b"body") + frame(0, m.ConnectionStartOk({"k": [1, {"a": "b"}]})) + frame(1, m.MessageAccept())
        survived = 0
        for seed in range(2000):
            chance, data = random.Random(seed), bytearray(whole)
            data[chance.randrange(len(data))] = chance.getrandbits(8)
            with contextlib.suppress(ProtocolError):
                survived += bool(decode(bytes(data)))
        self.assertTrue(0 < survived < 2000)
