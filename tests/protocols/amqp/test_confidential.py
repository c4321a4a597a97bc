from qmesh.protocols.amqp010.wire import methods as methods_010
from qmesh.protocols.amqp09.wire import methods as methods_09
from qmesh.protocols.amqp10.wire.performatives import SaslInit, SaslResponse
from qmesh.testing import TestCase


class ConfidentialTests(TestCase):
    def test_no_login_frame_shows_its_response(self):
        frames = [SaslInit("PLAIN", b"hunter2"), SaslResponse(b"hunter2")]
        for methods in methods_09, methods_010:
            frames += [methods.ConnectionStartOk(response=b"hunter2"), methods.ConnectionSecureOk(b"hunter2")]
        for frame in frames:
            self.assertEqual(f"{frame} {frame!r}", " ".join([f"{type(frame).__name__}(...)"] * 2))
