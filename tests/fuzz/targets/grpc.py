"""gRPC: its framing by itself, each call's request, and whole HTTP/2 connections to a broker."""

from functools import partial

import ngh2

from qmesh.protocols.grpc.wire.codes import Code, Refusal
from qmesh.protocols.grpc.wire.framing import MessageReader, frame
from qmesh.protocols.grpc.wire.requests import FIELDS_MAX, decode_request
from qmesh.protocols.grpc.wire.schema import CLASSES
from qmesh.protocols.grpc.wire.signing import parse_authorization
from tests.fuzz.harness import Parser, Target, stream_parser
from tests.protocols.grpc.harness import GrpcTestCase, encode, headers_of, message, poll_fields
from tests.protocols.rocketmq.harness import ANN

PREFIX_BYTES = 5
TOPIC, GROUP = {"topic": {"name": "t"}}, {"group": {"name": "g"}}
HANDLE = {"receipt_handle": "0-1-0-40000000"}
SUBSCRIPTION = {"subscriptions": [{"expression": {"type": 2, "expression": "n > 1"}, **TOPIC}], **GROUP}
REQUESTS = [
    ("QueryRoute", {"endpoints": b"\x08\x01", **TOPIC}),
    ("QueryAssignment", {"endpoints": b"\x08\x01", **TOPIC, **GROUP}),
    ("Telemetry", {"settings": {"client_type": 1, "publishing": {"topics": [{"name": "t"}]}}}),
    ("Telemetry", {"settings": {"client_type": 2, "subscription": SUBSCRIPTION}}),
    ("SendMessage", {"messages": [message(properties={"n": "2"}, tag="a", keys=["k"], message_group="m")] * 2}),
    (
        "SendMessage",
        {"messages": [message(delivery_timestamp={"seconds": 1_800_000_001}, born_timestamp={"nanos": 1})]},
    ),
    ("SendMessage", {"messages": [message(message_type=4, orphaned_transaction_recovery_duration={"seconds": 1})]}),
    ("EndTransaction", {"transaction_id": "1-0", "resolution": 1, **TOPIC}),
    ("RecallMessage", {"recall_handle": "1-id", **TOPIC}),
    ("ReceiveMessage", poll_fields(wait=1, auto_renew=True, attempt_id="a")),
    ("AckMessage", {"entries": [HANDLE], **TOPIC, **GROUP}),
    ("ChangeInvisibleDuration", {"invisible_duration": {"seconds": 1}, **HANDLE, **TOPIC, **GROUP}),
    ("ForwardMessageToDeadLetterQueue", {**HANDLE, **TOPIC, **GROUP}),
    ("NotifyClientTermination", GROUP),
]


def read_messages(reads):
    """A read that ends in a refusal gives none of its messages, so they count only if there is none."""
    reader = MessageReader(1000)
    return [each for data in reads for each in reader.feed(data)]


def serve(use):
    """A new broker must log no failure, still serve a consumer, and hold no memory afterwards."""
    case = GrpcTestCase()
    case.setUp()
    try:
        case.sdk.send()
        use(case)
        case.advance(2)
        case.assert_status(case.sdk.poll(group="bystander").responses[0])
        case.sdk.channel.finish()
        assert not [event["log_failure"] for event in case.events if "log_failure" in event]
        assert not (case.broker.alarm.memory.used_bytes or case.broker.connections)
    finally:
        case.doCleanups()


def call(data, case):
    if data:
        method = REQUESTS[data[0] % len(REQUESTS)][0]
        for response in case.sdk.open(method, frame(data[1:])).responses:
            assert response.status.code != Code.INTERNAL_SERVER_ERROR, response.status.message


def connect(data, case):
    channel = case.open_channel()
    channel.write_inbound(data)
    channel.finish()


def request_samples(_):
    return [bytes([index]) + encode(name, **fields)[PREFIX_BYTES:] for index, (name, fields) in enumerate(REQUESTS)]


def connection_samples(_):
    for requests in (REQUESTS[:5], REQUESTS[5:]):
        client = ngh2.Connection(ngh2.Role.CLIENT)
        client.initiate_connection()
        for name, fields in requests:
            stream_id = client.send_request(headers_of(name))
            client.send_data(stream_id, encode(name, **fields), end_stream=name != "Telemetry")
        opening = client.data_to_send()
        client.ping()
        client.reset_stream(stream_id)
        yield opening + client.data_to_send()


def decode_large(data):
    """Only a large request has its fields counted."""
    padding = CLASSES["SendMessageRequest"](messages=[{"body": bytes(2 * FIELDS_MAX)}]).SerializeToString()
    decode_request(CLASSES["SendMessageRequest"], padding + data[1:])


TARGET = Target(
    stream_parser(read_messages, Refusal, lambda _: [frame(b"") + frame(b"abc") + frame(bytes(300))]),
    Parser(parse_authorization, Refusal, lambda _: [dict(headers_of("Heartbeat", key=ANN))[b"authorization"]]),
    Parser(decode_large, Refusal, lambda chance: request_samples(chance)[4:7]),
    Parser(lambda data: serve(partial(call, data)), (), request_samples),
    Parser(lambda data: serve(partial(connect, data)), (), connection_samples),
)
