"""The WebSocket handshake, who may be guest through it, and how frames map onto its messages."""

from wsproto import ConnectionType, WSConnection, events

from qmesh.net import Address
from tests.broker.test_users import EVERYTHING, cheap
from tests.protocols.stomp.harness import Client, StompTestCase, frame, frames_in


class WebSocketClient(Client):
    def __init__(self, channel, origin=None, host="127.0.0.1:61613", subprotocols=()):
        super().__init__(channel)
        self.websocket, self.events = WSConnection(ConnectionType.CLIENT), []
        headers = [] if origin is None else [(b"Origin", origin.encode())]
        request = self.websocket.send(events.Request(host, "/ws", extra_headers=headers, subprotocols=subprotocols))
        channel.write_inbound(request[:2], request[2:])
        self.read()

    def emit(self, *sent):
        self.channel.write_inbound(b"".join(map(self.websocket.send, sent)))
        return self.read()

    def write(self, *frames):
        return self.emit(events.BytesMessage(b"".join(frames)))

    def read(self):
        """Checks that each message is one frame."""
        self.channel.advance(0)
        if data := self.channel.read_outbound_bytes():
            self.websocket.receive_data(data)
        self.events, received, parts = list(self.websocket.events()), [], []
        for event in self.events:
            if isinstance(event, events.Message):
                parts.append(event.data.encode() if isinstance(event.data, str) else event.data)
                if event.message_finished:
                    [one] = frames_in(b"".join(parts))
                    received.append(one)
                    parts.clear()
        return received


class WebSocketTests(StompTestCase):
    origins = ("http://localhost:3000",)

    def open_websocket(self, **options):
        return WebSocketClient(self.open().channel, **options)

    def connect_websocket(self):
        client = self.open_websocket()
        self.assertEqual(client.send("CONNECT", accept_version="1.2")[0].command, "CONNECTED")
        return client

    def test_the_best_subprotocol_is_chosen(self):
        [accepted] = self.open_websocket(subprotocols=["mqtt", "v10.stomp", "v12.stomp"]).events
        self.assertEqual(accepted.subprotocol, "v12.stomp")
        self.connect_websocket()
        self.assertEqual([each.protocol for each in self.broker.connections], ["Web STOMP 1.2"])

    def test_a_page_of_another_origin_needs_a_password(self):
        self.restart(allow_anonymous=True)
        self.broker.users.put("ann", password_hash=cheap(b"one"))
        self.broker.users.permit("ann", "/", EVERYTHING)
        for options in [
            {"origin": "https://example.org"},
            {"origin": "null"},
            {"origin": ""},
            {"origin": "http://127.0.0.1:8000"},
            {"origin": "http://localhost:3000.example.org"},
            {"origin": "http://rebound.example:61613", "host": "rebound.example:61613"},
        ]:
            for login in {}, {"login": "guest", "passcode": "guest"}, {"login": " guest", "passcode": "guest"}:
                client = self.open_websocket(**options)
                self.assert_refused(client, client.send("CONNECT", **login), "add that origin to stomp_origins")
            received = self.open_websocket(**options).send("CONNECT", login="ann", passcode="one")
            self.assertEqual(received[0].command, "CONNECTED")

    def test_guest_is_for_programs_and_listed_pages_on_loopback(self):
        for origin in None, "http://127.0.0.1:61613", "http://localhost:3000":
            self.assertEqual(self.open_websocket(origin=origin).send("CONNECT")[0].command, "CONNECTED")
        remote = WebSocketClient(self.open(Address("tcp", "192.0.2.1", 5)).channel, "http://localhost:3000")
        self.assert_refused(remote, remote.send("CONNECT"), "only from loopback")

    def test_frames_in_an_ordinary_http_request_are_never_read(self):
        body = frame("CONNECT") + frame("SEND", destination="q")
        for method, answer in (b"POST", b"not a STOMP command"), (b"GET", b"HTTP/1.1 400"):
            channel = self.open().channel
            channel.write_inbound(b"%b / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (method, len(body)), body)
            self.assertIn(answer, channel.read_outbound_bytes())
            self.assertEqual((channel.is_active, self.host.queues), (False, {}))

    def test_text_goes_as_text_and_the_rest_as_binary(self):
        bodies = ["é".encode(), b"\xff", b"\xfe" * 300_000, b"last"]
        self.fill("q", *bodies)
        client = self.connect_websocket()
        self.assertEqual([each.body for each in client.send("SUBSCRIBE", destination="q", id=1)], bodies)
        kinds = [type(each) for each in client.events if each.message_finished]
        self.assertEqual(kinds, [events.TextMessage, events.BytesMessage, events.BytesMessage, events.TextMessage])

    def test_a_frame_may_span_messages_and_a_close_loses_nothing_before_it(self):
        client = self.connect_websocket()
        client.emit(events.TextMessage("SEND\ndestination:q\n\né"), events.Ping(b"p"))
        self.assertEqual(client.events, [events.Pong(b"p")])
        client.emit(events.BytesMessage(b"\xff\0"), events.CloseConnection(1001))
        self.assertEqual(([each.code for each in client.events], client.channel.is_active), ([1001], False))
        self.assertEqual(self.bodies_in("q"), [b"\xc3\xa9\xff"])

    def test_a_malformed_websocket_frame_closes_with_its_cause(self):
        client = self.connect_websocket()
        client.channel.write_inbound(b"\x81\x01x")
        client.read()
        [close] = client.events
        self.assertEqual((close.code, client.channel.is_active), (1002, False))
        self.assertIn("unmasked", close.reason)

    def test_pongs_do_not_pile_up(self):
        client = self.connect_websocket()
        client.channel.stall()
        client.channel.write_inbound(client.websocket.send(events.Ping(bytes(125))) * 8000)
        self.assertLess(client.channel.buffered_bytes, 600_000)
