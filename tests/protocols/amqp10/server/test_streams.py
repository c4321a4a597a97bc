from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.sections import ANNOTATIONS, Sections
from qmesh.protocols.amqp10.wire.values import Described, Symbol
from tests.broker.harness import numbered
from tests.protocols.amqp10.server.harness import RECEIVING, ServerTestCase, bodies

SPEC = Symbol("rabbitmq:stream-offset-spec")


def source(offset, address="s", **fields):
    return p.Source(address, filter={Symbol("from"): Described(SPEC, offset)}, **fields)


class StreamTests(ServerTestCase):
    def setUp(self):
        super().setUp()
        self.declare("s", queue_type="stream")
        self.peer.sender("s", handle=5)
        self.peer.publish(*numbered(4), handle=5)

    def test_credit_limits_deliveries_which_have_their_offsets(self):
        got = self.peer.consume(source(1, distribution_mode="copy"), credit=2)
        self.assertEqual(bodies(got), [b"1", b"2"])
        self.assertEqual([Sections(each.message).map(ANNOTATIONS)["x-stream-offset"] for each in got], [1, 2])

    def test_a_filter_with_no_descriptor_is_known_by_its_name(self):
        self.assertEqual(bodies(self.peer.consume(p.Source("s", filter={SPEC: "last"}))), [b"3"])

    def test_a_drain_ends_after_the_last_message(self):
        self.peer.receiver(source(2))
        heard = self.peer.flow(9, drain=True)
        self.loop.advance(0.1)
        *got, flow = heard + self.peer.heard()
        self.assertEqual((bodies(got), flow.handle, flow.link_credit), ([b"2", b"3"], RECEIVING, 0))

    def test_a_bad_offset_and_one_for_another_queue_are_refused(self):
        for handle, terminus in enumerate([source("soon"), source(0, "q"), source(0, "q", distribution_mode="copy")]):
            heard = self.peer.receiver(terminus, handle=10 + handle)
            self.assert_error(heard[1:], p.Detach, "precondition-failed", "x-stream-offset")
