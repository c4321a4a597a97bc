"""The resource alarm, the memory budget, slow readers and turns, all of which STOMP gets from `SessionHandler`."""

import gc
import weakref
from itertools import count

from qmesh.broker import MemoryDisk
from qmesh.broker.session.handler import HELD_BYTES_MAX, PROBE_SECONDS, UNREAD_REPLY_BYTES_MAX
from qmesh.net import MemoryUse
from tests.protocols.stomp.harness import StompTestCase, frame

KIB, MIB = 1 << 10, 1 << 20


class SmallDiskTests(StompTestCase):
    def make_disk(self):
        return MemoryDisk(100 * KIB)

    def test_a_message_without_room_is_an_error(self):
        client = self.connect()
        self.assert_refused(client, client.send("SEND", b"x" * 100 * KIB, destination="q", receipt=1), "has room for")


class AlarmTests(StompTestCase):
    def set_alarm(self, blocked_reason=None, congested=False):
        self.broker.alarm.update(blocked_reason, congested)
        self.patch(self.broker.alarm, "update", lambda *_: None)  # or the next sync would end it

    def end_alarm(self):
        type(self.broker.alarm).update(self.broker.alarm, None, False)

    def test_on_a_full_disk_sends_wait_in_order_and_acks_pass_them(self):
        self.fill("in", b"1", b"2")
        client = self.connect()
        [first] = client.send("SUBSCRIBE", destination="in", id=1, ack="client", prefetch_count=1)
        self.set_alarm("the disk is full")
        client.write(frame("BEGIN", transaction="t"), frame("SEND", b"b", destination="out", transaction="t"))
        self.assertEqual(client.send("SEND", b"a", destination="out", receipt="a"), [])
        self.assertEqual(client.send("COMMIT", transaction="t", receipt="b"), [])
        self.assertEqual([each.body for each in client.send("ACK", id=first.headers["ack"])], [b"2"])
        self.end_alarm()
        self.assertEqual([each.headers["receipt-id"] for each in client.read()], ["a", "b"])
        self.assertEqual(self.bodies_in("out"), [b"a", b"b"])

    def test_a_commit_waits_only_if_it_has_messages(self):
        client = self.connect()
        self.set_alarm("the disk is full")
        client.write(frame("BEGIN", transaction="empty"), frame("BEGIN", transaction="t"))
        client.send("SEND", destination="q", transaction="t")
        self.assertEqual(len(client.send("COMMIT", transaction="empty", receipt=1)), 1)
        self.assertEqual(client.send("COMMIT", transaction="t", receipt=2), [])
        self.end_alarm()
        self.assertEqual([each.command for each in client.read()], ["RECEIPT"])

    def test_what_waits_is_bounded_and_counted_and_the_client_is_probed(self):
        client, used = self.connect(), self.broker.alarm.memory.used
        self.set_alarm("the disk is full")
        client.channel.write_inbound(*[frame("SEND", b"x" * 100 * KIB, destination="q")] * 30)
        self.assertTrue(HELD_BYTES_MAX <= used[MemoryUse.HELD] < HELD_BYTES_MAX + 200 * KIB, used)
        self.advance(PROBE_SECONDS)
        self.assertEqual(client.channel.read_outbound_bytes(), b"\n")
        self.end_alarm()
        self.pump()
        self.assertEqual((self.host.queues["q"].message_count(), used[MemoryUse.HELD]), (30, 0))

    def test_a_disk_that_is_behind_stops_only_publishers_and_loses_nothing(self):
        self.fill("q", b"1")
        publisher, consumer = self.connect(), self.connect()
        self.set_alarm(congested=True)
        publisher.send("SEND", b"2", destination="q")
        self.assertFalse(publisher.channel.inbox.is_reading)
        self.assertEqual([each.body for each in consumer.send("SUBSCRIBE", destination="q", id=1)], [b"1"])
        publisher.channel.finish()
        self.end_alarm()
        self.assertEqual([each.body for each in consumer.read()], [b"2"])
        self.assertEqual(len(self.broker.connections), 2)


class MemoryTests(StompTestCase):
    def test_unfinished_frames_and_transactions_count_until_the_connection_ends(self):
        client, memory = self.connect(), self.broker.alarm.memory
        client.write(frame("BEGIN", transaction="t"), frame("SEND", b"x" * MIB, destination="q", transaction="t"))
        client.write(b"SEND\ndestination:q\n\n" + b"x" * 2 * MIB)
        self.assertEqual((memory.used[MemoryUse.TRANSACTIONS], memory.used[MemoryUse.UNFINISHED]), (MIB, 2 * MIB))
        client.channel.finish()
        self.assertEqual(memory.used_bytes, 0)

    def test_a_closed_connection_is_freed_without_a_garbage_collection(self):
        gc.disable()
        self.addCleanup(gc.enable)
        client = self.connect(heart_beat="1000,1000")
        client.send("SUBSCRIBE", destination="/topic/t", id=1, ack="client")
        client.write(frame("BEGIN", transaction="t"), frame("SEND", destination="/topic/t", receipt=1))
        handler = weakref.ref(client.channel.pipeline.get("StompConnection"))
        client.channel.finish()
        del client
        self.assertIsNone(handler())

    def test_slow_subscribers_share_one_copy_of_a_large_message(self):
        clients, body = [self.connect() for _ in range(10)], b"0123456789" * MIB
        for client in clients:
            client.send("SUBSCRIBE", destination="/topic/t", id=1)
            client.channel.stall()
        self.connect().send("SEND", body, destination="/topic/t")
        self.assertTrue(len(body) <= self.broker.alarm.memory.used_bytes < len(body) + MIB)
        for client in clients:
            client.channel.unstall()
            self.assertTrue([each.body for each in client.read()] == [body])
        self.assertEqual(self.broker.alarm.memory.used_bytes, 0)

    def test_a_slow_subscriber_leaves_messages_in_the_queue_and_can_still_send(self):
        self.fill("q", b"x" * 2 * UNREAD_REPLY_BYTES_MAX, b"next")
        client = self.connect()
        client.channel.stall()
        client.send("SUBSCRIBE", destination="q", id=1)
        client.send("SEND", b"sent", destination="other")
        self.assertEqual((self.host.queues["q"].message_count(), self.bodies_in("other")), (1, [b"sent"]))
        client.channel.unstall()
        self.assertEqual(client.read()[1].body, b"next")

    def test_a_client_that_reads_no_receipts_is_not_read(self):
        client, request = self.connect(), frame("SEND", destination="/topic/t", receipt="r" * 50 * KIB)
        client.channel.stall()
        client.channel.write_inbound(*[request] * 200)
        self.assertLess(client.channel.buffered_bytes, UNREAD_REPLY_BYTES_MAX + 2 * MIB)
        client.channel.unstall()
        self.assertEqual(len(client.read()), 200)


class TurnTests(StompTestCase):
    def test_another_client_gets_a_turn_within_one_long_read(self):
        busy, other, ticks = self.connect(), self.connect(), count()
        self.loop.fair_queue.clock = lambda: next(ticks) / 1000
        busy.channel.received(frame("SEND", b"busy", destination="q") * 500)
        other.channel.received(frame("SEND", b"other", destination="q"))
        self.pump()
        bodies = self.bodies_in("q")
        self.assertEqual(len(bodies), 501)
        self.assertLess(bodies.index(b"other"), 50)
