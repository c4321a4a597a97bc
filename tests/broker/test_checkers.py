from twisted.cred.checkers import InMemoryUsernamePasswordDatabaseDontUse as Passwords
from twisted.cred.credentials import UsernamePassword
from twisted.internet.defer import Deferred
from twisted.logger import capturedLogs, formatEvent

from qmesh.broker import ADMINISTRATOR, AccessRefusedError, Anonymous, Permission, Right
from qmesh.broker.access.hasher import CHECK_SECONDS
from qmesh.net import EmbeddedEventLoop
from tests.broker.test_users import FAR, HERE, UsersTestCase, cheap

ANN = UsernamePassword(b"ann", b"one")


class Answering:
    def __init__(self, answer):
        self.requestAvatarId = lambda credentials: answer()


class CheckerTests(UsersTestCase):
    def use(self, *checkers):
        self.users.use_checkers(checkers, self.loop)

    def test_each_checker_is_asked_and_the_store_still_is(self):
        self.users.put("cat", password_hash=cheap(b"three"))
        self.use(Passwords(ann=b"one"), Passwords(bob=b"two"))
        for name, password in [("ann", b"one"), ("bob", b"two"), ("cat", b"three")]:
            self.assertEqual(self.assert_admitted(UsernamePassword(name.encode(), password)).name, name)
        self.assertIn("wrong user name or password", self.assert_refused(UsernamePassword(b"ann", b"two")))

    def test_an_unlisted_user_may_work_but_not_manage_until_there_is_an_administrator(self):
        self.use(Passwords(ann=b"one"))
        changed = []
        self.users.on_change = changed.append
        ann = self.assert_admitted(ANN)
        self.assertIs(self.assert_admitted(ANN), ann)
        self.assertEqual((ann.may(Right.WRITE, "/", "q"), ann.is_administrator), (True, False))
        self.users.put("root", tags=[ADMINISTRATOR])
        self.assertEqual((ann in changed, ann.is_current, ann.may(Right.WRITE, "/", "q")), (True, False, False))
        self.assertIn("add that user with no password", self.assert_refused(ANN))

    def test_a_listed_user_has_its_permissions_and_earlier_logins_do_not_gain_them(self):
        self.use(Passwords(ann=b"one"))
        earlier = self.assert_admitted(ANN)
        self.users.put("ann")
        self.users.permit("ann", "/", Permission(read="^q$"))
        ann = self.assert_admitted(ANN)
        self.assertEqual([ann.may(right, "/", "q") for right in (Right.READ, Right.WRITE)], [True, False])
        self.assertFalse(earlier.is_current)

    def test_no_checker_logs_in_guest_or_a_user_with_a_stored_password(self):
        self.users.put("root", password_hash=cheap(b"real"))
        for name in (b"root", b"guest", ()):
            self.use(Answering(lambda name=name: name))
            self.assert_refused(ANN)
            self.assert_refused(UsernamePassword(b"root", b"other"))
            self.assert_refused(UsernamePassword(b"guest", b"guest"), FAR)
        self.assertIs(self.assert_admitted(Anonymous()), self.users.guest)

    def test_an_empty_password_reaches_no_checker(self):
        self.use(Passwords(ann=b""))
        self.assert_refused(UsernamePassword(b"ann", b""))

    def test_a_slow_checker_holds_up_neither_the_loop_nor_the_stores_logins(self):
        thread = EmbeddedEventLoop()
        self.users.put("cat", password_hash=cheap(b"three"))
        self.users.use_checkers([Passwords(ann=b"one")], thread)
        login = self.log_in(ANN, HERE)
        self.assert_admitted(UsernamePassword(b"cat", b"three"))
        self.assertNoResult(login)
        thread.advance(0)
        self.pump()
        self.assertEqual(self.successResultOf(login).name, "ann")

    def test_a_checker_that_fails_or_never_answers_refuses_and_is_logged(self):
        def broken():
            raise OSError("cannot check 'one'")

        for answer in (broken, Deferred):
            self.use(Answering(answer))
            with capturedLogs() as events:
                login = self.log_in(ANN)
                self.advance(CHECK_SECONDS)
            self.failureResultOf(login, AccessRefusedError)
            (line,) = map(formatEvent, events)
            self.assertIn("Answering failed", line)
            self.assertNotIn("'one'", line)
