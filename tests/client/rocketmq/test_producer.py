import asyncio
import os
import threading
import time

from qmesh.client import (
    BacklogFullError,
    BrokerError,
    ConfigurationError,
    InvalidMessageError,
    Message,
    NoRouteError,
    OrderStoppedError,
    RequestTimeoutError,
    SendStatus,
    UnreachableError,
    Verdict,
)
from qmesh.net import BlockingCallError
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from tests.client.rocketmq.fakes import SENDS, FakeClusterCase, ignore, refuse
from tests.support.processes import PATIENCE, wait_until

SEND, BATCH = SENDS
ORDER = Message("orders", b"order")
ON_A, ON_B = 0, 1  # Order keys.


def numbered(count):
    return [Message("orders", str(number)) for number in range(count)]


class RetryTests(FakeClusterCase):
    def brokers_used(self, producer, count=6):
        return {producer.send(ORDER).queue.broker_name for _ in range(count)}

    def test_a_retry_goes_to_the_other_broker_and_later_sends_keep_away(self):
        self.a.answers[SEND] = refuse(Response.SERVICE_NOT_AVAILABLE)
        self.assertEqual(self.brokers_used(self.producer()), {"b"})
        self.assertEqual((len(self.a.requests[SEND]), len(self.b.stored)), (1, 6))

    def test_a_dead_broker_is_passed_over(self):
        self.a.stop()
        self.assertEqual(self.brokers_used(self.producer()), {"b"})

    def test_a_replica_gets_no_sends(self):
        self.a.id = 1
        self.assertEqual(self.brokers_used(self.producer()), {"b"})
        self.assertEqual(self.a.peers, [])

    def test_a_lone_broker_is_tried_until_it_recovers_with_the_same_message_id(self):
        self.names.brokers = [self.a]
        self.a.once[SEND] = [self.a.hang_up, refuse(Response.SYSTEM_BUSY), self.a.hang_up]
        result = self.producer().send(ORDER)
        self.assertEqual([result.message_id in send.text("i") for send in self.a.requests[SEND]], [True] * 4)

    def test_a_lasting_refusal_is_tried_once_on_each_broker(self):
        self.a.answers[SEND] = self.b.answers[SEND] = refuse(Response.NO_PERMISSION, "read\nonly")
        error = self.assertRaises(BrokerError, self.producer().send, ORDER)
        self.assertEqual((error.code, len(self.a.requests[SEND]), len(self.b.requests[SEND])), (16, 1, 1))
        self.assertRegex(str(error), r"127.0.0.1:\d+ refused with code 16: read only")

    def test_an_illegal_message_is_not_retried(self):
        self.a.answers[SEND] = self.b.answers[SEND] = refuse(Response.MESSAGE_ILLEGAL)
        self.assertRaises(BrokerError, self.producer().send, ORDER)
        self.assertEqual(len(self.a.requests[SEND] + self.b.requests[SEND]), 1)

    def test_a_silent_broker_times_out_and_is_avoided(self):
        producer = self.producer()
        self.brokers_used(producer)
        self.a.answers[SEND] = ignore
        self.assertRaises(RequestTimeoutError, producer.send, ORDER, order_key=ON_A, timeout=0.05)
        self.assertEqual(self.brokers_used(producer), {"b"})

    def test_an_answer_that_lies_unread_while_the_client_is_busy_is_not_late(self):
        def answer(broker):
            broker.peers[0].send(broker.store(broker.requests[SEND][-1]))

        self.brokers_used(producer := self.producer())
        self.a.once[SEND] = self.b.once[SEND] = [ignore, ignore]
        stalling = producer.send_async(ORDER, order_key=ON_B)
        stalling.add_done_callback(lambda _: (self.loop.execute(answer, self.a), time.sleep(0.7)))
        sent = producer.send_async(ORDER, order_key=ON_A, timeout=0.5)
        wait_until(lambda: not self.a.once[SEND], "both sends")
        self.loop.execute(answer, self.b)
        self.assertEqual(sent.result().status, SendStatus.OK)

    def test_a_weak_acknowledgement_shows_in_the_status(self):
        def stored_late(request):
            return request.reply(Response.FLUSH_DISK_TIMEOUT, self.a.store(request).fields)

        self.a.answers[SEND] = stored_late
        producer = self.producer(check_transaction=self.fail)
        self.assertIs(producer.send(ORDER, order_key=ON_A).status, SendStatus.FLUSH_DISK_TIMEOUT)
        self.assertRaises(BrokerError, producer.send_in_transaction, ORDER, self.fail, order_key=ON_A)

    def test_a_garbled_answer_fails_its_send_only(self):
        self.a.once[SEND] = [lambda request: request.reply()]
        producer = self.producer()
        self.assertRaises(BrokerError, producer.send, ORDER, order_key=ON_A)
        self.assertEqual(producer.send(ORDER, order_key=ON_A).offset, 0)

    def test_a_failure_that_nobody_waits_for_is_logged(self):
        producer = self.producer()
        producer.send_oneway(Message("missing", b"x"))
        producer.flush()
        self.assertTrue(self.log.has("could not be sent: no route to the topic 'missing'"))

    def test_a_lost_verdict_is_left_to_the_check(self):
        self.a.answers[Request.END_TRANSACTION] = self.a.hang_up
        producer = self.producer(check_transaction=self.fail)
        producer.send_in_transaction(ORDER, lambda _: Verdict.COMMIT, order_key=ON_A)
        self.assertTrue(self.log.has("so the broker will ask for it"))
        self.assertRaises(TypeError, producer.send_in_transaction, ORDER, lambda _: True)


class OrderTests(FakeClusterCase):
    def test_retries_keep_the_order_and_waiting_sends_merge(self):
        for code in SENDS:
            self.a.once[code] = [refuse(Response.SYSTEM_BUSY), self.a.hang_up, self.a.store, self.a.hang_up]
        producer = self.producer()
        futures = [producer.send_async(message, order_key=ON_A) for message in numbered(500)]
        self.assertEqual([future.result().offset for future in futures], list(range(500)))
        self.assertEqual((self.a.stored, self.b.stored), ([b"%d" % number for number in range(500)], []))
        self.assertLess(sum(len(self.a.requests[code]) for code in SENDS), 250)

    def test_a_key_stays_with_its_queue_when_the_broker_leaves_the_route(self):
        producer = self.producer()
        producer.send(ORDER, order_key=ON_A)
        self.names.brokers = [self.b]
        self.a.stop()
        for _ in range(2):
            self.assertRaises((UnreachableError, RequestTimeoutError), producer.send, ORDER, order_key=0, timeout=0.3)
        self.assertEqual(producer.send(ORDER, order_key=ON_B).offset, 0)

    def test_what_waits_behind_a_failed_send_fails_too(self):
        self.a.once[SEND] = [ignore]
        producer = self.producer()
        futures = [producer.send_async(ORDER, order_key=ON_A)]
        (first,) = wait_until(lambda: self.a.requests[SEND], "the first send")
        futures += [producer.send_async(message, order_key=ON_A) for message in numbered(3)]
        producer.send(ORDER, order_key=ON_B)
        self.loop.execute(self.a.peers[0].send, first.reply(Response.MESSAGE_ILLEGAL))
        self.assertEqual([type(future.exception()) for future in futures], [BrokerError] * 4)
        self.assertEqual(self.a.stored, [])

    def test_an_unawaited_failure_stops_its_queue_until_the_order_is_resumed(self):
        self.a.once[SEND] = [refuse(Response.MESSAGE_ILLEGAL)]
        producer, messages = self.producer(), numbered(3)
        self.assertIsInstance(producer.send_async(messages[0], order_key=ON_A).exception(), BrokerError)
        self.assertIsInstance(producer.send_async(messages[1], order_key=ON_A).exception(), OrderStoppedError)
        with self.assertRaisesRegex(OrderStoppedError, "because the test says so.*resume_order"):
            producer.send(messages[2], order_key=ON_A)
        producer.send(ORDER, order_key=ON_B)
        producer.resume_order()
        for message in messages:
            producer.send(message, order_key=ON_A)
        self.assertEqual(self.a.stored, [b"0", b"1", b"2"])

    def test_a_failure_that_its_caller_waits_for_stops_nothing(self):
        self.a.once[SEND] = [refuse(Response.MESSAGE_ILLEGAL)] * 2
        self.a.once[BATCH] = [refuse(Response.MESSAGE_ILLEGAL)]
        producer = self.producer()

        async def send():
            await producer.send_async(ORDER, order_key=ON_A)

        self.assertRaises(BrokerError, producer.send, ORDER, order_key=ON_A)
        self.assertRaises(BrokerError, producer.send_batch, [ORDER], order_key=ON_A)
        self.assertRaises(BrokerError, asyncio.run, send())
        self.assertEqual(producer.send(ORDER, order_key=ON_A).offset, 0)

    def test_nothing_overtakes_a_send_that_found_no_route(self):
        self.names.brokers = []
        producer = self.producer()
        waiting = producer.send_async(ORDER, order_key=ON_A)
        impatient = producer.send_async(ORDER, order_key=ON_A, timeout=0.05)
        self.assertIsInstance(impatient.exception(), NoRouteError)
        self.names.brokers = [self.a, self.b]
        self.assertIsInstance(waiting.exception(), NoRouteError)
        self.assertRaises(OrderStoppedError, producer.send, ORDER, order_key=ON_A)
        producer.send(ORDER)
        producer.resume_order()
        producer.send(ORDER, order_key=ON_A)

    def test_given_queues_keep_keys_in_place_for_a_producer_that_starts_while_a_broker_is_down(self):
        self.names.brokers = [self.b]
        producer = self.producer(order_queues={"orders": {"b": 1, "a": 1}})
        self.assertEqual(producer.send(ORDER, order_key=ON_B).queue.broker_name, "b")
        with self.assertRaisesRegex(UnreachableError, "no master of the broker 'a'"):
            producer.send(ORDER, order_key=ON_A, timeout=0.1)
        self.names.brokers = [self.a, self.b]
        self.assertEqual(producer.send(ORDER, order_key=ON_A).queue.broker_name, "a")
        for wrong in 4, {}, {"a": 0}, ["a"]:
            self.assertRaises(ConfigurationError, self.producer, order_queues={"orders": wrong})

    def test_a_faulty_selector_fails_its_send(self):
        producer = self.producer()
        self.assertRaises(IndexError, producer.send, ORDER, selector=lambda queues, _: queues[9])
        self.assertRaises(ConfigurationError, producer.send, ORDER, selector=lambda queues, _: 0)
        self.assertRaises(ConfigurationError, producer.send, ORDER, selector=min, order_key="k")
        self.assertRaises(BlockingCallError, producer.send, ORDER, selector=lambda *_: producer.send(ORDER))


class MergeTests(FakeClusterCase):
    def burst(self, producer, messages, **ordering):
        """Sends that reach the loop in one turn."""
        producer.send(ORDER), producer.send(ORDER)
        return producer._loop.submit(lambda: [producer.send_async(m, **ordering) for m in messages]).result()

    def test_a_burst_travels_in_one_batch_for_each_queue_and_fails_over_whole(self):
        self.a.once[BATCH] = [self.a.hang_up]
        results = [future.result() for future in self.burst(self.producer(), numbered(100))]
        self.assertEqual([self.b.stored[result.offset] for result in results], [b"%d" % n for n in range(100)])
        self.assertEqual((len(self.a.requests[BATCH]), len(self.b.requests[BATCH])), (1, 2))

    def test_what_a_batch_cannot_carry_goes_alone(self):
        messages = [Message("orders", "x", delay=1), Message("orders", bytes(5000))] * 4
        for future in self.burst(self.producer(), messages):
            future.result()
        self.assertEqual(self.a.requests[BATCH] + self.b.requests[BATCH], [])

    def test_a_refused_batch_is_sent_again_one_by_one(self):
        self.a.answers[BATCH] = self.b.answers[BATCH] = refuse(Response.MESSAGE_ILLEGAL)
        producer = self.producer()
        self.assertEqual(len({future.result().message_id for future in self.burst(producer, numbered(10))}), 10)
        offsets = [future.result().offset for future in self.burst(producer, numbered(10), order_key=ON_A)]
        self.assertEqual(offsets, list(range(7, 17)))


class BoundTests(FakeClusterCase):
    def setUp(self):
        super().setUp()
        self.names.brokers = [self.a]

    def answer_all(self):
        self.a.answers[SEND] = self.a.store
        for request in self.a.requests[SEND]:
            self.a.peers[0].send(self.a.store(request))

    def test_room_comes_with_the_answers(self):
        self.a.answers[SEND] = ignore
        producer = self.producer(pending_max=2)
        producer.send_async(ORDER), producer.send_async(ORDER, timeout=PATIENCE + 1)  # Which keeps them apart.
        self.assertIn("raise pending_max", str(self.assertRaises(BacklogFullError, producer.send, ORDER, timeout=0.02)))
        room, flushed = producer.room(), producer.flush_async()
        waiting = threading.Thread(target=producer.send, args=[ORDER])
        waiting.start()
        wait_until(lambda: len(self.a.requests[SEND]) == 2, "the sends")
        self.assertFalse(room.done() or flushed.done())
        self.loop.execute(self.answer_all)
        room.result(), flushed.result(), waiting.join()
        self.assertEqual(len(self.a.stored), 3)

    def test_oneway_sends_to_a_broker_that_does_not_read_are_bounded(self):
        producer = self.producer(pending_bytes_max=2**20, compression=None)
        producer.send(ORDER)
        self.a.peers[0].channel.auto_read = False
        large, accepted = Message("orders", os.urandom(2**20)), 0
        with self.assertRaises(TimeoutError):
            while accepted < 100:
                producer.send_oneway(large)
                accepted += 1
                producer.room().result(0.3)
        self.a.peers[0].channel.auto_read = True
        wait_until(lambda: len(self.a.stored) == 1 + accepted, "every message")

    def test_a_bad_batch_is_refused_whole(self):
        producer, large = self.producer(), Message("orders", bytes(3 * 2**20))
        for batch in ([], [ORDER, Message("other", "x")], [Message("orders", "x", delay=1)], [ORDER, 1], [large] * 2):
            self.assertRaises(InvalidMessageError, producer.send_batch, batch)
        self.assertEqual(self.a.peers, [])
