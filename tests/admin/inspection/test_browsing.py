from datetime import UTC, datetime
from decimal import Decimal

from qmesh.broker import Message, NeutralMessage
from qmesh.broker.inspection import browsing, messages_in
from qmesh.broker.store import history
from qmesh.protocols.rocketmq.wire.compression import Codec, compress
from tests.admin.inspection.harness import QUEUE, InspectionTestCase, bodies, texts
from tests.support.formats import Format

MESSAGES, TAIL = f"{QUEUE}/messages", f"{QUEUE}/tail"


class BrowseTests(InspectionTestCase):
    def test_pages_cover_the_queue_and_take_nothing(self):
        self.declare()
        self.fill(300, size=500)
        self.restart()
        self.assertEqual(bodies(self.all_of(MESSAGES, limit=70)), texts(300))
        self.assertEqual([each.redelivered for each in self.take_all()], [False] * 300)

    def test_order_of_delivery_and_states(self):
        queue = self.declare(max_priority=2)
        for number, priority in enumerate([0, 2, 1, 2, 2]):
            self.fill(1, start=number, priority=priority)
        self.fill(1, start=9, ttl_ms=10)
        queue.settle([self.take()])
        self.take()
        self.advance(1)
        found = [(each["body"], each["state"]) for each in self.all_of(MESSAGES, limit=1)]
        self.assertEqual(found, [("3", "in_flight"), ("4", "waiting"), ("2", "waiting"), ("0", "waiting")])
        waiting = messages_in(self.broker, queue)
        self.pump()
        self.assertEqual([each.body for each in self.successResultOf(waiting)], [b"4", b"2", b"0"])

    def test_every_protocol_shows_alike(self):
        self.declare()
        neutral = NeutralMessage(body=b"hi", routing_key="q", correlation_id="c", headers={"color": "red"})
        for format in Format:
            self.host.publish("", "q", self.broker.codecs[format].encode(neutral))
        items = self.all_of(MESSAGES)
        self.assertEqual([each["protocol"] for each in items], ["amqp-0-9-1", "amqp-0-10", "amqp-1.0", "rocketmq"])
        for each in items:
            shown = each["body"], each["properties"]["correlation_id"], each["headers"]["color"], each["stored_ms"]
            self.assertEqual(shown, ("hi", "c", "red", self.broker.scheduler.now_ms()))

    def test_bodies_are_cut_and_encoded(self):
        self.declare()
        for body in "aéé".encode(), b"\xff\x00\x01\x02\x03", b"a\xc3", b"":
            self.put_message("", "q", body)
        fields = "body", "encoding", "body_bytes", "truncated"
        self.assertEqual(
            [tuple(map(each.get, fields)) for each in self.all_of(MESSAGES, body_bytes=4)],
            [
                ("aé", "text", 5, True),
                ("/wABAg==", "base64", 5, True),
                ("YcM=", "base64", 2, False),
                ("", "text", 0, False),
            ],
        )

    def test_any_header_becomes_json(self):
        self.declare()
        then = datetime(2030, 1, 2, tzinfo=UTC)
        headers = {"binary": b"\xff", "time": then, "price": Decimal("1.5"), "nan": float("nan"), "deep": [{"a": None}]}
        self.put_message("", "q", headers=headers, timestamp=then)
        [item] = self.all_of(MESSAGES)
        expected = {"binary": "/w==", "time": then.isoformat(), "price": "1.5", "nan": "nan", "deep": [{"a": None}]}
        self.assertEqual((item["headers"], item["properties"]["timestamp_ms"]), (expected, then.timestamp() * 1000))

    def test_a_compressed_body_is_shown_plain_and_a_damaged_one_says_so(self):
        self.client.send(compress(b"plain" * 20), f=int(Codec.ZLIB))
        self.client.send(b"no zlib", f=int(Codec.ZLIB))
        sound, damaged = self.all_of("/api/topics/t/messages")
        self.assertEqual((sound["body"], sound["error"]), ("plain" * 20, None))
        self.assertIn("damaged", damaged["error"])

    def test_a_topic_from_an_offset(self):
        for number in range(6):
            self.client.send(b"%d" % number, e=number % 2)
        self.assertEqual(bodies(self.all_of("/api/topics/t/messages", limit=2)), list("024135"))
        self.assertEqual(bodies(self.all_of("/api/topics/t/messages", partition=1, offset=1)), list("35"))
        self.assertEqual(self.broker.topics.get("t").partitions[0].read_below, 0)
        arrived = messages_in(self.broker, self.broker.topics.get("t"))
        self.pump()
        self.assertEqual([each.body.decode() for each in self.successResultOf(arrived)], texts(6))

    def test_a_page_is_bounded_in_bytes_shown_and_in_bytes_read(self):
        self.declare()
        self.fill(6, size=1 << 20)
        self.assertEqual(len(self.look(MESSAGES, body_bytes=1 << 20)["items"]), 4)
        self.patch(browsing, "READ_BYTES_MAX", 2 << 20)
        self.assertEqual(len(self.look(MESSAGES)["items"]), 2)
        self.assertEqual(bodies(self.all_of(MESSAGES)), texts(6))

    def test_bad_input(self):
        self.declare()
        for query in "cursor=x", "cursor=1", "cursor=-1.0", "cursor=1.2.3", "limit=0", "limit=1001", "body_bytes=-1":
            self.get(f"{MESSAGES}?{query}", status=400)
        self.assertEqual(self.look(MESSAGES, cursor=f"{10**18}.{10**18}")["items"], [])
        for path in "/api/queues/%2F/none/messages", "/api/queues/none/q/tail", "/api/topics/none/messages":
            self.get(path, status=404)


class TailTests(InspectionTestCase):
    def setUp(self):
        super().setUp()
        self.patch(history, "_CHUNK_BYTES", 4096)
        self.declare()
        self.declare("other")

    def follow(self, cursor, **query):
        items, missed, more = [], 0, True
        while more:
            page = self.look(TAIL, cursor=cursor, **query)
            items, missed, cursor, more = items + page["items"], missed + page["missed"], page["cursor"], page["more"]
        return bodies(items), missed, cursor

    def test_shows_what_a_consumer_took_at_once(self):
        for number in range(20):
            self.fill(1, start=number, size=300)
            self.fill(3, "other", size=300)
            self.work_off()
        page = self.look(TAIL, last=3)
        self.assertEqual((bodies(page["items"]), page["items"][0]["state"]), (["17", "18", "19"], "settled"))
        self.fill(40, start=20, size=300)
        self.work_off()
        shown, missed, cursor = self.follow(page["cursor"], limit=7)
        self.assertEqual((shown, missed), (texts(40, 20), 0))
        self.assertEqual(self.follow(cursor)[:2], ([], 0))

    def test_last_may_be_none_or_more_than_there_are(self):
        self.assertEqual(self.look(TAIL)["items"], [])
        self.fill(3)
        self.assertEqual(bodies(self.look(TAIL)["items"]), texts(3))
        page = self.look(TAIL, last=0)
        self.fill(1, start=3)
        self.assertEqual((page["items"], self.follow(page["cursor"])[0]), ([], ["3"]))

    def test_waiting_messages_are_found_without_a_search_however_old(self):
        self.fill(5)
        self.fill(300, "other", size=1000)
        self.patch(history.History, "before", None)
        self.assertEqual(bodies(self.look(TAIL, last=2)["items"]), ["3", "4"])

    def test_an_idle_poll_reads_nothing(self):
        cursor = self.look(TAIL)["cursor"]
        self.fill(10, "other")
        self.patch(history.History, "after", None)
        self.assertEqual(self.follow(cursor)[:2], ([], 0))

    def test_counts_what_compaction_removed_and_shows_what_it_packed(self):
        cursor = self.look(TAIL)["cursor"]
        self.fill(300, size=1000)
        taken = self.take_all()
        self.host.queues["q"].settle(each for each in taken if each.offset % 100 != 10)
        self.compact()
        self.fill(1, start=300)
        shown, missed, _ = self.follow(cursor, limit=2)
        self.assertEqual((shown, missed), (["10", "110", "210", "300"], 297))
        self.assertEqual(bodies(self.look(TAIL, last=3)["items"]), ["110", "210", "300"])

    def test_a_cursor_outlives_a_restart_but_not_its_queue(self):
        self.fill(2)
        cursor = self.look(TAIL)["cursor"]
        self.restart()
        self.fill(1, start=2)
        self.assertEqual(self.follow(cursor)[:2], (["2"], 0))
        stream_id, position, _ = cursor.split(".")
        self.get(f"{TAIL}?cursor={stream_id}.{int(position) - 3}.0", status=400)
        self.host.delete_queue("q", self)
        self.declare()
        self.get(f"{TAIL}?cursor={cursor}", status=400)

    def test_a_body_that_holds_a_piece_of_the_log_is_just_a_body(self):
        self.fill(3)
        piece = bytes(self.disk.files[self.disk.names("log")[-1]].data)
        for _ in range(12):
            self.broker.store.append([self.broker.half_messages.stream], Message(1, piece, 0), 0)
            self.pump()
        self.work_off()
        self.assertEqual(bodies(self.look(TAIL)["items"]), texts(3))

    def test_a_topics_partitions_merge_in_order_of_arrival(self):
        for count in 3, 40:
            self.client.update_topic("t", count)
            for number in range(9):
                self.client.send(b"%d" % number, e=number % 3)
            page = self.look("/api/topics/t/tail", last=4)
            self.assertEqual(bodies(page["items"]), texts(4, 5))
            self.client.send(b"new", e=2)
            [item] = self.look("/api/topics/t/tail", cursor=page["cursor"])["items"]
            self.assertEqual((item["body"], item["partition"]), ("new", 2))


class PagingTests(InspectionTestCase):
    def test_pages_lead_back_and_to_the_end_across_gaps(self):
        queue = self.declare()
        self.fill(20)
        queue.settle(self.take_all()[1::2])
        pages = [self.look("/api/queues/%2F/q/messages", limit=3)]
        for way in "last", "previous", "previous", "previous":
            pages.append(self.look("/api/queues/%2F/q/messages", limit=3, cursor=pages[-1][way]))
        self.assertEqual(
            [" ".join(bodies(page["items"])) for page in pages], ["0 2 4", "14 16 18", "8 10 12", "2 4 6", "0 2 4"]
        )
        self.assertEqual((pages[0]["previous"], pages[1]["cursor"], pages[1]["last"]), (None, None, None))

    def test_a_partition_shows_only_its_own(self):
        self.ask("PUT", "/api/topics/t", {"partitions": 3})
        for number in range(6):
            self.ask("POST", "/api/topics/t/send", {"body": str(number), "partition": number % 3})
        self.assertEqual(bodies(self.all_of("/api/topics/t/messages", partition=1, limit=1)), ["1", "4"])
        self.assertIsNone(self.look("/api/topics/t/messages", partition=1)["previous"])
        last = self.look("/api/topics/t/messages", limit=3)["last"]
        self.assertEqual(bodies(self.look("/api/topics/t/messages", cursor=last)["items"]), ["4", "2", "5"])
