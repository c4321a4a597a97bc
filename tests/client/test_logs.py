from qmesh.client.tasks import log as client_log
from qmesh.events.runners import log as events_log
from qmesh.logs import LINE_LENGTH_MAX
from qmesh.testing import TestCase

UNRULY = "Zoë\udc80\x1b[2J\r\nERROR:forged"


class LogTests(TestCase):
    def test_users_text_stays_text_in_messages_and_tracebacks(self):
        for log in client_log, events_log:
            error = ValueError(UNRULY)
            with self.assertLogs(log) as logs:
                log.warning("failed: %s", UNRULY, exc_info=error)
            plain = "Zoë\\udc80\\x1b[2J\\r\n  ERROR:forged"
            self.assertEqual(logs.output, [f"WARNING:{log.name}:failed: {plain}\nValueError: {plain}"])
            self.assertIs(logs.records[0].exc_info[1], error)

    def test_a_long_line_is_cut(self):
        with self.assertLogs(client_log) as logs:
            client_log.warning("%s", "x" * 100_000)
        self.assertEqual(logs.records[0].getMessage(), "x" * LINE_LENGTH_MAX + "...")
