import ngh2

from qmesh.broker import Session
from qmesh.broker.topics.codec import MESSAGE_GROUP
from qmesh.net import MemoryUse
from qmesh.protocols.grpc.server import transport
from qmesh.protocols.grpc.wire.codes import Code
from qmesh.protocols.grpc.wire.framing import frame
from tests.protocols.grpc.harness import GrpcTestCase, bodies, encode, headers_of, message

MIB = 2**20


def raw_frame(kind, stream_id, payload=b"", flags=0):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + payload


def raw_headers(stream_id):
    """A call's headers as HPACK literals, for what a client library would refuse to send."""
    block = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in headers_of("Telemetry"))
    return raw_frame(1, stream_id, block, flags=4)


class RequestTests(GrpcTestCase):
    def test_bad_requests_are_refused_and_the_connection_goes_on(self):
        for data, code, cause in [
            (b"\0\x7f\0\0\0", Code.PAYLOAD_TOO_LARGE, "over this call's limit"),
            (b"\1\0\0\0\0", Code.UNSUPPORTED, "compression"),
            (b"\0\0\0\0\2x", Code.BAD_REQUEST, "middle of a message"),
            (frame(b"\xff"), Code.BAD_REQUEST, "protobuf"),
            (frame(b"\xff" * 100_000), Code.BAD_REQUEST, "protobuf"),
            (frame((b"\xfa" + b"\xff" * 8 + b"\x7f\0") * 10_000), Code.BAD_REQUEST, ""),
            (frame(b"\x0a\0" * 40_000), Code.PAYLOAD_TOO_LARGE, "fields"),
            (frame(b"\x0a\x80\x80\x08" + b"\x12\0" * 2**16), Code.PAYLOAD_TOO_LARGE, "fields"),
        ]:
            self.assert_status(self.sdk.open("SendMessage", data).responses[0], code, cause)
        self.assert_status(self.sdk.send())

    def test_an_unknown_method_is_unimplemented(self):
        self.assertEqual(self.sdk.open("PullMessage", frame(b"")).headers[b"grpc-status"], b"12")

    def test_large_headers_end_the_connection(self):
        call = self.sdk.open("Heartbeat", frame(b""), extra_headers=[(b"x", b"x" * transport.HEADER_BYTES_MAX)])
        self.assertEqual((call.responses, self.sdk.channel.is_active), ([], False))
        self.assertIn("header", self.logged())


class FloodTests(GrpcTestCase):
    def assert_dismissed(self, flood):
        self.sdk.send()
        self.sdk.channel.write_inbound(flood)
        self.pump()
        self.assertFalse(self.sdk.channel.is_active)
        self.assertRegex(self.logged(), "Closing the gRPC connection.*HTTP/2")
        self.assertEqual(self.broker.alarm.memory.used_bytes, 0)

    def test_too_many_calls(self):
        self.assert_dismissed(b"".join(raw_headers(3 + 2 * number) for number in range(transport.CALLS_MAX + 1)))

    def test_rapid_resets(self):
        streams = range(3, 6 * transport.CALLS_MAX, 2)
        self.assert_dismissed(b"".join(raw_headers(each) + raw_frame(3, each, bytes(4)) for each in streams))

    def test_endless_headers(self):
        self.assert_dismissed(raw_frame(1, 3) + raw_frame(9, 3) * 100)

    def test_pings(self):
        self.assert_dismissed(raw_frame(6, 0, bytes(8)) * 2000)


class MemoryTests(GrpcTestCase):
    def used(self, use):
        return self.broker.alarm.memory.used[use]

    def test_large_requests_take_turns_and_small_ones_pass(self):
        data = encode("SendMessage", messages=[message(bytes(3 * MIB))])
        calls = [self.sdk.open("SendMessage", data[:-1], end=False) for _ in range(6)]
        self.assertTrue(5 * MIB < self.used(MemoryUse.UNFINISHED) < transport.LARGE_REQUEST_BYTES_MAX)
        self.assert_status(self.sdk.send())
        calls.pop(0).cancel()
        for call in calls:
            self.sdk.http2.send_data(call.stream_id, data[-1:], end_stream=True)
        self.assertEqual([call.responses[0].status.code for call in calls], [Code.OK] * 5)
        self.assertEqual(self.used(MemoryUse.UNFINISHED), 0)

    def test_a_consumer_that_reads_nothing_is_given_little(self):
        for _ in range(12):
            self.sdk.send(bytes(MIB))
        slow = self.dial(window=1024)
        slow.is_reading = False
        polls = [slow.poll(wait=20) for _ in range(8)]
        self.assertTrue(MIB // 2 < self.used(MemoryUse.OUTPUT) < 3 * MIB)
        slow.is_reading = True
        slow.http2.update_settings({ngh2.Setting.INITIAL_WINDOW_SIZE: MIB})
        self.assertEqual([len(bodies(poll.messages)) for poll in polls], [1] * 8)

    def test_fifo_messages_that_wait_for_a_sync_or_for_room_are_few_and_counted(self):
        self.sdk.route()
        slow = self.dial(window=1024)
        slow.is_reading = False
        polls = [slow.poll(wait=20, count=1) for _ in range(24)]
        topics = Session(self.broker, self.broker.users.guest).topics
        for number in range(24):
            topics.send("t", bytes(MIB), properties={MESSAGE_GROUP: str(number)})
        self.pump()
        taken = sum(each.unacknowledged_by("g") for each in self.broker.topics.find("t").partitions)
        self.assertTrue(1 < taken <= 8, taken)
        self.assertGreater(self.used(MemoryUse.OUTPUT), (taken - 1) * MIB)
        for poll in polls:
            if not poll.is_closed:
                poll.cancel()
        self.assertEqual(self.used(MemoryUse.OUTPUT), 0)

    def test_a_cancelled_poll_makes_room_for_the_next(self):
        self.sdk.send(bytes(2 * MIB))
        slow = self.dial(window=1024)
        slow.is_reading = False
        first, second = slow.poll(), slow.poll(wait=20)
        first.cancel()
        self.assert_status(second.responses[0])

    def test_a_poll_that_waits_for_room_ends_in_time(self):
        self.sdk.send(bytes(2 * MIB))
        slow = self.dial(window=1024)
        slow.is_reading = False
        slow.poll(invisible=60)
        poll = slow.poll(wait=5)
        self.advance(5)
        self.assert_status(poll.responses[0], Code.MESSAGE_NOT_FOUND)


class SharedConnectionTests(GrpcTestCase):
    def test_the_clients_of_a_connection_share_one_limit_on_subscriptions(self):
        def subscribe(name):
            self.sdk.id = name
            topics = [
                {"topic": {"name": f"t{number}"}, "expression": {"expression": "x" * 500}} for number in range(400)
            ]
            settings = {"client_type": 2, "subscription": {"group": {"name": name}, "subscriptions": topics}}
            return self.sdk.ask("Telemetry", settings=settings).status.code

        codes = [subscribe(f"c{number}") for number in range(22)]
        self.assertEqual((codes[0], codes[-1]), (Code.OK, Code.TOO_MANY_REQUESTS))
        self.sdk.id = "c0"
        self.sdk.ask("NotifyClientTermination")
        self.assertEqual(subscribe("late"), Code.OK)

    def test_a_silent_clients_telemetry_ends(self):
        telemetry, self.sdk.id = self.sdk.produce(), "neighbour"
        self.live(130)
        self.assertEqual(telemetry.headers[b"grpc-status"], b"0")
