"""A real core and real pipelines on one loop that the test drives, with the test as the client."""

import attrs

from qmesh.protocols.amqp10.server.codec import Amqp10Codec
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.decoder import Acceptances, Frame, Transfers, decode
from qmesh.protocols.amqp10.wire.frames import AMQP_HEADER, FRAME_BYTES_MAX, TransferEncoder, encode_frame
from qmesh.protocols.amqp10.wire.sections import DATA, Header, Sections, encode_section
from tests.protocols.amqp.harness import VersionTestCase
from tests.support.formats import Format

SENDING, RECEIVING = 0, 1  # the usual handles


def message(body=b"m", *sections):
    return b"".join(each if isinstance(each, bytes) else each.encode() for each in sections) + encode_section(
        DATA, body
    )


@attrs.frozen
class Got:
    """The frame that ends a delivery."""

    id: int
    settled: bool
    message: bytes

    @property
    def body(self):
        return b"".join(self.message[start:end] for *_, start, end in Sections(self.message).body)

    @property
    def header(self):
        return Sections(self.message).fields(Header)


class Peer:
    """A client with one session. It hears performatives, `Got`, and `Frame` for a transfer that has more to come."""

    def __init__(self, link):
        self.link = link
        self.next_id = 0
        self.window = 10**6
        self.frames_heard = 0
        self._unread = b""

    def send(self, *performatives, channel=0, payload=b""):
        self.link.write_inbound(b"".join(encode_frame(channel, each, payload) for each in performatives))

    def heard(self):
        self.link.advance(0)
        data, commands, items = self._unread + self.link.read_outbound_bytes(), [], []
        self._unread = data[decode(data, 0, commands)[0] :]
        for command in commands:
            match command:
                case Transfers(_, _, transfers):
                    items += [Got(*each) for each in transfers]
                case Acceptances(_, ranges):
                    items += [p.Disposition(p.RECEIVER, *each, True, p.Accepted()) for each in ranges]
                case Frame(_, performative) if not isinstance(performative, p.Transfer):
                    items.append(performative)
                case _:
                    items.append(command)
        self.frames_heard += sum(isinstance(each, Got | Frame) for each in items)
        return items

    def call(self, performative, **options):
        self.send(performative, **options)
        return self.heard()

    def open(self, **fields):
        self.link.write_inbound(AMQP_HEADER)
        return self.call(p.Open("test", **fields))[1:]

    def begin(self, channel=0):
        begin = p.Begin(next_outgoing_id=self.next_id, incoming_window=self.window, outgoing_window=10**6)
        return self.call(begin, channel=channel)

    def sender(self, target="q", handle=SENDING, **fields):
        target = p.Target(target) if isinstance(target, str | None) else target
        return self.call(p.Attach(f"s{handle}", handle, p.SENDER, target=target, initial_delivery_count=0, **fields))

    def receiver(self, source="q", handle=RECEIVING, **fields):
        source = p.Source(source) if isinstance(source, str) else source
        return self.call(p.Attach(f"r{handle}", handle, p.RECEIVER, source=source, **fields))

    def flow(self, credit=None, count=0, handle=RECEIVING, **fields):
        if credit is not None:
            fields |= {"handle": handle, "delivery_count": count, "link_credit": credit}
        window = {"next_incoming_id": self.frames_heard, "incoming_window": self.window}
        return self.call(p.Flow(**window, next_outgoing_id=0, outgoing_window=1, **fields))

    def consume(self, source="q", credit=1000, **fields):
        self.receiver(source, **fields)
        return self.flow(credit, handle=fields.get("handle", RECEIVING))

    def transfers(self, *messages, handle=SENDING, settled=False, frame_bytes=FRAME_BYTES_MAX):
        encoder, frames = TransferEncoder(0, handle, settled, frame_bytes), []
        for each in messages:
            frames += encoder.frames(self.next_id, each)
            self.next_id = (self.next_id + 1) & p.SERIAL_MASK
        return b"".join(frames)

    def transfer(self, *messages, **options):
        self.link.write_inbound(self.transfers(*messages, **options))
        return self.heard()

    def publish(self, *bodies, **options):
        return self.transfer(*map(message, bodies), **options)

    def settle(self, first, state, last=None):
        return self.call(p.Disposition(p.RECEIVER, first, last, True, state))


def bodies(heard):
    return [each.body for each in heard if isinstance(each, Got)]


def accepted(first, last=None):
    return p.Disposition(p.RECEIVER, first, first if last is None else last, True, p.Accepted())


class ServerTestCase(VersionTestCase):
    version, codecs = "1.0", {Format.AMQP_1_0: Amqp10Codec()}

    def start(self):
        super().start()
        self.peer = self.connect()
        self.peer.sender()

    def dial(self, **options):
        return Peer(self.new_link(**options))

    def connect(self, window=10**6, **fields):
        peer = self.dial()
        peer.window = window
        peer.open(**fields)
        self.assertIsInstance(peer.begin()[0], p.Begin)
        return peer

    def declare(self, name, **arguments):
        table = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
        return self.host.declare_queue(name, None, arguments=table)

    def assert_error(self, heard, kind, condition, text=""):
        """The last thing heard is a `Close`, a `Detach` or a `Rejected` with this error."""
        last = heard[-1].state if isinstance(heard[-1], p.Disposition) else heard[-1]
        self.assertIsInstance(last, kind)
        self.assertEqual(last.error.condition.rpartition(":")[2], condition, last.error)
        self.assertIn(text, last.error.description)
