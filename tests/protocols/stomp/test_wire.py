"""The parser, the encoder and destinations."""

from qmesh.protocols.stomp.wire.destinations import Kind, format_destination, parse_destination
from qmesh.protocols.stomp.wire.frames import Frame, FrameError, encode_head
from qmesh.protocols.stomp.wire.parser import HEAD_BYTES_MAX, HEADERS_MAX, FrameParser
from qmesh.testing import TestCase

BODY_BYTES_MAX = 100


def parse(*reads, version="1.2"):
    parser, frames = FrameParser(BODY_BYTES_MAX), []
    parser.version = version
    for data in reads:
        parser.feed(data, frames)
    return frames


class ParserTests(TestCase):
    def assert_refused(self, data, cause):
        for reads in [data], [data[at : at + 1] for at in range(len(data))]:
            self.assertIn(cause, str(self.assertRaises(FrameError, parse, *reads)))

    def test_frames_survive_any_split(self):
        data = (
            b"\n\r\nSEND\r\na:1\r\na:2\r\nb:x:y\\c\\n\\r\\\\n\r\nc: \r\n\r\none\r\n\r\n\0\n\0"
            b"SEND\ncontent-length:3\n\n\0\n\0\0ACK\n\n\0"
        )
        expected = [
            Frame("SEND", {"a": "1", "b": "x:y:\n\r\\n", "c": " "}, b"one\r\n\r\n"),
            Frame("SEND", {"content-length": "3"}, b"\0\n\0"),
            Frame("ACK"),
        ]
        for cut in range(len(data)):
            self.assertEqual(parse(data[:cut], data[cut:]), expected)
        self.assertEqual(parse(*(bytes([byte]) for byte in data)), expected)

    def test_only_the_frames_and_versions_that_escape_are_unescaped(self):
        rest = b"\npasscode: a\\nb\n\n\0"
        for connect, values in [
            (b"CONNECT\naccept-version:1.1, 1.2", [" a\\nb", " a\nb"]),
            (b"STOMP\naccept-version:1.1", [" a\nb", " a\nb"]),
            (b"CONNECT", ["a\\nb", "a\\nb"]),
        ]:
            frames = parse(connect + rest + b"SEND" + rest, version=None)
            self.assertEqual([each.headers["passcode"] for each in frames], values)

    def test_malformed_frames_name_their_fault(self):
        for data, cause in [
            (b"send\n\n\0", "is not a STOMP command"),
            (b"AMQP\0\0\x09\x01", "is not a STOMP command"),
            (b"SEND\na:1\nsecret\n\n\0", "header 2 of SEND is not NAME:VALUE"),
            (b"SEND\na:\\t\n\n\0", "backslash"),
            (b"SEND\na:b\\\n\n\0", "backslash"),
            (b"SEND\na:\xff\n\n\0", "UTF-8"),
            (b"SEND\na:1\n\0", "end them with an empty line"),
            (b"SEND\ncontent-length:-1\n\n\0", "whole number"),
            (b"SEND\ncontent-length:" + b"9" * 5000 + b"\n\n\0", "whole number"),
            (b"SEND\ncontent-length:1\n\n\xc3\xa9\0", "no NUL follows the 1 bytes"),
        ]:
            self.assert_refused(data, cause)

    def test_each_limit_is_exact_and_is_judged_before_the_rest_arrives(self):
        long_head = b"SEND\na:" + b"x" * (HEAD_BYTES_MAX - 9)
        headers = b"SEND\n" + b"a:1\n" * HEADERS_MAX
        for fits, too_much, cause in [
            (long_head + b"\n\n\0", long_head + b"x\n", "headers may take"),
            (headers + b"\n\0", headers + b"a:1\n\n", "may have 1000 headers"),
            (b"SEND\n\n" + b"x" * 100 + b"\0", b"SEND\n\n" + b"x" * 101, "message_bytes_max"),
            (b"SEND\ncontent-length:100\n\n" + bytes(101), b"SEND\ncontent-length:101\n\n", "message_bytes_max"),
        ]:
            self.assertEqual(len(parse(fits)), 1)
            self.assertIn(cause, str(self.assertRaises(FrameError, parse, too_much)))

    def test_a_frame_shows_no_password(self):
        self.assertNotIn("hunter2", repr(parse(b"CONNECT\npasscode:hunter2\n\n\0")))


class EncoderTests(TestCase):
    def test_no_header_can_end_its_line_or_its_frame(self):
        for version, line in [
            ("1.0", "a\\cb:c:\\\\n\r\ufffd"),
            ("1.1", "a\\cb:c\\c\\\\\\n\r\ufffd"),
            ("1.2", "a\\cb:c\\c\\\\\\n\\r\ufffd"),
        ]:
            self.assertEqual(encode_head("MESSAGE", {"a:b": "c:\\\n\r\0"}, version).decode(), f"MESSAGE\n{line}\n\n")


class DestinationTests(TestCase):
    def test_each_kind(self):
        for text, expected in [
            ("jobs", (Kind.QUEUE, "", "jobs")),
            ("/queue/a%2Fb 100%", (Kind.QUEUE, "", "a/b 100%")),
            ("/amq/queue/é", (Kind.AMQ_QUEUE, "", "é")),
            ("/reply-queue/a/b/c/d%2F", (Kind.REPLY_QUEUE, "", "a/b/c/d%2F")),
            ("/topic/a.#", (Kind.TOPIC, "amq.topic", "a.#")),
            ("/exchange/x", (Kind.EXCHANGE, "x", "")),
            ("/exchange/x/key", (Kind.EXCHANGE, "x", "key")),
        ]:
            self.assertEqual(parse_destination(text), expected)

    def test_what_is_no_destination(self):
        for text in ["", "/", "/queue/", "/queue/a/b", "/topic", "/exchange//k", "/temp-queue/a", "%ff", "x" * 256]:
            self.assertRaises(FrameError, parse_destination, text)

    def test_a_delivered_destination_leads_back_to_the_same_place(self):
        for exchange in "", "amq.topic", "x/%2F":
            for key in "k", "é/%41\n", *([""] if exchange else []):
                self.assertEqual(parse_destination(format_destination(exchange, key))[1:], (exchange, key))
