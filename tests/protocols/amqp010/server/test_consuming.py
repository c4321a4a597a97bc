from twisted.logger import capturedLogs

from qmesh.broker import BrokerSettings
from qmesh.protocols.amqp010.server import consumer, deliveries
from qmesh.protocols.amqp010.server.session import FLUSH_POLL_SECONDS
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.values import decode_map
from tests.broker.harness import message as foreign_message
from tests.broker.harness import numbered
from tests.protocols.amqp010.server.harness import ServerTestCase, span, transfer

SIZE = 20  # of one of the five, with its header


class ConsumingTests(ServerTestCase):
    settings = BrokerSettings(cache_bytes=100_000)

    def setUp(self):
        super().setUp()
        self.peer.send(*map(transfer, numbered(5)))

    def grant(self, amount, unit=m.MESSAGES):
        return self.peer.send(m.MessageFlow("c", unit, amount))

    def test_credit_is_used_up(self):
        self.assertEqual(self.peer.subscribe(messages=2), [b"0", b"1"])
        self.assertEqual(self.peer.send(m.SessionCompleted(span(0, 1)), m.MessageAccept(span(0, 1))), [])
        self.assertEqual(self.grant(1), [b"2"])

    def test_a_window_reopens_on_completion_until_it_is_stopped(self):
        self.assertEqual(self.peer.subscribe(messages=2, mode=m.WINDOW), [b"0", b"1"])
        self.assertEqual(self.peer.send(m.MessageAccept(span(0, 1))), [])
        self.assertEqual(self.peer.send(m.SessionCompleted(span(0))), [b"2"])
        self.assertEqual(self.peer.send(m.MessageStop("c"), m.SessionCompleted(span(0, 2))), [])

    def test_byte_credit_is_never_exceeded(self):
        self.assertEqual(self.peer.subscribe(bytes=2 * SIZE - 1), [b"0"])
        self.assertEqual(self.grant(1, m.BYTES), [b"1"])
        self.assertFalse(self.peer.got[1].delivery.redelivered)

    def test_an_unlimited_window_may_be_stopped_and_narrowed(self):
        self.assertEqual(self.peer.subscribe(mode=m.WINDOW), numbered(5))
        self.peer.send(m.SessionCompleted(span(0, 4)), m.MessageStop("c"), transfer(b"late"))
        self.assertEqual(self.grant(m.UNLIMITED, m.BYTES) + self.grant(1), [b"late"])

    def test_a_message_beyond_the_byte_credit_holds_back_nothing_once_it_has_gone(self):
        self.peer.send(m.QueuePurge("q"), transfer(bytes(1000)), transfer(b"small"))
        self.assertEqual(self.peer.subscribe(bytes=500, mode=m.WINDOW), [])
        self.loop.advance(consumer.HEAD_POLL_SECONDS)
        self.assertEqual((self.peer.heard(), self.connect().subscribe(messages=1)), ([], [bytes(1000)]))
        self.loop.advance(consumer.HEAD_POLL_SECONDS)
        self.assertEqual(self.peer.heard(), [b"small"])

    def test_flush_waits_for_messages_on_disk_and_ends_the_credit(self):
        self.restart()
        self.peer.subscribe(messages=0)
        heard = self.peer.send(m.MessageFlow("c", m.MESSAGES, 9), m.MessageFlush("c"))
        self.loop.advance(FLUSH_POLL_SECONDS)
        self.assertEqual((heard + self.peer.heard(), self.peer.incomplete), (numbered(5), 0))
        self.assertEqual(self.peer.send(transfer(b"late")), [])

    def test_accept_release_reject_and_detach(self):
        self.peer.subscribe()
        self.assertEqual(self.peer.send(m.MessageRelease(span(0)), m.MessageRelease(span(1), True)), [b"0", b"1"])
        self.assertEqual([self.peer.got[each].delivery.redelivered for each in (5, 6)], [False, True])
        self.peer.send(m.MessageAccept(span(0, 2)), m.MessageReject(span(3)), m.SessionDetach(b"s"))
        self.assertEqual(self.connect().subscribe(accept_mode=m.ACCEPT_NONE), [b"0", b"1", b"4"])
        self.restart()
        self.assertEqual(self.depth(), 0)

    def test_a_dead_letter_keeps_its_history(self):
        self.peer.send(m.QueueDeclare("work", "amq.fanout"), m.ExchangeBind("work", "amq.fanout"))
        self.peer.send(transfer(b"m", "work", ttl=9000))
        self.peer.subscribe("work")
        self.assertEqual([self.peer.send(m.MessageReject(span(each))) for each in (0, 1)], [[b"m"], [b"m"]])
        header = self.peer.got[2]
        (death,) = decode_map(header.message.application_headers)["x-death"]
        self.assertEqual((death["count"], death["original-expiration"], death["routing-keys"]), (2, "9000", ["work"]))
        self.assertEqual((header.delivery.exchange, header.delivery.ttl), ("amq.fanout", None))

    def test_browsing_and_acquiring(self):
        other = self.connect()
        for peer in self.peer, other:
            self.assertEqual(peer.subscribe(acquire_mode=m.NOT_ACQUIRED), numbered(5))
        self.assertEqual(other.ask(m.MessageAcquire(span(2))), m.Acquired(span(2)))
        self.assertEqual(self.peer.ask(m.MessageAcquire(span(1, 3))), m.Acquired(span(1) + span(3)))
        self.peer.send(m.MessageAccept(span(0, 4)))
        self.assertEqual(self.connect().subscribe(), [b"0", b"4"])

    def test_an_unconvertible_message_is_logged_and_kept(self):
        self.peer.send(m.QueuePurge("q"))
        for body, headers in (b"unfit", {"long": "x" * 70_000}), (b"fit", {}):
            self.host.publish("", "q", foreign_message(body, headers=headers))
        with capturedLogs() as events:
            self.assertEqual(self.peer.subscribe(), [b"fit"])
        self.assertEqual((self.depth(), ["can't carry" in each["reason"] for each in events]), (1, [True]))

    def test_no_local(self):
        self.assertEqual(self.peer.subscribe(arguments={"x-qpid-no-local": True}), [])
        self.connect().send(transfer(b"foreign"))
        self.assertEqual((self.peer.heard(), self.depth()), ([b"foreign"], 5))

    def test_deleting_a_queue_ends_the_sessions_of_other_connections(self):
        other = self.connect()
        for peer in self.peer, other:
            peer.subscribe(messages=0)
        self.assertEqual(self.peer.send(m.QueueDelete("q"), m.MessageCancel("c")), [])
        self.assert_failed(other.heard(), 408)

    def test_refusals(self):
        self.peer.subscribe(exclusive=True)
        self.assert_refused(m.MessageSubscribe("q"), 405)
        self.assert_refused(m.MessageSubscribe("q", accept_mode=2), 531)
        self.assert_refused(m.MessageFlow("none"), 404)
        self.assert_failed(self.peer.send(m.MessageSubscribe("q", "c")), 530)

    def test_a_client_that_stops_reading_is_sent_no_more(self):
        slow = self.connect()
        slow.subscribe(accept_mode=m.ACCEPT_NONE)
        slow.link.stall()
        self.peer.send(*map(transfer, numbered(300, 10_000)))
        self.assertGreater(self.depth(), 200)
        self.assertLess(slow.link.buffered_bytes, 2**20)
        slow.link.unstall()
        self.assertEqual(slow.heard(), numbered(300, 10_000))

    def test_incomplete_transfers_are_bounded(self):
        for module in consumer, deliveries:
            self.patch(module, "WINDOW_MAX", 3)
        self.assertEqual(self.peer.subscribe(messages=100, mode=m.WINDOW, accept_mode=m.ACCEPT_NONE), numbered(3))
        self.assertEqual(self.peer.send(m.SessionCompleted(span(0))), [b"3"])

    def test_browsed_transfers_and_subscriptions_are_bounded(self):
        self.patch(deliveries, "BROWSED_MAX", 3)
        self.limit(consumers_max=1)
        self.peer.subscribe(acquire_mode=m.NOT_ACQUIRED)
        self.assertEqual(self.peer.ask(m.MessageAcquire(span(0, 4))), m.Acquired(span(2, 4)))
        self.assert_failed(self.peer.send(m.MessageSubscribe("q", "d")), 506)
