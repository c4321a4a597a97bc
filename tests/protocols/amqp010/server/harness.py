"""A real core and real pipelines on one loop that the test drives, with the test as the client."""

from qmesh.protocols.amqp.versions import HEADERS
from qmesh.protocols.amqp010.server.codec import Amqp010Codec
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Decoder, Limits, Transfers
from qmesh.protocols.amqp010.wire.frames import TransferEncoder, frame
from qmesh.protocols.amqp010.wire.properties import (
    DeliveryProperties,
    Header,
    MessageProperties,
    decode_header,
    encode_header,
)
from tests.protocols.amqp.harness import VersionTestCase
from tests.support.formats import Format

HEADER = HEADERS["0-10"][0]
LOGIN = m.ConnectionStartOk(response=b"\0guest\0guest")


def span(first, last=None):
    return ((first, first if last is None else last),)


def transfer(body, key="q", exchange="", accept_mode=m.ACCEPT_NONE, message=None, **delivery):
    header = Header(DeliveryProperties(routing_key=key, **delivery), message or MessageProperties())
    return TransferEncoder(1, m.MessageTransfer(exchange, accept_mode)).encode(encode_header(header), body)


class Peer:
    """A client. It keeps the transfers that it gets in `got`, by id, and how far its own are complete."""

    def __init__(self, link):
        self.link = link
        self.got = {}
        self.sent = self.complete_below = self._next_id = 0
        self.decoder = Decoder(Limits())

    def send(self, *items, channel=1):
        """Methods, or the bytes of transfers. Returns what is `heard` next."""
        self.sent += sum(not isinstance(each, m.Control) for each in items)
        self.link.write_inbound(b"".join(each if isinstance(each, bytes) else frame(channel, each) for each in items))
        return self.heard()

    def heard(self):
        """Bodies, and methods other than completions."""
        self.link.advance(0)
        items, heard = [], []
        self.decoder.decode(self.link.read_outbound_bytes().removeprefix(HEADER), 0, items)
        for item in items:
            if isinstance(item, Transfers):
                for _, header, body in item.messages:
                    self.got[self._next_id] = decode_header(header)
                    self._next_id += 1
                    heard.append(body)
            elif isinstance(item.method, m.SessionCompleted):
                self.complete_below = max([self.complete_below, *(last + 1 for _, last in item.method.commands)])
            else:
                self._next_id += isinstance(item.method, m.Command)
                heard.append(item.method)
        return heard

    @property
    def incomplete(self):
        return self.sent - self.complete_below

    def ask(self, query):
        (result,) = self.send(query)
        return result.value

    def subscribe(self, queue="q", messages=m.UNLIMITED, bytes=m.UNLIMITED, mode=m.CREDIT, **options):
        credit = m.MessageFlow("c", m.BYTES, bytes), m.MessageFlow("c", m.MESSAGES, messages)
        return self.send(m.MessageSubscribe(queue, "c", **options), m.MessageSetFlowMode("c", mode), *credit)


class ServerTestCase(VersionTestCase):
    version, codecs = "0-10", {Format.AMQP_0_10: Amqp010Codec()}

    def setUp(self):
        super().setUp()
        self.peer.send(m.QueueDeclare("q", durable=True))

    def start(self):
        super().start()
        self.peer = self.connect()

    def dial(self, **options):
        return Peer(self.new_link(**options))

    def greet(self, **options):
        peer = self.dial(**options)
        peer.link.write_inbound(HEADER)
        peer.heard()
        return peer

    def connect(self, login=LOGIN, **tuning):
        peer = self.greet()
        peer.send(login, m.ConnectionTuneOk(**tuning), m.ConnectionOpen(), channel=0)
        self.assertEqual(peer.send(m.SessionAttach(b"s")), [m.SessionAttached(b"s"), m.SessionCommandPoint()])
        return peer

    def assert_failed(self, heard, code, text=""):
        exception, detach = heard
        self.assertEqual((exception.error_code, detach), (code, m.SessionDetach(b"s")), exception.description)
        self.assertIn(text, exception.description)

    def assert_refused(self, item, code, text=""):
        self.assert_failed(self.connect().send(item), code, text)
