from qmesh.net import EmbeddedChannel
from qmesh.protocols.amqp.negotiation import negotiate
from qmesh.protocols.amqp.versions import HEADERS, VERSIONS
from qmesh.testing import TestCase


class NegotiationTests(TestCase):
    def dial(self, offered):
        self.installed = []
        link = EmbeddedChannel()
        negotiate(offered, self.install, link)
        return link

    def install(self, header, pipeline):
        self.installed.append(header)

    def test_a_header_on_offer_is_installed(self):
        for version, headers in HEADERS.items():
            for header in headers:
                self.dial([version]).write_inbound(header[:5], header[5:])
                self.assertEqual(self.installed, [header])

    def test_a_header_not_on_offer_is_answered_with_one_that_is(self):
        for header, offered, answer in [
            (b"GET / HTTP/1.1", VERSIONS, "1.0"),
            (b"GET / HTTP/1.1", ["0-9", "0-9-1"], "0-9-1"),
            (b"AMQP\x02\x01\x00\x00", VERSIONS, "1.0"),
            (HEADERS["1.0"][0], ["0-9-1", "0-10"], "0-10"),
            (HEADERS["0-10"][0], ["1.0", "0-9", "0-8"], "0-9"),
            (HEADERS["0-9-1"][0], ["1.0", "0-10", "0-8"], "0-8"),
            (HEADERS["0-8"][0], ["1.0", "0-10", "0-9"], "0-10"),
            (HEADERS["0-10"][0], ["1.0"], "1.0"),
        ]:
            link = self.dial(offered)
            link.write_inbound(header)
            self.assertEqual(
                (link.read_outbound_bytes(), link.is_active, self.installed), (HEADERS[answer][0], False, [])
            )
