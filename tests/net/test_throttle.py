from twisted.internet.task import Clock

from qmesh.net import ThrottledWarning
from qmesh.net.throttle import QUIET_SECONDS
from tests.net.support import NetTestCase
from tests.support.logs import capture_log


class ThrottledWarningTests(NetTestCase):
    def test_what_is_left_out_is_counted_in_the_next_line(self):
        log, clock = capture_log(self), Clock()
        warn = ThrottledWarning("refused {peer}", clock.seconds)
        for peer in "abc":
            warn(peer=peer)
        for peer in "de":
            clock.advance(QUIET_SECONDS)
            warn(peer=peer)
        self.assertEqual(log, ["refused a", "refused d (2 more since the last such line)", "refused e"])
