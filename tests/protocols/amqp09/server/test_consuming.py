from msgspec.structs import replace

from qmesh.broker import BrokerSettings
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.frames import FRAME_BYTES_MAX, HEADER, frame
from qmesh.protocols.amqp09.wire.properties import Properties, encode_header
from qmesh.protocols.amqp09.wire.tables import encode_table
from tests.broker.harness import message, numbered
from tests.protocols.amqp09.server.harness import ServerTestCase, headers_of
from tests.support.formats import Format


class BatchTests(ServerTestCase):
    def test_a_lone_consumer_gets_every_size_in_order(self):
        sizes = [1, 5000, 0, 2, FRAME_BYTES_MAX - 100, FRAME_BYTES_MAX, 3, 300_000, 4]
        for no_ack in (False, True):
            for first in range(len(sizes)):
                bodies = [bytes([size % 251]) * size for size in sizes[first:]]
                self.peer.publish(*bodies)
                self.assertEqual(self.peer.consume(no_ack=no_ack) + self.peer.bodies(), bodies)
                self.peer.send(m.BasicAck(0, multiple=True))
                self.peer.call(m.BasicCancel("c"))
                self.assertEqual(self.depth(), 0)

    def test_what_went_out_in_a_batch_comes_back_as_redelivered(self):
        self.peer.publish(*numbered(5))
        self.peer.call(m.BasicQos(0, 3))
        self.assertEqual(self.peer.consume(), numbered(3))
        self.peer.send(m.BasicAck(2))
        self.assertEqual(self.peer.bodies(), [b"3"])
        self.peer.call(m.BasicCancel("c"))
        self.peer.call(m.BasicRecover(requeue=True))
        self.peer.send(m.BasicQos(0, 0), m.BasicConsume(queue="q", consumer_tag="d"))
        heard = [(each.body, each.method.redelivered) for each in self.peer.heard() if hasattr(each, "body")]
        self.assertEqual(heard, [(b"0", True), (b"2", True), (b"3", True), (b"4", False)])


class PrefetchTests(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.peer.declare("other")
        self.peer.publish(*numbered(9))
        self.peer.publish(*numbered(9, start=10), key="other")

    def test_each_consumer_has_its_own_window(self):
        self.peer.call(m.BasicQos(0, 2))
        self.assertEqual(self.peer.consume() + self.peer.consume("other", "d"), [b"0", b"1", b"10", b"11"])
        self.peer.send(m.BasicAck(3), m.BasicAck(4))
        self.assertEqual(self.peer.bodies(), [b"12", b"13"])

    def test_a_global_window_is_shared_fairly(self):
        self.peer.call(m.BasicQos(0, 1, global_=True))
        bodies = self.peer.consume() + self.peer.consume("other", "d")
        for tag in range(1, 6):
            self.peer.send(m.BasicAck(tag))
            bodies += self.peer.bodies()
        self.assertEqual(sorted(bodies), [b"0", b"1", b"10", b"11", b"12", b"2"])

    def test_a_consumer_keeps_the_prefetch_that_it_started_with(self):
        self.peer.call(m.BasicQos(0, 1))
        self.assertEqual(self.peer.consume(), [b"0"])
        self.peer.send(m.BasicQos(0, 3))
        self.assertEqual(self.peer.bodies(), [])
        self.assertEqual(self.peer.consume("other", "d"), [b"10", b"11", b"12"])
        self.peer.send(m.BasicAck(1))
        self.assertEqual(self.peer.bodies(), [b"1"])

    def test_celerys_later_qos_reaches_its_running_consumer(self):
        peer = self.connect(properties={"product": "py-amqp"})
        peer.call(m.BasicQos(0, 1))
        self.assertEqual(peer.consume(), [b"0"])
        peer.send(m.BasicQos(0, 3))
        self.assertEqual(peer.bodies(), [b"1", b"2"])

    def test_no_ack_ignores_windows(self):
        self.peer.call(m.BasicQos(0, 1, global_=True))
        self.assertEqual(self.peer.consume(no_ack=True), numbered(9))
        self.restart()
        self.assertEqual(self.depth(), 0)

    def test_flow_pauses_deliveries(self):
        self.assertEqual(self.peer.call(m.ChannelFlow(False)), m.ChannelFlowOk(False))
        self.assertEqual(self.peer.consume(), [])
        self.peer.send(m.ChannelFlow(True))
        self.assertEqual(self.peer.bodies(), numbered(9))


class SettlementTests(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.peer.publish(*numbered(5))
        self.peer.consume()

    def test_acks_before_an_unknown_tag_count(self):
        self.peer.send(m.BasicAck(2, multiple=True), m.BasicAck(4), m.BasicAck(4), m.BasicAck(5))
        self.assert_closed(self.peer, 406, "unknown delivery tag 4")
        self.assertEqual(self.connect().consume(), [b"2", b"4"])

    def test_requeued_messages_come_back_in_order_and_marked(self):
        self.peer.send(m.BasicReject(4, requeue=True), m.BasicReject(1), m.BasicNack(3, multiple=True, requeue=True))
        again = [(each.body, each.method.redelivered) for each in self.peer.heard()]
        self.assertEqual(again, [(b"1", True), (b"2", True), (b"3", True)])

    def test_recover(self):
        self.peer.send(m.BasicRecover(requeue=False))
        reply, *again = self.peer.heard()
        self.assertEqual((reply, [each.body for each in again]), (m.BasicRecoverOk(), numbered(5)))

    def test_deliveries_outlive_their_consumer(self):
        self.assertEqual(self.peer.call(m.BasicCancel("c")), m.BasicCancelOk("c"))
        self.peer.send(m.BasicAck(0, multiple=True), m.ChannelClose())
        self.assertEqual((self.peer.heard(), self.depth()), ([m.ChannelCloseOk()], 0))

    def test_deleting_a_queue_tells_only_those_who_understand(self):
        old = self.connect(properties={"product": "old"})
        old.consume()
        self.connect().call(m.QueueDelete(0, "q"))
        self.assertEqual((self.peer.heard(), old.heard()), ([m.BasicCancel("c", nowait=True)], []))
        self.peer.send(m.BasicCancelOk("c"), m.BasicAck(1))
        self.assertEqual(self.peer.heard(), [])

    def test_a_channel_that_deletes_its_own_queue_hears_the_answer_first(self):
        self.peer.send(m.QueueDelete(0, "q"))
        self.assertEqual(self.peer.heard(), [m.QueueDeleteOk(0), m.BasicCancel("c", nowait=True)])


class ConsumerTests(ServerTestCase):
    settings = BrokerSettings(cache_bytes=100_000)

    def test_refusals(self):
        self.peer.consume(exclusive=True)
        self.assert_refused(m.BasicConsume(0, "q"), 403)
        self.assert_refused(m.BasicConsume(0, ""), 404)
        self.assert_refused(m.BasicQos(prefetch_size=1), 540)
        for arguments in ({"x-priority": "high"}, {"x-stream-offset": 0}, {"x-filter-jms-selector": "a=1"}):
            self.assert_refused(m.BasicConsume(0, "q", arguments=arguments), 406)
        self.peer.send(m.BasicConsume(0, "q", "c"))
        self.assert_closed(self.peer, 530)

    def test_consumers_are_bounded(self):
        self.limit(consumers_max=2)
        self.peer.consume(tag="a")
        self.peer.call(m.BasicCancel("a"))
        self.peer.consume(tag="b")
        self.peer.consume(tag="c")
        self.peer.send(m.BasicConsume(0, "q"))
        self.assert_closed(self.peer, 406, "consumers")

    def test_gets_that_read_the_disk_keep_the_channel_in_order(self):
        bodies = numbered(40, size=20_000)
        self.peer.publish(*bodies)
        self.peer.send(*[m.BasicGet(0, "q", no_ack=True)] * 41, m.QueuePurge(0, "q"))
        *got, empty, purged = self.peer.heard()
        self.assertEqual(
            [(each.body, each.method.message_count) for each in got], list(zip(bodies, range(39, -1, -1), strict=True))
        )
        self.assertEqual((empty, purged), (m.BasicGetEmpty(), m.QueuePurgeOk(0)))

    def test_a_message_that_amqp_cannot_carry_waits_and_blocks_nothing(self):
        for body, key in [(b"odd", "k" * 300), (b"1", "k"), (b"2", "k")]:
            self.host.publish("", "q", replace(message(body, routing_key=key), format=Format.ROCKETMQ))
        self.assertEqual(self.peer.get().body, b"1")
        self.assertEqual((self.peer.consume(), self.depth()), ([b"2"], 1))

    def test_a_get_passes_over_any_number_of_them_and_warns_of_each_once(self):
        warnings = []
        self.patch(self.host, "warn", lambda *_, **fields: warnings.append(fields))
        for body, key in [(b"odd", "k" * 300)] * 1001 + [(b"1", "k")]:
            self.host.publish("", "q", replace(message(body, routing_key=key), format=Format.ROCKETMQ))
        self.assertEqual((self.peer.get().body, self.peer.get()), (b"1", m.BasicGetEmpty()))
        self.assertEqual((len(warnings), self.depth()), (1001, 1001))

    def test_a_dead_letter_whose_history_outgrew_every_frame_blocks_nothing(self):
        self.peer.declare("brief", message_ttl=0, dead_letter_exchange="", dead_letter_routing_key="q")
        self.peer.publish(b"wordy", key="brief", headers={"k": "v" * (FRAME_BYTES_MAX - 50)})
        self.peer.publish(b"1", key="brief")
        self.assertEqual((self.peer.consume(), self.depth()), ([b"1"], 1))

    def test_multiple_acks_reach_back_to_what_a_rollback_restored(self):
        self.peer.publish(*numbered(6))
        self.peer.consume()
        self.peer.call(m.TxSelect())
        self.peer.send(m.BasicAck(3, multiple=True))
        self.peer.call(m.TxRollback())
        self.peer.send(m.BasicAck(4, multiple=True), m.BasicAck(5, multiple=True))
        self.peer.call(m.TxCommit())
        self.peer.call(m.ChannelClose())
        self.assertEqual(self.depth(), 1)


class ReportedCases(ServerTestCase):
    """Scenarios that hurt users of other brokers."""

    def test_a_delivery_limit_counts_across_a_restart(self):
        def deliveries_until_dead(name, restart_after=None):
            self.peer.declare(
                name, queue_type="quorum", delivery_limit=4, dead_letter_exchange="", dead_letter_routing_key="q"
            )
            self.peer.publish(b"poison", key=name)
            seen = []
            while (got := self.peer.get(name, no_ack=False)) != m.BasicGetEmpty():
                seen.append((got.method.redelivered, headers_of(got).get("x-delivery-count")))
                self.peer.send(m.BasicReject(got.method.delivery_tag, requeue=True))
                if len(seen) == restart_after:
                    self.restart()
            self.assertEqual(headers_of(self.peer.get())["x-death"][0]["reason"], "delivery_limit")
            return seen

        expected = [(False, None), (True, 1), (True, 2), (True, 3), (True, 4)]
        self.assertEqual(deliveries_until_dead("steady"), expected)
        self.assertEqual(deliveries_until_dead("restarted", restart_after=2), expected)

    def test_an_empty_body_has_no_body_frame(self):
        self.peer.consume()
        self.peer.publish(b"", headers={"k": "v"})
        header = encode_header(Properties(headers=encode_table({"k": "v"})), 0)
        expected = self.peer.frames(m.BasicDeliver("c", 1, False, "", "q")) + frame(HEADER, 1, header)
        self.assertEqual(self.peer.link.read_outbound_bytes(), expected)

    def test_headers_over_one_consumers_frame_limit_stay_for_others(self):
        self.peer.publish(b"wordy", headers={"k": "v" * 5000})
        small = self.connect(frame_max=4096)
        small.send(m.BasicGet(0, "q", no_ack=True))
        self.assert_closed(small, 311, "larger frame_max")
        small.reopen()
        small.send(m.BasicConsume(0, "q", "c", no_ack=True, nowait=True))
        self.assert_closed(small, 311, "larger frame_max")
        self.assertEqual(self.peer.consume(), [b"wordy"])
