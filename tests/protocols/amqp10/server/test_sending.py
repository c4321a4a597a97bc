"""Clients that send."""

from datetime import UTC, datetime

from qmesh.broker import BrokerSettings
from qmesh.protocols.amqp10.server.inbound import CREDIT
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire import sections as s
from qmesh.protocols.amqp10.wire.sections import Header, Properties, encode_section
from qmesh.protocols.amqp10.wire.values import Described, Symbol
from tests.broker.harness import START_SECONDS
from tests.protocols.amqp10.server.harness import ServerTestCase, accepted, bodies, message


class LargePropertiesTests(ServerTestCase):
    def test_what_may_be_decoded_is_bounded(self):
        large = message(b"m", encode_section(s.APPLICATION_PROPERTIES, {"a": bytes(128 * 1024)}))
        self.assert_error(self.peer.transfer(large), p.Rejected, "resource-limit-exceeded", "move large values")


class SmallDiskTests(ServerTestCase):
    def start(self):
        self.disk.capacity_bytes = 100_000
        super().start()

    def test_a_message_without_room_is_rejected_and_the_link_goes_on(self):
        self.assert_error(self.peer.publish(bytes(100_000)), p.Rejected, "resource-limit-exceeded", "has room for")
        self.assertEqual((self.peer.publish(b"small"), self.depth()), ([accepted(1)], 1))


class SendingTests(ServerTestCase):
    settings = BrokerSettings(message_bytes_max=10_000)

    def test_acceptance_waits_for_the_sync_and_covers_a_range(self):
        self.syncs.hold()
        self.assertEqual(self.peer.publish(b"a"), [])
        self.assertEqual(self.peer.publish(b"b") + self.peer.publish(b"c", b"d"), [])
        self.syncs.step()
        self.assertEqual(self.peer.heard(), [accepted(0)])
        self.syncs.release()
        self.assertEqual(self.peer.heard(), [accepted(1, 3)])
        self.restart()
        self.assertEqual(bodies(self.peer.consume()), [b"a", b"b", b"c", b"d"])

    def test_ranges_skip_other_links_and_wrap_around(self):
        self.peer.sender("/exchanges/amq.direct/nowhere", handle=5)
        self.peer.next_id = p.SERIAL_MASK - 2
        frames = self.peer.transfers
        self.peer.link.write_inbound(frames(message()) + frames(message(), handle=5) + frames(message(), message()))
        released = p.Disposition(p.RECEIVER, p.SERIAL_MASK - 1, p.SERIAL_MASK - 1, True, p.Released())
        self.assertEqual(
            self.peer.heard(), [released, accepted(p.SERIAL_MASK - 2), accepted(p.SERIAL_MASK), accepted(0)]
        )

    def test_presettled_messages_get_no_answer(self):
        self.assertEqual((self.peer.publish(b"a", settled=True), self.depth()), ([], 1))

    def test_credit_follows_the_disk(self):
        self.syncs.hold()
        self.assertEqual(self.peer.publish(*[b"m"] * CREDIT), [])
        self.syncs.release()
        acceptance, flow = self.peer.heard()
        self.assertEqual((acceptance, flow.delivery_count, flow.link_credit), (accepted(0, CREDIT - 1), CREDIT, CREDIT))
        self.assert_error(self.peer.publish(*[b"m"] * (CREDIT + 1)), p.Detach, "transfer-limit-exceeded")

    def test_a_full_disk_refuses_by_name_and_withholds_credit(self):
        self.broker.alarm.update("the disk is nearly full", False)
        self.assert_error(self.peer.publish(b"a"), p.Rejected, "resource-limit-exceeded", "nearly full")
        other = self.connect()
        self.assertEqual([type(each) for each in other.sender()], [p.Attach])
        self.assertEqual(self.peer.call(p.Close()), [p.Close()])
        self.broker.alarm.update(None, False)
        self.assertEqual((other.heard()[0].link_credit, self.depth()), (CREDIT, 0))

    def test_frames_are_assembled_and_may_be_aborted(self):
        self.peer.send(p.Transfer(0, 0, b"t", 0, more=True), payload=b"junk")
        self.peer.send(p.Transfer(0, aborted=True))
        whole = message(b"x" * 3000)
        self.peer.send(p.Transfer(0, 1, b"t", 0, more=True), payload=whole[:5])
        self.assertEqual(self.peer.call(p.Transfer(0), payload=whole[5:]), [accepted(1)])
        self.peer.next_id = 2
        self.assertEqual(self.peer.publish(b"y" * 3000, b"z", frame_bytes=512), [accepted(2, 3)])
        self.assertEqual(bodies(self.peer.consume()), [b"x" * 3000, b"y" * 3000, b"z"])

    def test_size_limits(self):
        for frame_bytes in (512, 20_000):
            peer = self.connect()
            self.assertEqual(peer.sender()[0].max_message_size, 10_000)
            self.assert_error(peer.publish(bytes(10_001), frame_bytes=frame_bytes), p.Detach, "message-size-exceeded")
        for handle in (1, 2, 3):
            self.peer.sender(handle=handle)
            heard = self.peer.call(p.Transfer(handle, handle, b"t", 0, more=True), payload=bytes(9000))
        self.assert_error(heard, p.Detach, "resource-limit-exceeded", "unfinished messages")
        self.assertEqual(self.depth(), 0)

    def test_a_refusal_costs_only_its_message(self):
        heard = self.peer.transfer(message(b"a"), b"junk", message(b"b", Properties(user_id=b"root")), message(b"c"))
        self.assert_error(heard[:1], p.Rejected, "decode-error")
        self.assert_error(heard[:2], p.Rejected, "unauthorized-access", "root")
        self.assertEqual(heard[2:], [accepted(0), accepted(3)])
        self.assertEqual(self.peer.transfer(message(b"d", Properties(user_id=b"guest"))), [accepted(4)])

    def test_a_full_queue_rejects_or_detaches(self):
        self.declare("small", max_length=1, overflow="reject-publish")
        self.peer.sender("small", handle=5)
        self.peer.publish(b"a", handle=5)
        self.assert_error(self.peer.publish(b"b", handle=5), p.Rejected, "resource-limit-exceeded", "full")
        self.assert_error(self.peer.publish(b"b", handle=5, settled=True), p.Detach, "resource-limit-exceeded")

    def test_a_deleted_queue_ends_the_link(self):
        self.host.delete_queue("q", None)
        self.assert_error(self.peer.publish(b"a"), p.Detach, "resource-deleted")
        self.assertEqual(self.peer.publish(b"b") + self.peer.call(p.Detach(0, True)), [])

    def test_what_is_not_built_is_refused_by_name(self):
        for transfer, text in [
            (p.Transfer(0, 0, b"t", 0, state=Described(0x34, [b"txn"])), "transactions"),
            (p.Transfer(0, 0, b"t", 0, resume=True), "link recovery"),
            (p.Transfer(0, 0, b"t", 0x80013700), "message-format"),
        ]:
            peer = self.connect()
            peer.sender()
            self.assert_error(peer.call(transfer, payload=message()), p.Detach, "not-implemented", text)
        self.assertEqual(self.depth(), 0)

    def test_expiry(self):
        soon = Properties(absolute_expiry_time=datetime.fromtimestamp(START_SECONDS + 1, UTC))
        late = Header(ttl=9000)
        self.peer.transfer(message(b"ttl", Header(ttl=1000)), message(b"time", late, soon), message(b"kept", late))
        self.loop.advance(2)
        self.assertEqual(bodies(self.peer.consume()), [b"kept"])

    def test_priority_defaults_to_four(self):
        self.declare("p", max_priority=9)
        self.peer.sender("p", handle=5)
        self.peer.transfer(
            message(b"3", Header(priority=3)), message(b"4"), message(b"5", Header(priority=5)), handle=5
        )
        self.assertEqual(bodies(self.peer.consume("p")), [b"5", b"4", b"3"])

    def test_only_delivery_annotations_are_removed(self):
        hop = encode_section(s.DELIVERY_ANNOTATIONS, {Symbol("x-opt-hop"): 1})
        before, after = Header(True).encode(), message(b"m", Properties(7)) + encode_section(s.FOOTER, {})
        self.peer.transfer(before + hop + after)
        self.assertEqual(self.peer.consume()[0].message, before + after)
