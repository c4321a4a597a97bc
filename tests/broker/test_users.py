import base64
import hashlib
import hmac

from qmesh.broker import (
    ADMINISTRATOR,
    AccessRefusedError,
    Account,
    Anonymous,
    Certified,
    Connection,
    NotFoundError,
    Permission,
    PreconditionFailedError,
    Right,
    Signed,
    UsernamePassword,
    Users,
    from_rabbitmq,
    hash_password,
)
from qmesh.broker.access.hasher import WAITING_PER_HOST_MAX
from qmesh.net import Address
from qmesh.net.embedded import EmbeddedChannel, EmbeddedEventLoop
from qmesh.testing import TestCase
from tests.broker.harness import CoreTestCase

HERE, FAR, FARTHER = (Address("tcp", host, 1) for host in ("127.0.0.1", "192.0.2.1", "192.0.2.2"))
EVERYTHING = Permission(".*", ".*", ".*")


def cheap(password):
    return hash_password(password, cost=2)


class UsersTestCase(CoreTestCase):
    @property
    def users(self):
        return self.broker.users

    def log_in(self, credentials, peer=HERE):
        login = self.users.log_in(credentials, peer)
        self.pump()
        return login

    def assert_admitted(self, credentials, peer=HERE):
        return self.successResultOf(self.log_in(credentials, peer))

    def assert_refused(self, credentials, peer=HERE):
        return str(self.failureResultOf(self.log_in(credentials, peer), AccessRefusedError).value)


class GuestTests(UsersTestCase):
    def test_guest_is_in_charge_on_loopback_only(self):
        for credentials in (Anonymous(), UsernamePassword(b"guest", b"guest")):
            self.assertTrue(self.assert_admitted(credentials).is_administrator)
            self.assertIn("only from loopback", self.assert_refused(credentials, FAR))
        self.assert_refused(UsernamePassword(b"guest", b"other"))
        self.assert_refused(Certified("guest"))

    def test_an_administrator_ends_that_for_good(self):
        guest = self.assert_admitted(Anonymous())
        self.users.put("ann")
        self.assert_admitted(Anonymous())
        self.users.put("ann", tags=[ADMINISTRATOR])
        self.assertFalse(guest.may(Right.READ, "/", "q") or guest.may_enter("/") or guest.is_administrator)
        for change in (lambda: self.users.delete("ann"), lambda: self.users.put("ann", tags=[])):
            self.assertIn("last administrator", str(self.assertRaises(PreconditionFailedError, change)))
        self.crash_after_sync()
        self.assertIn("once there is an administrator", self.assert_refused(Anonymous()))

    def test_allow_anonymous_keeps_guest_but_not_in_charge(self):
        self.restart(allow_anonymous=True)
        self.users.put("ann", tags=[ADMINISTRATOR])
        guest = self.assert_admitted(Anonymous(), FAR)
        self.assertEqual((guest.may(Right.WRITE, "/", "q"), guest.is_administrator), (True, False))

    def test_a_tag_in_the_wrong_letter_case_is_refused(self):
        with self.assertRaisesRegex(PreconditionFailedError, "write it as 'monitoring'"):
            self.users.put("ann", tags=["Monitoring"])
        self.assertEqual(self.users.put("ann", tags=["Billing"]).tags, ("Billing",))

    def test_names_that_no_user_may_have(self):
        for name in ("guest", "", "a:b", "a\nb", "x" * 256):
            self.assertRaises(PreconditionFailedError, self.users.put, name)
        self.assertEqual(self.users.accounts, {})

    def crash_after_sync(self):
        self.pump()
        self.crash()


class LoginTests(UsersTestCase):
    def test_a_password_lasts_until_it_is_changed(self):
        self.users.put("ann", password_hash=cheap(b"one"))
        self.assertEqual(self.assert_admitted(UsernamePassword(b"ann", b"one"), FAR).name, "ann")
        self.assertEqual(
            self.assert_refused(UsernamePassword(b"ann", b"two")), self.assert_refused(UsernamePassword(b"bob", b"one"))
        )
        self.users.put("ann", password_hash=cheap(b"two"))
        self.assert_refused(UsernamePassword(b"ann", b"one"))
        self.restart()
        self.assert_admitted(UsernamePassword(b"ann", b"two"))

    def test_a_change_during_the_check_counts(self):
        for change in (lambda: self.users.put("ann", password_hash=cheap(b"two")), lambda: self.users.delete("ann")):
            self.users.put("ann", password_hash=cheap(b"one"))
            login = self.users.log_in(UsernamePassword(b"ann", b"one"), HERE)
            change()
            self.pump()
            self.failureResultOf(login, AccessRefusedError)

    def test_a_user_with_no_password_or_key_gets_in_only_by_certificate(self):
        self.users.put("ann")
        self.assert_refused(UsernamePassword(b"ann", b""))
        self.assert_refused(UsernamePassword(b"ann", b"\0"))
        self.assert_refused(Signed("ann", b"", hmac.digest(b"", b"", "sha1")))
        self.assert_admitted(Certified("ann"))
        self.assertIn("not a user", self.assert_refused(Certified("bob")))

    def test_a_signature_needs_the_secret_key_and_not_the_password(self):
        self.users.put("ann", password_hash=cheap(b"password"), secret_key="12345678")
        self.assert_admitted(Signed("ann", b"text", hmac.digest(b"12345678", b"text", "sha1")))
        self.assert_refused(Signed("ann", b"test", hmac.digest(b"12345678", b"text", "sha1")))
        self.assert_refused(Signed("ann", b"text", hmac.digest(b"password", b"text", "sha1")))

    def test_rabbitmqs_hash_works_and_is_replaced_by_a_stronger(self):
        exported = base64.b64encode(b"salt" + hashlib.sha256(b"saltone").digest()).decode()
        self.users.put("ann", password_hash=from_rabbitmq(exported))
        self.assert_refused(UsernamePassword(b"ann", b"two"))
        self.assert_admitted(UsernamePassword(b"ann", b"one"))
        self.restart()
        self.assertTrue(self.users.get("ann").password_hash.startswith("scrypt"))
        self.assert_admitted(UsernamePassword(b"ann", b"one"))
        self.assertRaises(PreconditionFailedError, from_rabbitmq, exported, "rabbit_password_hashing_sha512")

    def test_the_settings_count_for_a_first_start_only(self):
        self.restart(users=(Account(name="ann", password="correct horse", permissions={"/": EVERYTHING}),))
        self.restart(users=(Account(name="bob"),))
        self.assertEqual((list(self.users.accounts), self.users.ignored_first), (["ann"], True))
        self.assertTrue(self.assert_admitted(UsernamePassword(b"ann", b"correct horse")).may(Right.READ, "/", "q"))
        for name in self.disk.names("log"):
            file = self.disk.open(name)
            self.assertNotIn(b"correct horse", file.read(0, file.size()))


class Thread:
    """Runs a task when it is told to."""

    def __init__(self):
        self.tasks = []

    def try_execute(self, task, *args):
        self.tasks.append(lambda: task(*args))


class HashingTests(TestCase):
    def setUp(self):
        self.loop, self.thread = EmbeddedEventLoop(), Thread()
        self.users = Users(self.loop, self.thread)
        self.users.put("ann", password_hash=cheap(b"right"))

    def hash_one(self):
        self.thread.tasks.pop()()
        self.loop.advance(0)

    def test_a_pool_of_connections_costs_one_hash_and_later_ones_none(self):
        logins = [self.users.log_in(UsernamePassword(b"ann", b"right"), FAR) for _ in range(1000)]
        self.loop.advance(0)
        self.assertNoResult(logins[0])
        self.hash_one()
        for login in [*logins, self.users.log_in(UsernamePassword(b"ann", b"right"), HERE)]:
            self.successResultOf(login)
        self.assertEqual(self.thread.tasks, [])

    def test_a_host_that_guesses_delays_another_by_one_hash(self):
        guesses = [self.users.log_in(UsernamePassword(b"ann", b"%d" % n), FAR) for n in range(WAITING_PER_HOST_MAX + 1)]
        self.assertIn("too many", str(self.failureResultOf(guesses.pop()).value))
        login = self.users.log_in(UsernamePassword(b"ann", b"right"), FARTHER)
        self.hash_one()
        self.hash_one()
        self.successResultOf(login)
        while self.thread.tasks:
            self.hash_one()
        for guess in guesses:
            self.failureResultOf(guess, AccessRefusedError)

    def remember_password(self):
        self.users.log_in(UsernamePassword(b"ann", b"right"), HERE)
        self.hash_one()

    def test_a_remembered_password_is_no_way_to_guess_faster(self):
        self.remember_password()
        self.users.log_in(UsernamePassword(b"ann", b"wrong"), FAR).addErrback(lambda _: None)
        login = self.users.log_in(UsernamePassword(b"ann", b"right"), FAR)
        self.assertNoResult(login)
        self.successResultOf(self.users.log_in(UsernamePassword(b"ann", b"right"), FARTHER))
        self.hash_one()
        self.hash_one()
        self.successResultOf(login)
        self.successResultOf(self.users.log_in(UsernamePassword(b"ann", b"right"), FAR))

    def test_nor_is_a_host_with_too_many_waiting(self):
        self.remember_password()
        for n in range(WAITING_PER_HOST_MAX):
            self.users.log_in(UsernamePassword(b"nobody", b"%d" % n), FAR)
        self.successResultOf(self.users.log_in(UsernamePassword(b"ann", b"right"), FAR))
        for guess in (b"wrong", b"right"):
            self.failureResultOf(self.users.log_in(UsernamePassword(b"ann", guess), FAR), AccessRefusedError)

    def test_an_ipv6_network_is_one_host(self):
        def guess(host, n):
            return self.users.log_in(UsernamePassword(b"ann", b"%d" % n), Address("tcp", host, 1))

        for n in range(WAITING_PER_HOST_MAX):
            guess(f"2001:db8::{n:x}", n)
            guess("::ffff:192.0.2.1", n)
        self.failureResultOf(guess("2001:db8::ffff", -1), AccessRefusedError)
        self.assertNoResult(guess("2001:db8:1::1", -1))
        self.assertNoResult(guess("::ffff:192.0.2.2", -1))


class PermissionTests(UsersTestCase):
    def setUp(self):
        super().setUp()
        self.ann = self.users.put("ann")
        self.events = []

    def connect(self, user, virtual_host="/"):
        connection = Connection(
            protocol="test",
            channel=EmbeddedChannel(loop=self.loop),
            user=user,
            virtual_host=virtual_host,
            evict=self.events.append,
            review=lambda: self.events.append("review"),
        )
        self.broker.connections.add(connection)
        return connection

    def test_patterns_read_as_in_rabbitmq(self):
        self.users.permit("ann", "/", Permission(configure="", write="^(orders|amq\\.default)$", read="mid"))
        names = ["", "orders", "orders\n", "orders2", "amid"]
        allowed = {right: [name for name in names if self.ann.may(right, "/", name)] for right in Right}
        self.assertEqual(allowed, {Right.CONFIGURE: [], Right.WRITE: ["", "orders"], Right.READ: ["amid"]})
        self.assertFalse(self.ann.may(Right.READ, "other", "amid"))
        self.assertIn("write '.*'", str(self.assertRaises(PreconditionFailedError, Permission, read="*")))

    def test_the_exchanges_of_a_groups_topics_go_by_its_name(self):
        for name in ("qmesh.topic.%DLQ%g", "qmesh.topic.%RETRY%g"):
            self.users.permit("ann", "/", Permission(read=r"^qmesh\.topic\.", write=r"^qmesh\.group\.g$"))
            error = self.assertRaises(AccessRefusedError, self.ann.check, Right.READ, "/", name)
            self.assertIn("'qmesh.group.g'", str(error))
            self.ann.check(Right.WRITE, "/", name)

    def test_a_change_reaches_those_who_are_in(self):
        self.users.permit("ann", "/", EVERYTHING)
        self.connect(self.ann)
        self.connect(self.users.guest)
        self.ann.check(Right.READ, "/", "q")
        self.users.permit("ann", "/", Permission())
        self.assertRaises(AccessRefusedError, self.ann.check, Right.READ, "/", "q")
        self.users.forbid("ann", "/")
        self.users.delete("ann")
        self.users.put("root", tags=[ADMINISTRATOR])
        self.assertEqual(
            self.events,
            [
                "review",
                "user 'ann' has lost access to vhost '/'",
                "user 'ann' may no longer log in",
                "user 'guest' may no longer log in",
            ],
        )

    def test_connections_have_distinct_names_and_leave_when_they_close(self):
        first, second = self.connect(self.ann), self.connect(self.ann)
        first.channel.close()
        self.pump()
        self.assertRaises(NotFoundError, self.broker.connections.get, first.name)
        self.assertEqual(list(self.broker.connections), [second])

    def test_a_deleted_vhost_leaves_nothing_behind(self):
        self.host = self.broker.add_virtual_host("staging")
        self.host.topology.bind(self.exchange("x").name, self.declare(), "key", {})
        self.publish("one")
        self.users.permit("ann", "staging", EVERYTHING)
        self.connect(self.users.guest, "staging")
        self.broker.delete_virtual_host("staging")
        self.assertEqual(self.events, ["vhost 'staging' was deleted"])
        self.restart()
        self.assertEqual((list(self.broker.virtual_hosts), len(self.broker.store.streams)), (["/"], 2))
        again = self.broker.add_virtual_host("staging")
        self.assertFalse(again.queues or "x" in again.topology.exchanges or self.users.get("ann").may_enter("staging"))
        self.assertRaises(PreconditionFailedError, self.broker.delete_virtual_host, "/")
