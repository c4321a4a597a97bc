"""The gRPC listener on a real core, beside the remoting one, with clients that need no socket."""

import hmac
import itertools
from functools import cache

import ngh2

from qmesh.net import Address, ChannelInitializer, ChannelOptions, EmbeddedChannel
from qmesh.protocols.grpc.server.listener import SERVICE_PATH, initializer
from qmesh.protocols.grpc.server.tls import self_signed_context
from qmesh.protocols.grpc.wire.codes import ClientType, Code, MessageType
from qmesh.protocols.grpc.wire.framing import MessageReader, frame
from qmesh.protocols.grpc.wire.schema import CLASSES, from_ms
from tests.protocols.rocketmq.harness import FrontTestCase

DATE_TIME = "20270115T080000Z"

_numbers = itertools.count(1)
_tls = cache(self_signed_context)


def encode(method, **fields):
    return frame(
        CLASSES["TelemetryCommand" if method == "Telemetry" else f"{method}Request"](**fields).SerializeToString()
    )


def message(body=b"hello", topic="t", properties=None, **system):
    kinds = {"message_group": MessageType.FIFO, "delivery_timestamp": MessageType.DELAY}
    kind = next((kinds[name] for name in kinds if name in system), MessageType.NORMAL)
    return {
        "topic": {"name": topic},
        "body": body,
        "user_properties": [{"key": key, "value": value} for key, value in (properties or {}).items()],
        "system_properties": {"message_id": f"id{next(_numbers)}", "message_type": kind} | system,
    }


def poll_fields(topic="t", group="g", count=32, invisible=10, wait=0, expression="*", **fields):
    return {
        "group": {"name": group},
        "message_queue": {"topic": {"name": topic}},
        "filter_expression": {"type": 1, "expression": expression},
        "batch_size": count,
        "invisible_duration": from_ms(1000 * invisible),
        "long_polling_timeout": from_ms(1000 * wait),
    } | fields


def headers_of(method, client_id="client", key=None):
    headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": SERVICE_PATH + method}
    headers |= {"content-type": "application/grpc", "x-mq-client-id": client_id, "x-mq-date-time": DATE_TIME}
    if key:
        signature = hmac.digest(key.secret.encode(), DATE_TIME.encode(), "sha1").hex()
        signed = f"Credential={key.name}, SignedHeaders=x-mq-date-time, Signature={signature}"
        headers["authorization"] = f"MQv2-HMAC-SHA1 {signed}"
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def bodies(messages):
    return [each.body for each in messages]


class Call:
    def __init__(self, client, method, stream_id):
        self.stream_id = stream_id
        self.headers = {}
        self.is_closed = False
        self._client = client
        self._class = CLASSES.get("TelemetryCommand" if method == "Telemetry" else f"{method}Response")
        self._reader = MessageReader(2**30)
        self._responses = []

    def feed(self, data):
        self._responses += map((self._class or CLASSES["StatusResponse"]).FromString, self._reader.feed(data))

    @property
    def responses(self):
        self._client.exchange()
        return self._responses

    @property
    def messages(self):
        return [each.message for each in self.responses if each.HasField("message")]

    def cancel(self):
        self._client.http2.reset_stream(self.stream_id)
        self._client.exchange()


class Sdk:
    """A client with `window` bytes for each call. It gives them back only while it `is_reading`."""

    def __init__(self, channel, key, window):
        self.channel = channel
        self.key = key
        self.id = f"client-{next(_numbers)}"
        self.is_reading = True
        self.goodbye = None
        self.http2 = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(auto_window_update=False))
        self.http2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: window})
        self.http2.set_local_window_size(2**30)
        self._calls = {}
        self._unread = []

    def exchange(self):
        while True:
            while self.is_reading and self._unread:
                self.http2.acknowledge_received_data(*self._unread.pop())
            if sent := self.channel.is_active and self.http2.data_to_send():
                self.channel.write_inbound(sent)
            self.channel.loop.advance(0)
            if received := self.channel.read_outbound_bytes():
                self.http2.receive_data(received)
            for event in self.http2.events():
                self._note(event)
            if not (sent or received):
                return

    def _note(self, event):
        match event:
            case ngh2.DataReceived(stream_id, data):
                self._calls[stream_id].feed(data)
                self._unread.append((len(data), stream_id))
            case ngh2.ResponseReceived(stream_id, headers) | ngh2.TrailersReceived(stream_id, headers):
                self._calls[stream_id].headers |= dict(headers)
            case ngh2.StreamClosed(stream_id):
                self._calls[stream_id].is_closed = True
            case ngh2.GoAwayReceived():
                self.goodbye = event.debug_data.decode()

    def open(self, method, data, end=True, extra_headers=()):
        stream_id = self.http2.send_request([*headers_of(method, self.id, self.key), *extra_headers])
        self.http2.send_data(stream_id, data, end_stream=end)
        call = self._calls[stream_id] = Call(self, method, stream_id)
        self.exchange()
        return call

    def start(self, method, **fields):
        return self.open(method, encode(method, **fields), end=method != "Telemetry")

    def ask(self, method, **fields):
        return self.start(method, **fields).responses[0]

    def route(self, topic="t"):
        return self.ask("QueryRoute", topic={"name": topic}, endpoints=b"\x08\x01")

    def produce(self, topic="t"):
        settings = {"client_type": ClientType.PRODUCER, "publishing": {"topics": [{"name": topic}]}}
        return self.start("Telemetry", settings=settings)

    def subscribe(self, topic="t", group="g"):
        subscription = {"group": {"name": group}, "subscriptions": [{"topic": {"name": topic}}]}
        return self.start("Telemetry", settings={"client_type": ClientType.PUSH_CONSUMER, "subscription": subscription})

    def send(self, *args, **fields):
        return self.ask("SendMessage", messages=[message(*args, **fields)])

    def poll(self, **fields):
        return self.start("ReceiveMessage", **poll_fields(**fields))

    def receive(self, **fields):
        return self.poll(**fields).messages

    def start_ack(self, *messages, group="g"):
        entries = [{"receipt_handle": each.system_properties.receipt_handle} for each in messages]
        return self.start("AckMessage", group={"name": group}, topic=messages[0].topic, entries=entries)

    def ack(self, *messages, **fields):
        return self.start_ack(*messages, **fields).responses[0]

    def settle(self, method, message, **fields):
        handle = message.system_properties.receipt_handle
        return self.ask(method, group={"name": "g"}, topic=message.topic, receipt_handle=handle, **fields)

    def hide(self, message, seconds):
        return self.settle("ChangeInvisibleDuration", message, invisible_duration=from_ms(1000 * seconds))


class GrpcTestCase(FrontTestCase):
    """`sdk` speaks gRPC, and `client` speaks remoting."""

    def start(self, **settings):
        super().start(**settings)
        self.initialize = ChannelInitializer(initializer(self.broker, "broker-a", _tls()))
        self.sdk = self.dial()

    def open_channel(self, host="127.0.0.1"):
        options = ChannelOptions(memory_budget=self.broker.alarm.memory)
        return EmbeddedChannel(self.initialize, loop=self.loop, options=options, remote_address=Address("tcp", host, 2))

    def dial(self, host="127.0.0.1", key=None, window=2**20):
        return Sdk(self.open_channel(host), key, window)

    def live(self, seconds, *others):
        """Let time pass, with heartbeats."""
        for _ in range(seconds // 10):
            self.advance(10)
            for each in (self.sdk, *others):
                each.ask("Heartbeat")

    def assert_status(self, response, code=Code.OK, cause=""):
        self.assertEqual(response.status.code, code, response.status.message)
        self.assertIn(cause, response.status.message)
