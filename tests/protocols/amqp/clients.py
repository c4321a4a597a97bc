"""A scripted client for each version, alike enough for one test to run on all five.

A step is a method, `On` or `Publish`. The clients wait for no answer, so whatever they send meets the broker's checks.
"""

import attrs

from qmesh.broker import BrokerSettings, NeutralMessage
from qmesh.broker.access import ADMINISTRATOR, Permission, hash_password
from qmesh.protocols.amqp.versions import HEADERS
from qmesh.protocols.amqp010.server.codec import Amqp010Codec
from qmesh.protocols.amqp010.wire import methods as m010
from qmesh.protocols.amqp010.wire.frames import TransferEncoder, frame
from qmesh.protocols.amqp010.wire.properties import DeliveryProperties, Header, MessageProperties, encode_header
from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.amqp09.wire import methods as m09
from qmesh.protocols.amqp09.wire.decoder import Content
from qmesh.protocols.amqp09.wire.dialects import DIALECT_BY_HEADER
from qmesh.protocols.amqp10.server.codec import Amqp10Codec
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.frames import AMQP_HEADER, encode_frame
from qmesh.protocols.amqp10.wire.sections import Properties
from tests.protocols.amqp.harness import VersionTestCase
from tests.protocols.amqp010.server import harness as harness010
from tests.protocols.amqp09.server import harness as harness09
from tests.protocols.amqp10.server import harness as harness10
from tests.support.formats import Format

PASSWORD = b"s3cret-w0rd"
EVERYTHING = Permission(".*", ".*", ".*")


def plain(name, password=PASSWORD):
    return "PLAIN", b"\0%b\0%b" % (name.encode(), password)


@attrs.frozen
class On:
    """A step on another channel than the usual one."""

    channel: int
    step: object


@attrs.frozen
class Publish:
    """On 1.0 the message names where it goes, which counts only if its link has no address."""

    exchange: str = ""
    key: str = "q"
    body: bytes = b"m"
    user_id: str | None = None


class Client:
    """A subclass gives the frames of its version, and the codes with which it is refused."""

    channel = 1

    def __init__(self, link, version):
        self.link = link
        self.header = HEADERS[version][0]
        self.peer = self.new_peer()
        self._heard = []

    def frames(self, *steps):
        placed = [step if isinstance(step, On) else On(self.channel, step) for step in steps]
        return b"".join(self.encode(each.channel, each.step) for each in placed)

    def send(self, *steps):
        for step in steps:
            self.link.write_inbound(self.frames(step))
            self.link.advance(0)
        return self

    @property
    def heard(self):
        self._heard += self.peer.heard()
        return self._heard

    @property
    def refusals(self):
        """The code and the text of each."""
        return list(filter(None, map(self.refusal_in, self.heard)))

    @property
    def bodies(self):
        return [body for body in map(self.body_in, self.heard) if body is not None]


class Client09(Client):
    NO_LOGIN, WRONG_LOGIN, NO_ENTRY, NO_RIGHT, WRONG_SENDER, FORCED = 504, 403, 530, 403, 406, 320
    TOO_MANY_CHANNELS, TOO_MANY_CONSUMERS, TOO_LARGE, TOO_MUCH_UNFINISHED, BAD_FRAME = 530, 406, 406, 506, 501

    def new_peer(self):
        return harness09.Peer(self.link, DIALECT_BY_HEADER[self.header])

    def encode(self, channel, step):
        if isinstance(step, Publish):
            return self.peer.message(step.body, step.key, step.exchange, channel, user_id=step.user_id)
        return self.peer.frames(step, channel=channel)

    def login(self, mechanism, response):
        properties = {"capabilities": harness09.CAPABILITIES, "connection_name": "test"}
        return self.encode(0, m09.ConnectionStartOk(properties, mechanism, response))

    def opening(self, virtual_host, heartbeat=0):
        tune_ok = m09.ConnectionTuneOk(heartbeat=heartbeat)
        return self.frames(On(0, tune_ok), On(0, m09.ConnectionOpen(virtual_host)), self.new_channel(1))

    def new_channel(self, number):
        return On(number, m09.ChannelOpen())

    def consume(self, queue="q", number=1):
        return [m09.BasicConsume(0, queue, f"c{number}")]

    def prepare_to_publish(self):
        return []

    @property
    def mechanisms(self):
        return self.heard[0].mechanisms.decode().split()

    def refusal_in(self, item):
        return isinstance(item, m09.ChannelClose | m09.ConnectionClose) and (item.reply_code, item.reply_text)

    def body_in(self, item):
        return item.body if isinstance(item, Content) else None


class Client010(Client):
    NO_LOGIN, WRONG_LOGIN, NO_ENTRY, NO_RIGHT, WRONG_SENDER, FORCED = 501, 320, 320, 403, 403, 320
    TOO_MANY_CHANNELS, TOO_MANY_CONSUMERS, TOO_LARGE, TOO_MUCH_UNFINISHED, BAD_FRAME = 501, 506, 506, 501, 501

    def new_peer(self):
        return harness010.Peer(self.link)

    def encode(self, channel, step):
        if not isinstance(step, Publish):
            return frame(channel, step)
        sender = MessageProperties(user_id=step.user_id and step.user_id.encode())
        header = encode_header(Header(DeliveryProperties(routing_key=step.key), sender))
        return TransferEncoder(channel, m010.MessageTransfer(step.exchange)).encode(header, step.body)

    def login(self, mechanism, response):
        return frame(0, m010.ConnectionStartOk({"connection_name": "test"}, mechanism, response))

    def opening(self, virtual_host, heartbeat=0):
        tune_ok = m010.ConnectionTuneOk(heartbeat=heartbeat)
        return self.frames(On(0, tune_ok), On(0, m010.ConnectionOpen(virtual_host)), self.new_channel(1))

    def new_channel(self, number):
        return On(number, m010.SessionAttach(b"%d" % number))

    @staticmethod
    def consume(queue="q", number=1, **options):
        credit = [m010.MessageFlow(f"c{number}", unit, m010.UNLIMITED) for unit in (m010.BYTES, m010.MESSAGES)]
        return [m010.MessageSubscribe(queue, f"c{number}", **options), *credit]

    def prepare_to_publish(self):
        return []

    @property
    def mechanisms(self):
        return self.heard[0].mechanisms

    def refusal_in(self, item):
        if isinstance(item, m010.ExecutionException):
            return item.error_code, item.description
        return isinstance(item, m010.ConnectionClose) and (item.reply_code, item.reply_text)

    def body_in(self, item):
        return item if isinstance(item, bytes) else None


class Client10(Client):
    """It sends on the link whose handle is 0."""

    channel = 0
    NO_LOGIN, WRONG_LOGIN, FORCED = None, "sasl", "forced"
    NO_ENTRY = NO_RIGHT = WRONG_SENDER = "unauthorized-access"
    TOO_MANY_CHANNELS = BAD_FRAME = "framing-error"
    TOO_MANY_CONSUMERS = TOO_MUCH_UNFINISHED = "resource-limit-exceeded"
    TOO_LARGE = "message-size-exceeded"

    def new_peer(self):
        return harness10.Peer(self.link)

    def encode(self, channel, step):
        if not isinstance(step, Publish):
            return encode_frame(channel, step)
        to = f"/exchanges/{step.exchange}/{step.key}" if step.exchange else f"/queues/{step.key}"
        properties = Properties(user_id=step.user_id and step.user_id.encode(), to=to)
        return self.peer.transfers(harness10.message(step.body, properties))

    def login(self, mechanism, response):
        return encode_frame(0, p.SaslInit(mechanism, response))

    def opening(self, virtual_host, heartbeat=0):
        request = p.Open("test", f"vhost:{virtual_host}", idle_time_out=heartbeat * 1000)
        return AMQP_HEADER + self.frames(request, self.new_channel(0))

    def new_channel(self, number):
        return On(number, p.Begin(next_outgoing_id=0, incoming_window=10**6, outgoing_window=10**6))

    @staticmethod
    def consume(queue="q", number=1, **options):
        attach = p.Attach(f"r{number}", number, p.RECEIVER, source=p.Source(queue, **options))
        window = {"incoming_window": 10**6, "next_outgoing_id": 0, "outgoing_window": 1}
        return [attach, p.Flow(**window, handle=number, delivery_count=0, link_credit=1000)]

    @staticmethod
    def prepare_to_publish(address=None, handle=0, **options):
        return [p.Attach(f"s{handle}", handle, p.SENDER, target=p.Target(address, **options), initial_delivery_count=0)]

    @property
    def mechanisms(self):
        return list(self.heard[1].mechanisms)

    def refusal_in(self, item):
        if item == p.SaslOutcome(p.SASL_REFUSED):
            return "sasl", ""
        error = getattr(getattr(item, "state", item), "error", None)
        return error and (error.condition.rpartition(":")[2], error.description)

    def body_in(self, item):
        return item.body if isinstance(item, harness10.Got) else None


CLIENT_TYPES = {"0-8": Client09, "0-9": Client09, "0-9-1": Client09, "0-10": Client010, "1.0": Client10}


class ClientTestCase(VersionTestCase):
    """A subclass gives its `version`. `root` is an administrator, and `ann` has every right in `/`."""

    settings = BrokerSettings(virtual_hosts=("shop",))
    codecs = {  # noqa: RUF012
        Format.AMQP_0_9_1: AmqpCodec(),
        Format.AMQP_0_10: Amqp010Codec(),
        Format.AMQP_1_0: Amqp10Codec(),
    }

    def setUp(self):
        self.kind = CLIENT_TYPES[self.version]
        super().setUp()
        self.users = self.broker.users
        self.users.put("root", password_hash=hash_password(PASSWORD, cost=4), tags=[ADMINISTRATOR])
        self.users.put("ann", password_hash=hash_password(PASSWORD, cost=4))
        self.users.permit("ann", "/", EVERYTHING)
        self.host.declare_queue("q", None)

    def dial(self, **options):
        return self.kind(self.new_link(**options), self.version)

    def connect(self, login=plain("ann"), virtual_host="/", client=None, **tuning):  # noqa: B008
        """With no `login`, the client leaves that step out."""
        client = client or self.dial()
        logging_in = client.login(*login) if login else b""
        client.link.write_inbound(client.header + logging_in + client.opening(virtual_host, **tuning))
        self.loop.advance(0)
        return client

    def put(self, body=b"m", host=None):
        """Queue a message in `q`, as no client."""
        message = AmqpCodec().encode(NeutralMessage(body=body, routing_key="q"))
        (host or self.host).publish("", "q", message)
        self.loop.advance(0)

    def assert_refused(self, client, code, text=""):
        self.assertEqual([each for each, _ in client.refusals[:1]], [code], client.heard)
        self.assertIn(text, client.refusals[0][1])
