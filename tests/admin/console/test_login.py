"""Logins, sessions, and requests that another site caused."""

from urllib.parse import quote

from qmesh.admin.console import sessions
from qmesh.broker import hash_password
from qmesh.net import Address
from qmesh.testing.disk import SimulatedDisk
from tests.admin.console.harness import ConsoleTestCase
from tests.admin.harness import PASSWORD

FAR = Address("tcp", "192.0.2.7", 40000)
PURGE = "/queue/purge?vhost=%2F&queue=q"


class GuestTests(ConsoleTestCase):
    def test_guest_needs_no_login_only_on_loopback_and_until_there_is_an_administrator(self):
        self.assertEqual(self.visit("/").title, "Overview")
        self.assertEqual(self.visit("/", peer=FAR, status=401).title, "Log in")
        self.add_user("root", ["administrator"])
        page = self.visit("/", status=401)
        self.assertEqual(
            (page.title, page.headers["WWW-Authenticate"], page.headers["Refresh"]), ("Log in", None, None)
        )

    def test_guest_gets_no_session_to_take_elsewhere(self):
        reply = self.post("/login", form={"user": "guest", "password": "guest"}, status=303)
        self.assertIn("=; Path=/; Max-Age=0", reply.headers["Set-Cookie"])

    def test_a_form_from_elsewhere_changes_nothing(self):
        queue = self.declare()
        self.fill(1)
        for headers in [
            {"Origin": "http://other.example"},
            {"Origin": "http://localhost:8000"},
            {"Origin": "null"},
            {"Origin": None},
            {"Sec_Fetch_Site": "same-site"},
        ]:
            for path in (PURGE, "/login", "/logout"):
                self.assertEqual(self.post(path, status=403, **headers).title, "Forbidden")
        self.visit(PURGE)
        self.assertEqual(queue.waiting_count, 1)

    def test_a_link_from_another_site_leads_to_a_way_in_and_shows_nothing(self):
        self.declare("private")
        page = self.visit("/queues", status=403, Sec_Fetch_Site="cross-site")
        self.assertNotIn("private", page.source)
        self.assertEqual(page.link("Go to the overview"), "/")


class SessionTests(ConsoleTestCase):
    def make_disk(self):
        return SimulatedDisk()

    def setUp(self):
        super().setUp()
        self.add_user("root", ["administrator"])
        self.add_user("ann", read=".*")

    def assert_logged_out(self):
        self.assertEqual(self.visit("/queues", status=401).title, "Log in")

    def test_a_login_leads_to_the_page_that_was_asked_for(self):
        wanted = "/queues?name=a%2F%2Fb%20%C3%A9"
        reply = self.log_in("ann", self.visit(wanted, status=401).form("Password"))
        self.assertEqual(reply.headers["Location"], wanted)
        self.assertIn("ann", self.visit(wanted).texts("bdi"))

    def test_a_login_leads_to_no_other_site(self):
        for target in ["//other.example", "/\\other.example", "http://other.example", "/a\r\nX: y", "/\t/other", ""]:
            self.assertEqual(self.log_in("ann", f"/login?to={quote(target)}").headers["Location"], "/")

    def test_a_wrong_password_is_refused_and_not_repeated(self):
        page = self.post("/login", form={"user": "ann", "password": "mistyped"}, status=401)
        self.assertIn("wrong user name or password", page.text)
        self.assertNotIn("mistyped", page.source)
        self.assertIsNone(page.headers["Set-Cookie"])

    def test_the_cookie_is_kept_from_scripts_other_sites_and_plain_connections(self):
        def flags(**options):
            return set(self.log_in("ann", **options).headers["Set-Cookie"].split("; ")[1:])

        always = {"Path=/", "Max-Age=43200", "HttpOnly", "SameSite=Strict"}
        self.assertEqual(flags(), always)
        self.assertEqual(flags(reached=Address("tls", "127.0.0.1", 15671)), always | {"Secure"})
        self.assertEqual(flags(Origin="https://localhost:15672"), always | {"Secure"})

    def test_the_cookie_does_not_open_the_api(self):
        self.log_in("root")
        self.get("/api/overview", user=None, headers={"Cookie": self.cookie}, status=401)

    def test_a_made_up_cookie_is_no_login(self):
        self.log_in("ann")
        for cookie in [self.cookie[:-1], "qmesh_session_15672=", "qmesh_session_15672=é;;=", "ann"]:
            self.visit("/queues", status=401, Cookie=cookie)

    def test_logging_out_ends_the_session_even_if_the_cookie_is_kept(self):
        self.log_in("ann")
        self.assertIn("Max-Age=0", self.post(self.visit("/").form("Log out"), status=303).headers["Set-Cookie"])
        self.assert_logged_out()

    def test_a_new_password_ends_the_session(self):
        self.log_in("ann")
        self.broker.users.put("ann", tags=["monitoring"])
        self.visit("/disk")
        self.broker.users.put("ann", password_hash=hash_password(PASSWORD.encode(), cost=1))
        self.assert_logged_out()

    def test_deleting_the_user_ends_the_session_even_if_the_name_returns(self):
        self.log_in("ann")
        password_hash = self.broker.users.get("ann").password_hash
        self.broker.users.delete("ann")
        self.broker.users.put("ann", password_hash=password_hash)
        self.assert_logged_out()

    def test_a_session_ends_with_age(self):
        self.patch(sessions, "SESSION_SECONDS", 10)
        self.log_in("ann")
        self.advance(9)
        self.visit("/queues")
        self.advance(1)
        self.assert_logged_out()

    def test_at_a_limit_the_oldest_session_ends(self):
        self.patch(sessions, "SESSIONS_PER_USER_MAX", 2)
        self.patch(sessions, "SESSIONS_MAX", 4)
        self.add_user("bob")
        cookies = []
        for name in ["root", "root", "ann", "ann", "ann", "bob"]:
            self.log_in(name, Cookie=None)
            cookies.append(self.cookie)
        for cookie, status in zip(cookies, [401, 200, 401, 200, 200, 200], strict=True):
            self.visit("/queues", status=status, Cookie=cookie)

    def test_one_can_log_in_to_see_that_the_disk_has_failed(self):
        self.declare()
        self.disk.fails_syncs = True
        self.fill(1)
        self.advance(1)
        self.log_in("root")
        self.assertIn("Publishers are blocked", self.visit("/").text)
        self.assertIn("disk failed", self.post(self.visit(PURGE).form("Purge"), status=503).text)
        self.flushLoggedErrors()
