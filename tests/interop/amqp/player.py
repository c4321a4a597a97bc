"""Plays a script on two brokers, and compares all that a client can see after each step."""

import re
import socket
import time
import uuid
from collections import defaultdict
from contextlib import closing, suppress
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.decoder import Acks, Call, Content, Decoder, Limits
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_9_1
from qmesh.protocols.amqp09.wire.frames import FRAME_BYTES_MAX, content_frames
from qmesh.protocols.amqp09.wire.properties import decode_header, encode_header
from qmesh.protocols.amqp09.wire.tables import decode_table
from tests.interop.amqp.scripts import CHANNELS, MADE_UP, Pause, Publish, Settle, Stray

PATIENCE_SECONDS = 10
NAMES = dict(CHANNELS).keys()
UNANSWERED = m.BasicRecoverAsync | m.BasicCancelOk | m.ChannelFlowOk
MADE_UP_NAME = re.compile(r"(amq\.gen-|amq\.ctag-|amq\.rabbitmq\.reply-to\.)[^']+")


class DifferenceError(AssertionError):
    pass


class ChannelState:
    def __init__(self):
        self.unsettled = []
        self.uncommitted = None  # in a transaction, the tags that a rollback would bring back
        self.unconfirmed = None
        self.published = 0
        self.consumer = None


class Client:
    """A blocking connection that writes down what the broker says, and reopens what the broker closes."""

    def __init__(self, url, script):
        self.script = script
        self.made_up_name = None  # the last that the broker chose
        self.address = urlsplit(url).hostname, urlsplit(url).port
        self.heard = defaultdict(list)
        self.connect()

    def connect(self):
        self.socket = socket.create_connection(self.address, timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.decoder = Decoder(AMQP_0_9_1, Limits())
        self.unread, self.inbox, self.channels = b"", [], {}
        self.socket.sendall(AMQP_0_9_1.header)
        self.await_reply(0)
        self.call(
            0, m.ConnectionStartOk({"capabilities": {"consumer_cancel_notify": True}}, response=b"\0guest\0guest")
        )
        self.send(0, m.ConnectionTuneOk(10, FRAME_BYTES_MAX, 0))
        self.call(0, m.ConnectionOpen())

    def close(self):
        self.call(0, m.ConnectionClose())
        self.socket.close()

    def channel(self, number):
        if number not in self.channels:
            self.channels[number] = ChannelState()
            self.call(number, m.ChannelOpen())
        return self.channels[number]

    def send(self, number, method, content=b""):
        self.socket.sendall(AMQP_0_9_1.frame(number, method) + content)

    def call(self, number, method):
        self.send(number, method)
        return self.await_reply(number)

    def round_trip(self, number):
        self.call(number, m.ExchangeDeclare(exchange="amq.direct", passive=True))

    def await_reply(self, number):
        """The next reply on a channel, or the code of the refusal that ended it."""
        while True:
            while not self.inbox:
                data = self.socket.recv(65536)
                assert data, "the broker hung up"
                data = self.unread + data
                self.unread = data[self.decoder.decode(data, 0, self.inbox) :]
            match self.inbox.pop(0):
                case Call(_, m.ConnectionClose(code)):
                    self.heard[0, "closed"].append(code)
                    self.send(0, m.ConnectionCloseOk())
                    self.socket.close()
                    self.connect()
                    return code
                case Call(on, m.ChannelClose(code)):
                    self.heard[on, "closed"].append(code)
                    self.send(on, m.ChannelCloseOk())
                    del self.channels[on]
                    if on == number:
                        return code
                case Acks(on, multiple, tags):
                    self.note_confirm(on, "acked", tags, multiple)
                case Call(on, m.BasicNack(tag, multiple)):
                    self.note_confirm(on, "nacked", [tag], multiple)
                case Call(on, m.BasicCancel()):
                    self.channels[on].consumer = None
                    self.heard[on, "cancelled"].append(True)
                case Content(on, method, header, body):
                    properties = comparable(header)
                    self.script.overlook(properties["headers"])
                    if "reply_to" in properties:
                        properties["reply_to"] = self.masked(properties["reply_to"])
                    self.heard[on, type(method).__name__].append((self.masked(method), properties, body))
                    if isinstance(method, m.BasicGetOk):
                        return method
                    if isinstance(method, m.BasicDeliver) and not self.channels[on].consumer.no_ack:
                        self.channels[on].unsettled.append(method.delivery_tag)
                case Call(on, method) if on == number:
                    return method
                case Call(on, method):
                    self.heard[on, "reply"].append(self.masked(method))

    def masked(self, value):
        """As text, without the random part of a name that the broker chose."""
        if found := MADE_UP_NAME.search(repr(value)):
            self.made_up_name = found[0]
        return MADE_UP_NAME.sub(r"\1", repr(value))

    def unmasked(self, method):
        return replace(
            method, **{name: self.made_up_name for name, value in asdict(method).items() if value is MADE_UP}
        )

    def note_confirm(self, number, verdict, tags, multiple):
        unconfirmed = self.channels[number].unconfirmed
        for tag in [each for each in unconfirmed if each <= max(tags)] if multiple else tags:
            unconfirmed.remove(tag)
            self.heard[number, verdict].append(tag)

    def perform(self, number, action):
        channel = self.channel(number)
        match action:
            case Publish(method, properties, body):
                header = encode_header(properties, len(body))
                self.send(number, self.unmasked(method), content_frames(number, header, body, FRAME_BYTES_MAX))
                if channel.unconfirmed is not None:
                    channel.published += 1
                    channel.unconfirmed.append(channel.published)
                self.round_trip(number)
            case Settle(method, which):
                self.settle(number, replace(method, delivery_tag=channel.unsettled[which % len(channel.unsettled)]))
            case m.BasicAck() | m.BasicNack() | m.BasicReject():
                self.settle(number, action)
            case Pause(seconds):
                time.sleep(seconds)
            case Stray(on, method):
                self.send(on, method)
                self.round_trip(number)
            case _:
                self.heard[number, "reply"].append(self.masked(self.request(number, self.unmasked(action))))

    def settle(self, number, method):
        channel, last = self.channels[number], method.delivery_tag
        multiple = getattr(method, "multiple", False)
        settled = [tag for tag in channel.unsettled if tag == last or (multiple and (tag < last or not last))]
        channel.unsettled = [tag for tag in channel.unsettled if tag not in settled]
        if channel.uncommitted is not None:
            channel.uncommitted += settled
        self.send(number, method)
        self.round_trip(number)

    def request(self, number, method):
        channel = self.channels[number]
        if isinstance(method, m.BasicConsume):
            channel.consumer = method
        if isinstance(method, m.BasicRecover | m.BasicRecoverAsync):
            channel.unsettled = []
        if isinstance(method, UNANSWERED) or getattr(method, "nowait", False):
            if isinstance(method, m.ConfirmSelect):
                channel.unconfirmed = []
            self.send(number, method)
            return self.round_trip(number)
        match reply := self.call(number, method):
            case m.BasicGetOk(tag) if not method.no_ack:
                channel.unsettled.append(tag)
            case m.BasicCancelOk():
                channel.consumer = None
            case m.ConfirmSelectOk():
                channel.unconfirmed = channel.unconfirmed or []
            case m.TxSelectOk():
                channel.uncommitted = channel.uncommitted or []
            case m.TxCommitOk():
                channel.uncommitted = []
            case m.TxRollbackOk():
                channel.unsettled, channel.uncommitted = sorted(channel.unsettled + channel.uncommitted), []
            case m.ChannelCloseOk():
                del self.channels[number]
        return reply


def can_connect(url, frame_max=FRAME_BYTES_MAX, properties=None):
    steps = m.ConnectionStartOk(properties or {}, response=b"\0guest\0guest"), m.ConnectionTuneOk(10, frame_max, 0)
    with socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=60) as connection:
        connection.sendall(AMQP_0_9_1.header)
        connection.recv(65536)
        connection.sendall(b"".join(AMQP_0_9_1.frame(0, each) for each in (*steps, m.ConnectionOpen())))
        decoder, heard = Decoder(AMQP_0_9_1, Limits()), []
        with suppress(ConnectionError):
            while len(heard) < 2 and (data := connection.recv(65536)):
                decoder.decode(data, 0, heard)
    return any(isinstance(each.method, m.ConnectionOpenOk) for each in heard)


def comparable(header):
    properties = asdict(decode_header(header))
    properties["headers"] = decode_table(properties["headers"] or b"")
    for death in properties["headers"].get("x-death", []):
        death["time"] = type(death["time"])
    return {name: value for name, value in properties.items() if value is not None}


class Player:
    """Plays a script on one broker."""

    def __init__(self, url, script):
        self.script = script
        self.clients = {name: Client(url, script) for name in dict(CHANNELS)}
        self.observer = Client(url, script)

    def has_unsettled(self, channel):
        return bool(self.clients[channel[0]].channel(channel[1]).unsettled)

    def play(self, channel, action):
        for client in self.clients.values():
            client.heard.clear()
        client = self.clients[channel[0]]
        for each in action if isinstance(action, list) else [action]:
            if self.script.allows(each, client.channel(channel[1])):
                client.perform(channel[1], each)

    def ask(self, method):
        self.observer.channel(1)
        return self.observer.call(1, method)

    def look(self):
        """The depth and consumers of each queue, and all that each client has heard in this step."""
        view = {each.queue: self.ask(replace(each, passive=True, arguments={})) for each in self.script.queues}
        for name, client in self.clients.items():
            for number in list(client.channels):
                client.round_trip(number)
            view |= {(name, *key): list(said) for key, said in client.heard.items()}
        return view

    def outcome(self, expected=None, patience=PATIENCE_SECONDS):
        """The view once it is at rest. RabbitMQ works in the background, so it gets time to reach `expected`."""
        deadline = time.monotonic() + patience
        before, view = None, self.look()
        while time.monotonic() < deadline:
            confirmed = not any(each.unconfirmed for one in self.clients.values() for each in one.channels.values())
            if confirmed and view == before and expected in (None, view):
                break
            before, view = view, self.look()
        return view

    def close(self):
        for client in self.clients.values():
            client.close()
        for queue in (*self.script.queues, *self.script.unwatched):
            self.ask(m.QueueDelete(queue=queue.queue))
        for exchange in self.script.exchanges:
            self.ask(m.ExchangeDelete(exchange=exchange.exchange))
        self.observer.close()


def fresh_prefix():
    return f"{uuid.uuid4().hex[:6]}."


def compare(script, qmesh, other, patience=PATIENCE_SECONDS):
    with closing(Player(qmesh.amqp_url, script)) as ours, closing(Player(other.amqp_url, script)) as theirs:
        for number, (channel, action) in enumerate(script.steps()):
            if isinstance(action, Settle) and not ours.has_unsettled(channel):
                continue
            ours.play(channel, action)
            theirs.play(channel, action)
            our_view = ours.outcome()
            their_view = theirs.outcome(our_view, patience)
            print(
                number, channel, str(action)[:500], "->", [each for each in their_view.items() if each[0][0] in NAMES]
            )
            if our_view != their_view:
                keys = [key for key in our_view | their_view if our_view.get(key) != their_view.get(key)]
                sides = [f"{key}:\n  qmesh {our_view.get(key)}\n  other {their_view.get(key)}"[:3000] for key in keys]
                raise DifferenceError("\n".join([f"step {number}: {action}"[:500], *sides]))
