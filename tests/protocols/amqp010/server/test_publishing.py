from qmesh.broker import BrokerSettings
from qmesh.broker.session import transaction
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Limits
from qmesh.protocols.amqp010.wire.properties import MessageProperties
from tests.protocols.amqp010.server.harness import ServerTestCase, span, transfer


def answered(body=b"m", key="q", **delivery):
    return transfer(body, key, accept_mode=m.ACCEPT_EXPLICIT, **delivery)


class PublishingTests(ServerTestCase):
    settings = BrokerSettings(message_bytes_max=200_000)

    def test_a_transfer_is_neither_complete_nor_accepted_before_its_sync(self):
        self.syncs.hold()
        self.assertEqual(self.peer.send(answered(), transfer(b"m"), m.SessionFlush(completed=True)), [])
        self.assertEqual(self.peer.send(answered(), m.ExecutionSync(), m.SessionFlush(completed=True)), [])
        self.assertEqual(self.peer.incomplete, 4)
        self.syncs.step()
        self.assertEqual((self.peer.heard(), self.peer.incomplete), ([m.MessageAccept(span(1))], 2))
        self.syncs.release()
        self.assertEqual((self.peer.heard(), self.peer.incomplete), ([m.MessageAccept(span(3))], 0))

    def test_what_goes_nowhere_is_rejected(self):
        self.peer.send(m.QueueDeclare("one", arguments={"qpid.max_count": 1}), transfer(b"m", "one"))
        heard = self.peer.send(answered(key="none"), answered(immediate=True), answered(key="one"))
        self.assertEqual([(each.transfers, each.code) for each in heard], [(span(3), 1), (span(4), 2), (span(5), 0)])
        self.assertEqual(self.peer.send(answered(key="none", discard_unroutable=True)), [m.MessageAccept(span(6))])
        self.assert_refused(transfer(b"m", "one"), 506, "full queue")

    def test_a_refusal_completes_just_what_came_before_it(self):
        heard = self.peer.send(transfer(b"safe"), transfer(b"m", exchange="none"), transfer(b"after"))
        self.assert_failed(heard, 404)
        self.assertEqual((heard[0].command_id, self.peer.complete_below, self.depth()), (2, 2, 1))

    def test_unfit_messages(self):
        self.assert_refused(transfer(bytes(200_001)), 506, "200000")
        self.assert_refused(transfer(b"m", message=MessageProperties(user_id=b"root")), 403, "user_id")
        self.assert_refused(transfer(b"m", message=MessageProperties(application_headers=b"\0\0\0\1x")), 531)
        self.assert_refused(transfer(b"m", priority=10), 531, "priority")
        self.assert_refused(transfer(b"m", priority=1, delivery_mode=3), 531, "delivery-mode")
        self.assertEqual(self.depth(), 0)

    def test_a_large_message_is_cut_to_the_consumers_frames(self):
        self.peer.send(transfer(body := bytes(range(250)) * 800))
        consumer = self.connect(max_frame_size=4096)
        consumer.decoder.limits = Limits(frame_bytes_max=4096)
        self.assertEqual(consumer.subscribe(), [body])

    def test_a_full_disk_holds_transfers_and_lets_accepts_past(self):
        self.peer.send(transfer(b"old"))
        self.peer.subscribe(messages=1)
        self.broker.alarm.update("the disk is full", False)
        self.peer.send(transfer(b"new"), m.MessageAccept(span(0)), m.ExecutionSync())
        self.assertEqual((self.peer.incomplete, self.depth(), self.host.queues["q"].unsettled_count), (3, 0, 0))
        self.peer.send(*[transfer(bytes(150_000))] * 8)
        self.assertFalse(self.peer.link.auto_read)
        self.broker.alarm.update(None, False)
        self.assertEqual((self.peer.heard(), self.peer.incomplete, self.depth()), ([], 0, 9))
        self.assertTrue(self.peer.link.auto_read)


class TransactionTests(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.peer.send(m.QueueDeclare("out", durable=True), transfer(b"in"), m.TxSelect())
        self.peer.subscribe()
        self.peer.send(m.MessageAccept(span(0)), transfer(b"result", "out"))

    def test_a_commit_completes_once_synced(self):
        self.assertEqual(self.depth("out"), 0)
        self.syncs.hold()
        self.peer.send(m.TxCommit())
        self.assertEqual(self.peer.incomplete, 1)
        self.syncs.release()
        self.assertEqual((self.peer.heard(), self.peer.incomplete), ([], 0))
        self.restart()
        self.assertEqual((self.depth(), self.depth("out")), (0, 1))

    def test_a_commit_that_a_full_queue_refuses_accepts_nothing(self):
        self.peer.send(m.QueueDeclare("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"}))
        self.assert_failed(self.peer.send(transfer(b"refused", "full"), m.TxCommit()), 506, "no accept was applied")
        self.assertEqual((self.depth(), self.depth("out")), (1, 1))

    def test_a_large_commit_completes_once_synced_and_before_what_follows(self):
        self.patch(transaction, "SMALL_COUNT_MAX", 1)
        self.peer.send(transfer(b"more", "out"))
        self.syncs.hold()
        self.peer.send(m.TxCommit(), transfer(b"uncommitted", "out"))
        self.assertEqual(self.peer.incomplete, 2)
        self.syncs.release()
        self.assertEqual((self.peer.heard(), self.peer.incomplete), ([], 0))
        self.restart()
        self.assertEqual((self.depth(), self.depth("out")), (0, 2))

    def test_a_large_commit_that_a_full_queue_refuses_does_nothing(self):
        self.patch(transaction, "SMALL_COUNT_MAX", 1)
        self.peer.send(m.QueueDeclare("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"}))
        self.assert_failed(self.peer.send(transfer(b"refused", "full"), m.TxCommit()), 506, "nothing was sent")
        self.assertEqual((self.depth(), self.depth("out")), (1, 0))

    def test_after_a_rollback_deliveries_stay_acquired(self):
        self.assertEqual(self.peer.send(m.TxRollback(), m.TxCommit()), [])
        self.assertEqual((self.peer.send(m.MessageRelease(span(0), True)), self.depth("out")), ([b"in"], 0))

    def test_the_end_of_the_session_rolls_back(self):
        self.peer.link.close()
        self.assertEqual((self.depth(), self.depth("out")), (1, 0))

    def test_size_is_bounded(self):
        self.patch(transaction, "UNCOMMITTED_BYTES_MAX", 10_000)
        self.assert_failed(self.peer.send(*[transfer(bytes(4000))] * 3), 506, "commit more often")
        self.assertEqual(self.depth(), 1)
