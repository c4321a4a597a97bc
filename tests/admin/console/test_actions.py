"""Each form acts once."""

from qmesh.admin.console import actions
from tests.admin.console.harness import ORIGIN, ConsoleTestCase
from tests.admin.harness import request_bytes, responses_in
from tests.support.logs import capture_log

PURGE = "/queue/purge?vhost=%2F&queue=q"


class OnceTests(ConsoleTestCase):
    def setUp(self):
        super().setUp()
        self.declare()
        self.fill(3)
        self.form = self.visit(PURGE).form("Purge")

    def assert_waiting(self, count):
        self.assertEqual(self.host.queues["q"].waiting_count, count)

    def test_a_form_that_is_sent_again_gets_its_first_report(self):
        self.act(self.form)
        self.fill(2)
        self.assertEqual(self.act(self.form).title, "Purged 3 messages")
        self.assert_waiting(2)
        self.assertEqual(self.act(self.visit(PURGE).form("Purge")).title, "Purged 2 messages")

    def test_an_action_is_logged_once_and_so_is_a_refusal(self):
        log = capture_log(self)
        self.act(self.form), self.act(self.form)
        self.add_user("ann")
        self.log_in("ann")
        self.post("/user/delete?user=ann", status=401)
        done, refused = log
        self.assertRegex(done, "User 'guest' at .+ over HTTP did 'DELETE /api/queues/%2F/q/contents'")
        self.assertRegex(refused, "User 'ann' at .+ was refused 'POST /user/delete.user=ann'")

    def test_a_second_click_waits_for_the_first_whose_connection_has_closed(self):
        first, second = self.connect(), self.connect()
        for channel in first, second:
            channel.write_inbound(request_bytes("POST", self.form, user=None, headers={"Origin": ORIGIN}))
        first.finish()
        self.pump()
        [response] = responses_in(second.read_outbound_bytes())
        self.assertEqual(self.visit(response.headers["Location"]).title, "Purged 3 messages")

    def test_a_form_from_before_a_restart_or_with_no_token_does_nothing(self):
        self.restart()
        fresh = self.visit(PURGE).form("Purge")
        for form in self.form, PURGE, f"{fresh}9", f"{fresh}x":
            page = self.post(form, status=409)
            self.assertIn("has expired, so nothing was done", page.text)
        self.assert_waiting(3)
        self.assertEqual(self.act(page.form("Purge")).title, "Purged 3 messages")

    def test_a_form_whose_report_was_dropped_does_nothing(self):
        self.patch(actions, "KEPT_PER_USER_MAX", 1)
        report = self.post(self.form, status=303).headers["Location"]
        self.act(self.visit(PURGE).form("Purge"))
        self.fill(1)
        self.post(self.form, status=409)
        self.assertIn("no longer kept", self.visit(report, status=404).text)
        self.assert_waiting(1)

    def test_a_refused_form_stays_refused(self):
        self.host.delete_queue("q", self)
        self.post(self.form, status=404)
        self.declare()
        self.fill(1)
        self.post(self.form, status=404)
        self.assert_waiting(1)

    def test_a_report_is_for_its_user_and_for_administrators(self):
        report = self.post(self.form, status=303).headers["Location"]
        for name, tags, status in ("ann", ["monitoring"], 404), ("root", ["administrator"], 200):
            self.add_user(name, tags)
            self.log_in(name)
            self.visit(report, status=status)
