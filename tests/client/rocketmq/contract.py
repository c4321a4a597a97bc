"""What the client promises on every broker. A test case mixes in `ClientContract` and sets `url`."""

import asyncio
import collections
import contextlib
import itertools
import logging
import os
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from qmesh.client import (
    Admin,
    BrokerError,
    CallbackConsumer,
    InvalidMessageError,
    Message,
    Producer,
    PullConsumer,
    PushConsumer,
    Reject,
    RequestTimeoutError,
    Retry,
    SendStatus,
    Sql,
    Verdict,
    dead_letter_topic,
)
from tests.support.processes import PATIENCE, wait_until


def bodies(messages):
    return [message.body.decode() for message in messages]


def numbers(count, start=0):
    return [str(number) for number in range(start, start + count)]


def poll(consumer, count):
    messages = []
    while len(messages) < count:
        batch = consumer.poll(PATIENCE, count - len(messages))
        assert batch, f"only {len(messages)} of {count} messages came"
        messages += batch
    return messages


class CapturedLog(logging.Handler):
    """The client's log lines, which fail the test if they report a bug."""

    def __init__(self, case):
        super().__init__()
        self.lines = []
        logger = logging.getLogger("qmesh.client")
        logger.addHandler(self)
        case.addCleanup(logger.removeHandler, self)
        case.addCleanup(lambda: case.assertEqual([line for line in self.lines if "bug in qmesh" in line], []))

    def emit(self, record):
        self.lines.append(self.format(record))

    def has(self, text):
        return any(text in line for line in self.lines)


class Clients:
    """Shuts clients down after the test. Handlers can wait at `gate`, which opens before that."""

    timeout = 240

    def setUp(self):
        self.log = CapturedLog(self)
        self.gate = threading.Event()

    def started(self, client):
        self.addCleanup(client.shutdown)
        self.addCleanup(self.gate.set)
        return client.start()


class OwnTopic(Clients):
    """Makes clients for the broker at `url`, on a topic and in a group of the test's own."""

    url = None
    broker_count = 1

    def setUp(self):
        super().setUp()
        self.topic, self.group = f"topic-{uuid.uuid4().hex}", f"group-{uuid.uuid4().hex}"
        self.admin = self.started(Admin(self.url))
        wait_until(lambda: len(self.registered_brokers()) == self.broker_count, "the brokers to register")

    def registered_brokers(self):
        return {queue.broker_name for queue in self.admin.queues("TBW102").result()}

    def create_topic(self, queues=2):
        self.admin.create_topic(self.topic, queues).result()
        return self.admin.queues(self.topic).result()

    def producer(self, **settings):
        return self.started(Producer(self.url, **{"group": self.group, "timeout": PATIENCE} | settings))

    def consumer(self, kind, wanted="*", **settings):
        return self.started(kind(self.url, **{"group": self.group, "topics": {self.topic: wanted}} | settings))

    def pull(self, wanted="*", **settings):
        return self.consumer(PullConsumer, wanted, **settings)

    def push(self, handler, wanted="*", **settings):
        return self.consumer(PushConsumer, wanted, handler=handler, **settings)

    def send(self, texts, **ordering):
        with Producer(self.url, timeout=PATIENCE) as producer:
            futures = [producer.send_async(Message(self.topic, text), **ordering) for text in texts]
        return [future.result() for future in futures]

    def dead_letters(self, count):
        return poll(self.pull(group=f"reader-{uuid.uuid4().hex}", topics={dead_letter_topic(self.group): "*"}), count)

    def committed(self, queue):
        return self.admin.committed_offset(self.group, queue).result()

    def wait_for_split(self, queues, *consumers):
        def shares():
            return [[queue for queue in consumer.assignment if queue.topic == self.topic] for consumer in consumers]

        wait_until(lambda: all(now := shares()) and sorted(itertools.chain(*now)) == queues, "the queues to be split")
        return shares()


class Sending(OwnTopic):
    def test_a_message_arrives_as_it_was_sent(self):
        before = datetime.now(UTC) - timedelta(seconds=1)
        properties = {"städt": "Köln", "n": "1"}
        sent = self.producer().send(
            Message(self.topic, b"\0\xff", tag="paid", keys=["o-17", "客户"], properties=properties, flag=-7)
        )
        (got,) = poll(self.pull(), 1)
        self.assertEqual(
            (got.topic, got.body, got.tag, got.keys, got.properties, got.flag, got.retries),
            (self.topic, b"\0\xff", "paid", ["o-17", "客户"], properties, -7, 0),
        )
        self.assertEqual(
            (got.message_id, got.offset_id, got.queue, got.offset, SendStatus.OK),
            (sent.message_id, sent.offset_id, sent.queue, sent.offset, sent.status),
        )
        self.assertTrue(before <= got.born_at <= got.stored_at <= datetime.now(UTC))

    def test_sends_take_the_queues_in_turn(self):
        queues = self.create_topic()
        results = self.send(numbers(5 * len(queues)))
        self.assertEqual(collections.Counter(result.queue for result in results), dict.fromkeys(queues, 5))

    def test_shutdown_flushes_async_and_oneway_sends(self):
        self.create_topic()
        producer = self.producer(pending_max=16)
        futures = [producer.send_async(Message(self.topic, text)) for text in numbers(100)]
        for text in numbers(100, 100):
            producer.send_oneway(Message(self.topic, text))
        producer.shutdown()
        self.assertEqual(len({future.result(0).message_id for future in futures}), 100)
        self.assertCountEqual(bodies(poll(self.pull(), 200)), numbers(200))

    def test_each_send_of_a_burst_gets_its_own_result(self):
        self.create_topic()
        producer = self.producer()
        futures = [producer.send_async(Message(self.topic, str(n), tag=f"t{n}", flag=n)) for n in range(500)]
        got = {m.message_id: (m.body, m.tag, m.flag, m.queue, m.offset, m.offset_id) for m in poll(self.pull(), 500)}
        for n, sent in enumerate(future.result() for future in futures):
            self.assertEqual(got[sent.message_id], (b"%d" % n, f"t{n}", n, sent.queue, sent.offset, sent.offset_id))

    def test_a_batch_is_stored_together(self):
        results = self.producer().send_batch(Message(self.topic, text, tag=f"t{text}") for text in numbers(5))
        got = poll(self.pull(), 5)
        self.assertEqual([(m.body, m.tag) for m in got], [(b"%d" % n, f"t{n}") for n in range(5)])
        self.assertEqual(
            [(m.message_id, m.offset_id, m.queue, m.offset) for m in got],
            [(r.message_id, r.offset_id, r.queue, r.offset) for r in results],
        )

    def test_a_batch_can_be_sent_without_waiting(self):
        producer = self.producer()
        batches = [[Message(self.topic, text) for text in numbers(3, start)] for start in (0, 3)]
        futures = [producer.send_batch_async(batch, order_key="k") for batch in batches]
        self.assertEqual([sent.offset for future in futures for sent in future.result()], list(range(6)))
        self.assertEqual(bodies(poll(self.pull(), 6)), numbers(6))
        with self.assertRaisesRegex(InvalidMessageError, "one topic"):
            producer.send_batch_async([Message(self.topic, "a"), Message("another", "b")])

    def test_a_deleted_topic_has_no_queues(self):
        self.assertNotEqual(self.create_topic(), [])
        self.admin.delete_topic(self.topic).result()
        self.assertEqual(self.admin.queues(self.topic).result(), [])
        self.admin.delete_topic(self.topic).result()

    def test_large_bodies_travel_compressed(self):
        self.create_topic()
        body = b"abc" * 10_000
        for compression in ("zlib", "lz4", "zstd", None):
            self.producer(compression=compression).send(Message(self.topic, body, tag=str(compression)))
        got = {m.tag: (m.body, len(m.record.body) < 1000) for m in poll(self.pull(), 4)}
        self.assertEqual(got, {"zlib": (body, True), "lz4": (body, True), "zstd": (body, True), "None": (body, False)})

    def test_a_selector_or_a_queue_chooses_the_queue(self):
        queues, producer = self.create_topic(), self.producer()
        message = Message(self.topic, "x")
        self.assertEqual(producer.send(message, selector=lambda offered, _: offered[-1]).queue, queues[-1])
        self.assertEqual(producer.send(message, queue=queues[1]).queue, queues[1])
        self.assertEqual(producer.send(message, order_key=len(queues)).queue, queues[0])

    def test_delayed_messages_wait(self):
        self.create_topic()
        consumer, producer, start = self.pull(), self.producer(), time.time()
        producer.send(Message(self.topic, "delay", delay=timedelta(seconds=2)))
        producer.send(Message(self.topic, "time", deliver_at=datetime.fromtimestamp(start + 2, UTC)))
        producer.send(Message(self.topic, "level", delay_level=1))
        waited = {bodies(poll(consumer, 1))[0]: time.time() - start for _ in range(3)}
        self.assertEqual(waited.keys(), {"delay", "time", "level"})
        self.assertGreater(min(waited.values()), 0.99)  # An Apache broker rounds down to the second.

    def test_request_and_reply(self):
        self.create_topic()
        replier = self.producer(group="replier")
        self.push(lambda request: replier.reply(request, request.body.upper(), properties={"by": "me"}))
        futures = [(requester := self.producer()).request_async(Message(self.topic, text)) for text in "abc"]
        self.assertEqual(bodies(future.result() for future in futures), ["A", "B", "C"])
        self.assertEqual(requester.request(Message(self.topic, "d")).properties["by"], "me")

    def test_a_request_that_nobody_answers_times_out(self):
        self.create_topic()
        self.assertRaises(RequestTimeoutError, self.producer().request, Message(self.topic, "x"), timeout=0.2)

    def test_only_committed_transactions_are_delivered(self):
        self.create_topic()
        verdicts = {b"crashed": Verdict.COMMIT, b"undecided": Verdict.ROLLBACK}
        verdicts |= {b"committed": Verdict.COMMIT, b"rolled back": Verdict.ROLLBACK}
        asked = set()

        async def check(message):
            asked.add(message.body)
            return verdicts[message.body]

        def half(text):
            return Message(self.topic, text, properties={"CHECK_IMMUNITY_TIME_IN_SECONDS": "1"})

        async def commit(_):
            return Verdict.COMMIT

        with Producer(self.url, group=self.group, timeout=PATIENCE, check_transaction=lambda _: Verdict.UNKNOWN) as p:
            p.send_in_transaction(Message(self.topic, "rolled back"), lambda _: Verdict.ROLLBACK)
            asyncio.run(p.send_in_transaction_async(Message(self.topic, "committed"), commit))
            consumer = self.pull()
            self.assertEqual(bodies(poll(consumer, 1)), ["committed"])
            p.send_in_transaction(half("undecided"), lambda _: Verdict.UNKNOWN)
            self.assertRaises(ZeroDivisionError, p.send_in_transaction, half("crashed"), lambda _: 1 / 0)
        self.producer(check_transaction=check)  # A successor, which never sends.
        self.assertEqual(bodies(poll(consumer, 1)), ["crashed"])
        wait_until(lambda: b"undecided" in asked, "the second check")
        consumer.commit()
        self.assertEqual(consumer.lag(), 0)


class Pulling(OwnTopic):
    def test_a_consumer_may_start_before_its_topic_exists(self):
        consumers = [self.pull(), self.pull(group=f"{self.group}-last", start_from="last")]
        self.send(["first"])
        self.assertEqual([bodies(poll(consumer, 1)) for consumer in consumers], [["first"], ["first"]])

    def test_only_what_was_committed_stays_done(self):
        self.send(numbers(10), order_key="k")
        with PullConsumer(self.url, group=self.group, topics={self.topic: "*"}) as consumer:
            for message in consumer:
                if message.body == b"3":
                    consumer.commit()
                if message.body == b"6":
                    break
        consumer = self.pull()
        self.assertEqual(consumer.lag(), 6)
        self.assertEqual(bodies(poll(consumer, 6)), numbers(6, 4))
        consumer.commit()
        self.assertEqual((consumer.lag(), consumer.poll(0.05)), (0, []))

    def test_starting_last_or_at_a_time_and_seeking(self):
        self.create_topic()
        (old,) = self.send(["old"], order_key="k")
        time.sleep(0.01)
        between = datetime.now(UTC)
        time.sleep(0.01)
        self.send(["newer"], order_key="k")
        last, timed = self.pull(start_from="last"), self.pull(group=f"{self.group}-timed", start_from=between)
        self.send(["newest"], order_key="k")
        self.assertEqual((bodies(poll(last, 1)), bodies(poll(timed, 2))), (["newest"], ["newer", "newest"]))
        for arguments, expected in [
            (("first",), ["old", "newer", "newest"]),
            ((between,), ["newer", "newest"]),
            ((2, old.queue), ["newest"]),
        ]:
            last.seek(*arguments)
            self.assertEqual(bodies(poll(last, len(expected))), expected)
        last.seek("first")
        last.seek("last")
        last.commit()
        self.assertEqual(self.committed(old.queue), 3)

    def test_filters(self):
        self.create_topic()
        # "Aa" and "BB" have the same hash in Java.
        tags = ["Aa", "BB", "other", None, "Aa", "c", "BB"]
        messages = [Message(self.topic, str(n), tag=tag, properties={"n": str(n)}) for n, tag in enumerate(tags)]
        by_tag, by_sql = self.pull("Aa || c"), self.pull(Sql("n BETWEEN 2 AND 3"), group=f"{self.group}-sql")
        producer = self.producer()
        for message in messages:
            producer.send(message, order_key="k")
        for consumer, expected in [(by_tag, ["0", "4", "5"]), (by_sql, ["2", "3"])]:
            self.assertEqual(bodies(poll(consumer, len(expected))), expected)
            consumer.commit()
            self.assertEqual(consumer.lag(), 0)

    def test_a_bad_sql_filter_fails_the_start(self):
        self.create_topic()
        self.assertRaises(BrokerError, self.pull, Sql("n >>> 1"))

    def test_members_split_the_queues_and_take_over(self):
        queues = self.create_topic()
        first, second = self.pull(), self.pull()
        shares = self.wait_for_split(queues, first, second)
        self.assertEqual(len(shares[0]), len(shares[1]))
        self.send(numbers(2 * len(queues)))
        got = poll(first, len(queues))
        first.commit()
        first.shutdown()
        self.assertCountEqual(bodies(got + poll(second, len(queues))), numbers(2 * len(queues)))
        self.wait_for_split(queues, second)
        second.commit()
        self.assertEqual(second.lag(), 0)
        self.assertFalse(self.log.has("filter"))

    def test_members_with_different_filters_are_told(self):
        self.create_topic()
        self.pull("red")
        time.sleep(0.002)  # Apache's broker goes by the filter with the later time in milliseconds.
        self.pull("blue")
        wait_until(lambda: self.log.has("filter"), "a line in the log")

    def test_under_asyncio_a_cancelled_poll_loses_nothing(self):
        self.create_topic()

        async def main():
            consumer = PullConsumer(self.url, group=self.group, topics={self.topic: "*"})
            async with Producer(self.url, timeout=PATIENCE) as producer, consumer:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(consumer.poll_async(), 0.01)
                self.assertEqual(await consumer.poll_async(0.01), [])
                await producer.send_async(Message(self.topic, "x"))
                async for message in consumer:
                    await consumer.commit_async()
                    return message.body, await consumer.lag_async()

        self.assertEqual(asyncio.run(main()), (b"x", 0))

    def test_admin_reads_and_commits_without_joining(self):
        self.assertEqual(self.admin.queues(self.topic).result(), [])
        queue = self.send(numbers(3), order_key="k")[0].queue
        wait_until(lambda: self.admin.queues(self.topic).result(), "the topic's route")
        wait_until(lambda: self.admin.max_offset(queue).result() == 3, "the messages")
        messages, next_offset = self.admin.read(queue, 1).result()
        self.assertEqual((bodies(messages), next_offset, self.admin.min_offset(queue).result()), (["1", "2"], 3, 0))
        self.assertIsNone(self.committed(queue))
        self.admin.commit_offset(self.group, queue, 2).result()
        self.assertEqual(self.admin.lag(self.group, {self.topic: "*"}).result(), 1)
        self.admin.delete_group(self.group).result()
        self.assertIsNone(self.committed(queue))


class Pushing(OwnTopic):
    def test_handlers_run_side_by_side(self):
        self.send(numbers(4), order_key="one queue")
        barrier, got = threading.Barrier(4, timeout=PATIENCE), []
        consumer = self.push(lambda message: got.append((barrier.wait(), message)[1]), concurrency=4)
        wait_until(lambda: len(got) == 4 and consumer.lag() == 0, "four handlers at once")
        self.assertCountEqual(bodies(got), numbers(4))

    def test_the_offset_never_passes_an_unfinished_message(self):
        queue = self.send(numbers(10), order_key="k")[0].queue
        gate, done = self.gate, []
        consumer = self.push(lambda message: done.append(message.body != b"3" or gate.wait()))
        wait_until(lambda: len(done) == 9 and consumer.lag() == 7, "all but one message")
        self.assertEqual(self.committed(queue), 3)
        gate.set()
        wait_until(lambda: self.committed(queue) == 10, "the commit")

    def test_shutdown_finishes_running_handlers_and_starts_no_more(self):
        queue = self.send(numbers(10), order_key="k")[0].queue
        gate, started = self.gate, []
        consumer = self.push(lambda message: (started.append(message), gate.wait()), concurrency=2)
        wait_until(lambda: len(started) == 2, "two handlers")
        stopped = consumer.shutdown_async()
        self.assertRaises(TimeoutError, stopped.result, 0.3)
        gate.set()
        stopped.result()
        self.assertEqual((len(started), self.committed(queue)), (2, 2))

    def test_a_handler_that_outlasts_the_grace_gets_its_message_again(self):
        self.send(["slow"])
        gate, started = self.gate, []
        consumer = self.push(lambda message: (started.append(message), gate.wait()), grace=0.1)
        wait_until(lambda: started, "the handler")
        consumer.shutdown()
        self.assertEqual(bodies(poll(self.pull(), 1)), ["slow"])

    def test_failures_are_retried_and_then_kept_as_dead_letters(self):
        body, seen = b"bad" * 5000, []

        def handler(message):
            seen.append((message.topic, message.message_id, message.retries, message.tag, message.body == body))
            raise KeyError("no such \x01 user")

        sent = self.producer().send(Message(self.topic, body, tag="t", keys=["k"], properties={"a": "b"}))
        self.push(handler, "t", max_retries=2, retry_delay=lambda retries: 0.01 * retries)
        (dead,) = self.dead_letters(1)
        self.assertEqual(seen, [(self.topic, sent.message_id, retries, "t", True) for retries in range(3)])
        self.assertEqual(
            (dead.body, dead.original_topic, dead.message_id, dead.keys, dead.properties, dead.error),
            (body, self.topic, sent.message_id, ["k"], {"a": "b"}, r"KeyError: 'no such \x01 user'"),
        )

    def test_a_handler_can_ask_for_a_retry_or_reject(self):
        times = []

        def handler(message):
            times.append(time.monotonic())
            raise Reject("out of stock") if message.retries else Retry(delay=2)

        self.send(["x"])
        self.push(handler)
        self.assertEqual(self.dead_letters(1)[0].error, "out of stock")
        self.assertGreater(times[1] - times[0], 0.99)

    def test_the_largest_message_is_retried_and_kept(self):
        body, seen = os.urandom(4 * 2**20), []
        self.producer().send(Message(self.topic, body))
        self.push(lambda message: seen.append(message.retries) or 1 / 0, max_retries=1, retry_delay=0)
        self.assertTrue(self.dead_letters(1)[0].body == body)
        self.assertEqual(seen, [0, 1])

    def test_keys_stay_in_order_through_failures_and_a_change_of_members(self):
        queues = self.create_topic()
        done, busy, overlaps = collections.defaultdict(list), set(), []

        def handler(message):
            overlaps.append(message.queue in busy)
            busy.add(message.queue)
            time.sleep(0.001)
            busy.discard(message.queue)
            if int(message.body) % 50 == 7 and not message.retries:
                raise Retry(0.01)
            done[message.tag].append(int(message.body))

        def send(texts):
            for text, key in itertools.product(texts, "abcdefgh"):
                producer.send_async(Message(self.topic, text, tag=key), order_key=key)

        producer, first = self.producer(), self.push(handler, ordered=True)
        send(numbers(60))
        second = self.push(handler, ordered=True)
        self.wait_for_split(queues, first, second)
        send(numbers(60, 60))
        first.shutdown()
        wait_until(lambda: sum(map(len, done.values())) >= 8 * 120, "every message")
        self.assertEqual(done, {key: list(range(120)) for key in "abcdefgh"})
        self.assertFalse(any(overlaps))

    def test_an_ordered_queue_goes_on_after_a_dead_letter(self):
        self.send(numbers(3), order_key="k")
        seen = []
        settings = {"ordered": True, "max_retries": 1, "retry_delay": 0.01}
        self.push(lambda message: seen.append(message.body) or 1 / (int(message.body) - 1), **settings)
        self.assertEqual(bodies(self.dead_letters(1)), ["1"])
        wait_until(lambda: len(seen) == 4, "the last message")
        self.assertEqual(seen, [b"0", b"1", b"1", b"2"])

    def test_broadcast_reaches_every_member_and_resumes_from_a_file(self):
        self.create_topic()
        self.send(numbers(8))
        path, steady, flaky, resumed = self.make_folder() / "offsets.json", [], [], []
        first = self.push(steady.append, broadcast=True, offsets_file=path)
        self.push(lambda message: 1 / message.retries and flaky.append(message), broadcast=True, retry_delay=0.01)
        wait_until(lambda: len(steady) == len(flaky) == 8, "both members")
        first.shutdown()
        self.send(["new"])
        successor = self.push(resumed.append, broadcast=True, offsets_file=path)
        wait_until(lambda: resumed and successor.lag() == 0, "the new message")
        self.assertEqual((sorted(bodies(steady)), bodies(resumed)), (numbers(8), ["new"]))

    def test_an_async_handler_can_use_asyncio_in_a_plain_script(self):
        self.send(numbers(20))
        barrier, got = asyncio.Barrier(20), []

        async def handler(message):
            await barrier.wait()
            got.append(message)

        self.push(handler, concurrency=20)
        wait_until(lambda: len(got) == 20, "twenty handlers at once")

    def test_an_async_handler_runs_on_the_loop_that_started_it(self):
        self.send(["x"])

        async def main():
            loops = asyncio.Queue()

            async def handler(message):
                if not message.retries:
                    raise asyncio.CancelledError
                await loops.put(asyncio.get_running_loop())

            topics = {self.topic: "*"}
            async with PushConsumer(self.url, group=self.group, topics=topics, handler=handler, retry_delay=0):
                self.assertIs(await asyncio.wait_for(loops.get(), PATIENCE), asyncio.get_running_loop())

        asyncio.run(main())

    async def test_clients_are_twisted_services(self):
        from twisted.internet import reactor

        handled = Deferred()

        async def handler(message):
            await deferLater(reactor, 0)
            reactor.callLater(0, handled.callback, (message.body, threading.current_thread()))

        producer = Producer(self.url, timeout=PATIENCE)
        consumer = PushConsumer(self.url, group=self.group, topics={self.topic: "*"}, handler=handler, loop=reactor)
        for service in (producer, consumer):
            service.startService()
            self.addCleanup(service.stopService)
        await producer.send_async(Message(self.topic, "x"))
        self.assertEqual(await handled, (b"x", threading.main_thread()))

    def test_prefetch_bounds_what_is_not_done(self):
        queue = self.send(numbers(100), order_key="k")[0].queue
        got = []
        consumer = self.consumer(CallbackConsumer, on_messages=got.extend, prefetch=40, commit_interval=0.01)
        wait_until(lambda: got, "the first messages")
        self.assertEqual(consumer.lag(), 100)
        self.assertLessEqual(len(got), 40)
        self.assertTrue(consumer.holds(got[0]))
        wait_until(lambda: consumer.done(*got[:]) or self.committed(queue) == 100, "the rest")
        self.assertEqual((bodies(got), consumer.holds(got[0])), (numbers(100), False))


class ClientContract(Sending, Pulling, Pushing):
    pass
