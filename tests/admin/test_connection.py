from twisted.internet.defer import Deferred

from qmesh.admin import authorization, connection
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from tests.admin.harness import HttpTestCase, request_bytes, responses_in

PIECE = b"x" * 100_000


class ConnectionTestCase(HttpTestCase):
    def setUp(self):
        self.routes = routes = Routes()
        self.made, self.closed, self.gate = 0, False, Deferred()

        @routes.post("/size", requires=authorization.login)
        def size(call):
            return len(call.body)

        @routes.get("/echo/{word}", requires=authorization.public)
        def echo(call, word):
            return word

        @routes.get("/later", requires=authorization.public)
        async def later(call):
            return await self.gate

        @routes.get("/stream", requires=authorization.public)
        def stream(call):
            return Reply(self.pieces(call.number("fail_at", -1)), "application/octet-stream")

        super().setUp()

    async def pieces(self, fail_at):
        try:
            for self.made in range(100):
                if self.made == fail_at:
                    raise bad_request("no more")
                yield PIECE
        finally:
            self.closed = True

    def head(self, length, **options):
        return request_bytes("POST", "/size", headers={"Content-Length": length}, **options)

    def chunked(self, count, **options):
        head = request_bytes(
            "POST", "/size", headers={"Content-Length": None, "Transfer-Encoding": "chunked"}, **options
        )
        return head + (b"%x\r\n%s\r\n" % (len(PIECE), PIECE)) * count + b"0\r\n\r\n"

    def assert_refused(self, channel, data, status):
        [response] = self.exchange_bytes(channel, data)
        self.assertEqual((response.status, response.headers["Connection"]), (status, "close"))
        self.assertEqual(self.exchange_bytes(channel, request_bytes("GET", "/echo/a")), [])
        channel.advance(2)
        self.assertFalse(channel.is_active)
        self.assertEqual(self.broker.alarm.memory.used_bytes, 0)
        return response.reason


class ReadingTests(ConnectionTestCase):
    def test_a_request_survives_any_split(self):
        data, channel = request_bytes("POST", "/size", b"12345"), self.connect()
        for cut in range(1, len(data)):
            channel.write_inbound(data[:cut])
            self.assertEqual([each.json for each in self.exchange_bytes(channel, data[cut:])], [5])

    def test_pipelined_requests_are_answered_in_order(self):
        data = b"".join(request_bytes("GET", f"/echo/{number}") for number in range(600))
        answers = [response.json for response in self.exchange_bytes(self.connect(), data)]
        self.assertEqual(answers, [str(number) for number in range(600)])

    def test_reading_stops_behind_a_request_that_waits(self):
        channel, more = self.connect(), request_bytes("GET", "/echo/a") * 400
        self.assertEqual(self.exchange_bytes(channel, request_bytes("GET", "/later") + more), [])
        self.assertFalse(channel.auto_read)
        self.gate.callback("now")
        self.assertEqual([each.json for each in self.exchange_bytes(channel, more)], ["now"] + ["a"] * 800)

    def test_a_client_that_reads_nothing_gets_little_and_is_dropped(self):
        channel = self.connect()
        channel.stall()
        channel.write_inbound(request_bytes("GET", "/echo/" + "a" * 1000) * 1000)
        self.assertLess(channel.buffered_bytes, channel.options.write_high_watermark + 2000)
        channel.advance(connection.STALL_SECONDS + 10)
        self.assertTrue(channel.close_future.done())

    def test_connection_close_is_obeyed(self):
        channel = self.connect()
        data = request_bytes("GET", "/echo/a", headers={"Connection": "close"}) + request_bytes("GET", "/echo/b")
        self.assertEqual([response.json for response in self.exchange_bytes(channel, data)], ["a"])
        self.assertFalse(channel.is_active)

    def test_a_chunked_body_is_read(self):
        self.assertEqual(self.exchange_bytes(self.connect(), self.chunked(3))[0].json, 3 * len(PIECE))
        self.assertEqual(self.broker.alarm.memory.used_bytes, 0)


class BoundTests(ConnectionTestCase):
    def test_malformed_and_oversized_heads_are_refused(self):
        for data in [
            b"\x16\x03\x01 not http\r\n\r\n",
            b"GET /" + b"a" * 20_000,
            request_bytes("GET", "/echo/a", headers={f"X-{number}": "a" * 1000 for number in range(17)}),
            request_bytes("GET", "/echo/a", headers={f"X-{number}": "a" for number in range(100)}),
            request_bytes("GET", "/echo/a", headers={"Transfer-Encoding": "chunked"}),
            self.head("9" * 5000),
            self.head("-1"),
        ]:
            self.assertIn("malformed", self.assert_refused(self.connect(), data, 400))

    def test_a_stranger_may_send_only_a_small_body(self):
        for options in [{"user": None}, {"password": "wrong"}]:
            self.assert_refused(self.connect(), self.head(connection.ANONYMOUS_BODY_BYTES_MAX + 1, **options), 401)
            self.assert_refused(self.connect(), self.chunked(1, **options), 401)

    def test_a_body_is_judged_by_its_declared_length(self):
        self.add_user("ann")
        reason = self.assert_refused(self.connect(), self.head(connection.USER_BODY_BYTES_MAX + 1, user="ann"), 413)
        self.assertIn("4 MiB", reason)
        self.assert_refused(self.connect(), self.head(connection.ADMINISTRATOR_BODY_BYTES_MAX + 1), 413)
        self.assertEqual(self.ask("POST", "/size", bytes(connection.USER_BODY_BYTES_MAX), user="ann"), 4 << 20)

    def test_a_chunked_body_is_judged_as_it_grows(self):
        self.add_user("ann")
        self.assert_refused(self.connect(), self.chunked(43, user="ann"), 413)

    def test_uploads_take_turns_within_the_memory_budget(self):
        budget, uploaders = self.broker.alarm.memory, [self.connect() for _ in range(10)]
        budget.limit_bytes = 30 * len(PIECE)
        for channel in uploaders:
            self.exchange_bytes(channel, self.head(10 * len(PIECE)))
            channel.write_inbound(*[PIECE] * 9)
        self.assertLess(budget.used_bytes, 1.5 * budget.limit_bytes)
        self.assertEqual(self.ask("POST", "/size", b"small"), 5)
        for channel in uploaders:
            channel.write_inbound(PIECE)
        self.pump()
        answers = [each.json for channel in uploaders for each in responses_in(channel.read_outbound_bytes())]
        self.assertEqual((answers, budget.used_bytes), ([10 * len(PIECE)] * 10, 0))

    def test_trickled_headers_time_out(self):
        channel = self.connect()
        self.exchange_bytes(channel, request_bytes("GET", "/echo/a"))
        channel.advance(30)
        for byte in b"GET /echo/":
            channel.write_inbound(bytes([byte]))
            channel.advance(1)
        self.assertEqual([response.status for response in responses_in(channel.read_outbound_bytes())], [408])

    def test_a_slow_body_times_out(self):
        channel = self.connect()
        channel.write_inbound(self.head(10) + b"123")
        channel.advance(connection.BODY_SECONDS)
        self.assertEqual([response.status for response in responses_in(channel.read_outbound_bytes())], [408])

    def test_silent_and_idle_connections_are_closed_without_a_word(self):
        silent, idle = self.connect(), self.connect()
        self.exchange_bytes(idle, request_bytes("GET", "/echo/a"))
        self.loop.advance(connection.HEAD_SECONDS)
        self.assertEqual((silent.is_active, idle.is_active), (False, True))
        self.loop.advance(connection.IDLE_SECONDS)
        self.assertFalse(idle.is_active)
        self.assertEqual(silent.read_outbound_bytes() + idle.read_outbound_bytes(), b"")


class StreamTests(ConnectionTestCase):
    def start_stalled(self):
        channel = self.connect()
        channel.stall()
        channel.write_inbound(request_bytes("GET", "/stream"))
        return channel

    def test_a_stream_waits_for_a_slow_client(self):
        channel = self.start_stalled()
        for _ in range(5):
            channel.advance(50)
            channel.trickle(1000)
        self.assertLess(self.made, 10)
        channel.unstall()
        self.assertEqual(responses_in(channel.read_outbound_bytes())[0].body, PIECE * 100)

    def test_a_stream_is_closed_when_its_client_goes(self):
        self.start_stalled().finish()
        self.assertTrue(self.closed)
        self.assertLess(self.made, 10)

    def test_head_asks_for_no_more_than_the_first_piece(self):
        self.assertEqual((self.request("HEAD", "/stream").body, self.made, self.closed), (b"", 0, True))

    def test_a_refusal_before_the_first_piece_is_an_ordinary_error(self):
        self.assertEqual(self.get("/stream?fail_at=0", status=400)["reason"], "no more")

    def test_a_later_failure_leaves_the_reply_visibly_unfinished(self):
        channel = self.connect()
        channel.write_inbound(request_bytes("GET", "/stream?fail_at=2"))
        self.assertFalse(channel.read_outbound_bytes().endswith(b"0\r\n\r\n"))
        self.assertFalse(channel.is_active)

    def test_a_client_may_leave_before_its_answer(self):
        channel = self.connect()
        channel.write_inbound(request_bytes("GET", "/later"))
        channel.finish()
        self.gate.callback("late")
        self.assertEqual(channel.read_outbound_bytes(), b"")
