from tests.protocols.stomp.harness import StompTestCase


class StreamTests(StompTestCase):
    def test_each_form_of_offset(self):
        self.declare("s", queue_type="stream")
        self.fill("s", b"a")
        self.advance(60)
        self.fill("s", b"b", b"c")
        for offset, expected in [("first", "012"), ("offset=2", "2"), (f"timestamp={int(self.now()) - 1}", "12")]:
            got = self.connect().send("SUBSCRIBE", id=1, destination="/amq/queue/s", x_stream_offset=offset)
            self.assertEqual([each.headers["x-stream-offset"] for each in got], list(expected))

    def test_a_filter_lists_its_values_with_commas(self):
        self.declare("s", queue_type="stream")
        for headers in ({"x_stream_filter_value": "a"}, {"x_stream_filter_value": "b"}, {}):
            self.connect().send("SEND", destination="/amq/queue/s", **headers)
        wanted = {"destination": "/amq/queue/s", "x_stream_offset": "first", "x_stream_filter": "b,c"}
        for more, expected in [({}, "1"), ({"x_stream_match_unfiltered": "true"}, "12")]:
            got = self.connect().send("SUBSCRIBE", id=1, **wanted, **more)
            self.assertEqual([each.headers["x-stream-offset"] for each in got], list(expected))
