"""STOMP: the frame parser by itself, and whole connections to a broker, with and without WebSocket."""

from twisted.logger import capturedLogs

from qmesh.protocols.stomp.wire.frames import FrameError
from qmesh.protocols.stomp.wire.parser import FrameParser
from tests.fuzz.harness import Parser, Target, stream_parser
from tests.protocols.stomp.harness import StompTestCase, frame, frames_in

CONNECT = frame("CONNECT", accept_version="1.1,1.2", host="/", heart_beat="1000,0")
HANDSHAKE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost:1\r\nOrigin: http://localhost:1\r\nConnection: Upgrade\r\n"
    b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    b"Sec-WebSocket-Protocol: v12.stomp\r\n\r\n"
)
QUEUE_HEADERS = {"x_max_length": 1, "x_message_ttl": 9, "x_dead_letter_exchange": "amq.topic", "auto_delete": "true"}
PROPERTIES = {"priority": 1, "expiration": 9, "timestamp": 1, "user_id": "guest", "type": "a\\cb", "persistent": "true"}
SCRIPTS = [
    frame("SUBSCRIBE", destination="/queue/a%2Fb", id=1, ack="client", prefetch_count=1, **QUEUE_HEADERS)
    + frame("SEND", b"\0", destination="/queue/a%2Fb", content_length=1, reply_to="/temp-queue/t", receipt=1)
    + frame("NACK", id="session-0.1.1", requeue="false"),
    frame("SUBSCRIBE", destination="/topic/#", id=1, durable="true", x_queue_name="n", x_priority=1, receipt=1)
    + frame("SEND", b"m", destination="/exchange/amq.topic/k", **PROPERTIES)
    + frame("UNSUBSCRIBE", id=1, durable="true"),
    frame("BEGIN", transaction="t")
    + frame("SEND", destination="q", transaction="t").replace(b"\n", b"\r\n")
    + frame("COMMIT", transaction="t")
    + frame("DISCONNECT", receipt=1),
]


def read_frames(reads):
    parser = FrameParser(1000)
    for data in reads:
        frames = []
        try:
            parser.feed(data, frames)
        finally:
            yield from ((each.command, each.headers, each.body) for each in frames)


def serve(*reads):
    """Returns what a new broker answers. It must log no failure, and hold no memory afterwards."""
    case = StompTestCase()
    case.setUp()
    with capturedLogs() as events:
        channel = case.open().channel
        channel.write_inbound(*reads)
        answer = channel.read_outbound_bytes()
        channel.finish()
    assert not [event["log_failure"] for event in events if "log_failure" in event]
    assert not (case.broker.alarm.memory.used_bytes or case.broker.connections)
    return answer


def masked(opcode, payload):
    return bytes([0x80 | opcode, 0x80 | 126]) + len(payload).to_bytes(2) + bytes(4) + payload


def websocket_samples(_):
    return [masked(1, CONNECT + script) + b"\x89\x80\0\0\0\0\x88\x82\0\0\0\0\x03\xe8" for script in SCRIPTS]


TARGET = Target(
    stream_parser(read_frames, FrameError, lambda _: [each + script for each in (CONNECT, b"") for script in SCRIPTS]),
    Parser(lambda data: frames_in(serve(CONNECT, data)), (), lambda _: SCRIPTS),
    Parser(lambda data: serve(data, masked(2, CONNECT + SCRIPTS[0])), (), lambda _: [HANDSHAKE]),
    Parser(lambda data: serve(HANDSHAKE, data), (), websocket_samples),
)
