from twisted.internet.task import Clock

from qmesh.net import ThrottledLogger, ThrottledWarning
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

    def test_a_flood_of_one_kind_hides_no_other(self):
        log, warn = capture_log(self), ThrottledLogger(Clock().seconds)
        for format in ["refused {peer}", "refused {peer}", "lost {peer}"]:
            warn(format, peer="a")
        self.assertEqual(log, ["refused a", "lost a"])
