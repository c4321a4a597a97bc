import itertools
import random

from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.decoder import Acceptances, Frame, ProtocolHeader, Transfers, decode
from qmesh.protocols.amqp10.wire.errors import AmqpError
from qmesh.protocols.amqp10.wire.frames import AMQP_HEADER, FRAME_START, HEARTBEAT_FRAME, TransferEncoder, encode_frame
from qmesh.testing import TestCase

PERFORMATIVES = [
    p.SaslMechanisms(("PLAIN", "ANONYMOUS")),
    p.SaslInit("PLAIN", b"\0a\0b"),
    p.SaslOutcome(0),
    p.Open("me", "vhost:a", 512, 7, 1000, offered_capabilities=("A",), properties={"a": 1}),
    p.Begin(remote_channel=0, next_outgoing_id=0, incoming_window=1, outgoing_window=2),
    p.Attach("l" * 300, 3, p.RECEIVER, source=p.Source("q", default_outcome=p.Modified(True)), target=p.Target()),
    p.Flow(incoming_window=1, next_outgoing_id=2, outgoing_window=3, handle=0, link_credit=0, drain=True),
    p.Transfer(1, 2, b"tag", 0, more=True),
    p.Disposition(p.RECEIVER, 1, 2, True, p.Rejected(p.Error("a:b", "why"))),
    p.Detach(1, True),
    p.End(),
    p.Close(p.Error("a:b")),
]


def framed(body, channel=0, extension=b""):
    return FRAME_START.pack(8 + len(extension) + len(body), 2 + len(extension) // 4, 0, channel) + extension + body


def listed(code, items, is_long):
    content = b"".join(items)
    if is_long:
        return bytes((0, 0x53, code, 0xD0)) + (len(content) + 4).to_bytes(4) + len(items).to_bytes(4) + content
    return bytes((0, 0x53, code, 0xC0, len(content) + 1, len(items))) + content


def uint(rng, number):
    return rng.choice([b"\x70" + number.to_bytes(4), b"\x52" + number.to_bytes(), *[b"\x43"] * (number == 0)])


def decoded(*reads):
    commands, unread = [], b""
    for data in reads:
        unread += data
        unread = unread[decode(unread, 0, commands)[0] :]
    assert not unread
    return commands


def meaning(commands):
    """The same, whether the decoder took its shortcuts or not."""
    items = []
    for command in commands:
        match command:
            case Transfers(channel, handle, transfers):
                items += [(channel, handle, *transfer) for transfer in transfers]
            case Acceptances(channel, ranges):
                items += [(channel, *each) for each in ranges]
            case Frame(channel, p.Transfer(handle, id, _, 0, settled, False, _, None, False, False), payload):
                items.append((channel, handle, id, settled, payload))
            case Frame(channel, p.Disposition(p.RECEIVER, first, last, True, p.Accepted())):
                items.append((channel, first, first if last is None else last))
            case _:
                items.append(command)
    return items


class DecoderTests(TestCase):
    def test_performatives_round_trip(self):
        for each in PERFORMATIVES:
            self.assertEqual(decoded(encode_frame(5, each, b"rest")), [Frame(5, each, b"rest")])

    def test_any_split_means_the_same(self):
        encoder = TransferEncoder(1, 2, False, 512)
        data = b"".join(
            [
                *(encode_frame(0, each) for each in PERFORMATIVES),
                AMQP_HEADER,
                HEARTBEAT_FRAME,
                *(encoder.frame(number, b"m") for number in range(3)),
                *encoder.frames(3, bytes(600)),
                *(encode_frame(1, p.Disposition(p.RECEIVER, number, None, True, p.Accepted())) for number in range(3)),
            ]
        )
        whole = decoded(data)
        self.assertEqual(
            [type(each) for each in whole[-5:]], [ProtocolHeader, Transfers, Frame, Transfers, Acceptances]
        )
        for cut in range(len(data)):
            self.assertEqual(meaning(decoded(data[:cut], data[cut:])), meaning(whole), cut)
        self.assertEqual(meaning(decoded(*(bytes([each]) for each in data))), meaning(whole))

    def test_the_shortcuts_agree_with_the_long_way(self):
        """An extended header sends a frame the long way."""
        shortcuts = 0
        for seed in range(1500):
            rng = random.Random(seed)
            flag = lambda rng=rng: rng.choice([b"\x40", b"\x42", b"\x42", b"\x41"])  # noqa: E731
            first, second = (uint(rng, rng.choice([0, 200])) for _ in range(2))
            if seed % 2:
                state = rng.choice([b"\x40", b"\x40", b"\x00\x53\x24\x45"])
                items = [first, second, b"\xa0\x02ab", uint(rng, rng.choice([0, 0, 0, 1])), flag(), flag()]
                items += [rng.choice([b"\x40", b"\x50\x01"]), state, flag(), flag(), flag()]
                body = listed(0x14, items[: rng.randint(3, 11)], rng.random() < 0.5) + b"payload"
            else:
                state = b"\x00\x53" + rng.choice([b"\x24\x45", b"\x24\xc0\x01\x00", b"\x26\x45"])
                role = rng.choice([b"\x41", b"\x41", b"\x42"])
                items = [role, first, rng.choice([second, b"\x40"]), rng.choice([b"\x41", flag()]), state, flag()]
                body = listed(0x15, items[: rng.randint(4, 6)], rng.random() < 0.5)
            usual, long_way = decoded(framed(body, 3)), decoded(framed(body, 3, bytes(4)))
            self.assertIsInstance(long_way[0], Frame)
            self.assertEqual(meaning(usual), meaning(long_way), seed)
            shortcuts += not isinstance(usual[0], Frame)
        self.assertGreater(shortcuts, 300)

    def test_symbolic_descriptors(self):
        self.assertEqual(decoded(framed(b"\x00\xa3\x0damqp:end:list\x45")), [Frame(0, p.End())])

    def test_bad_frames(self):
        for data, text in [
            (FRAME_START.pack(2**20, 2, 0, 0), "8 to 131072 bytes"),
            (FRAME_START.pack(4, 2, 0, 0), "8 to 131072 bytes"),
            (FRAME_START.pack(8, 3, 0, 0), "data offset"),
            (framed(b"\x40"), "performative"),
            (framed(p.SaslOutcome(0).encode()), "type 0"),
            (framed(b"\x00\x53\x16\x45"), "handle of Detach"),
            (framed(b"\x00\x53\x16\xc0\x03\x01\x54\xff"), "handle of Detach"),
        ]:
            commands = []
            error = self.assertRaises(AmqpError, decode, encode_frame(0, p.End()) + data, 0, commands)
            self.assertIn(text, str(error))
            self.assertEqual(commands, [Frame(0, p.End())])

    def test_damage_raises_nothing_else(self):
        frames = [encode_frame(0, each) for each in PERFORMATIVES] + [TransferEncoder(0, 0, True, 512).frame(1, b"m")]
        rng = random.Random(1)
        for frame, _ in itertools.product(frames, range(200)):
            data = bytearray(frame)
            data[rng.randrange(len(data))] = rng.randrange(256)
            try:
                decode(bytes(data), 0, [])
            except AmqpError as error:
                self.assertIn(error.condition, ("amqp:decode-error", "amqp:connection:framing-error"))
