import errno
import os
from unittest import mock

from qmesh import BrokerInstance, BrokerOptions, amqp_connect
from qmesh.cli.folder_accounts import FolderAccounts
from tests.cli.harness import CliTestCase
from tests.support.platforms import IS_WINDOWS


class UserTests(CliTestCase):
    def setUp(self):
        super().setUp()
        self.start(virtual_hosts="shop")

    def test_the_first_administrator_ends_guest(self):
        self.assertEqual(self.qmesh("user list").stderr, "No users but the built-in guest.\n")
        self.fails(2, "needs a password", "user add ops --administrator --no-password")
        added = self.qmesh("user add ops --administrator", input="\ufeffsé cret\r\nmore\n")
        self.assertRegex(added.stderr, "guest .* stopped working")
        self.qmesh("status", status=4)
        self.log_in("ops", "sé cret")
        self.assertEqual(self.qmesh("user add two --administrator --no-password").stderr, "")
        self.fails(1, "no administrator who has a password", "user delete ops --yes")

    def test_an_administrator_is_made_and_unmade(self):
        self.qmesh("user add ann --tag web", input="one")
        self.qmesh("user add bob --no-password")
        self.fails(2, "needs a password", "user tag bob --add administrator")
        self.assertRegex(self.qmesh("user tag ann --add administrator").stderr, "guest .* stopped working")
        self.log_in("ann", "one")
        self.fails(1, "no administrator", "user tag ann --remove administrator")
        self.fails(1, "no tag 'admin'", "user tag ann --remove admin")
        self.qmesh("user passwd bob", input="two")
        self.qmesh("user tag bob --add administrator")
        self.qmesh("user tag ann --remove administrator --add monitoring")
        self.qmesh("user list", status=4)
        self.log_in("bob", "two")
        self.assertEqual([each["tags"] for each in self.json("user list")], [["web", "monitoring"], ["administrator"]])

    def test_a_user_from_start_to_end(self):
        as_ann = {"QMESH_URL": self.broker.http_url.replace("://", "://ann@"), "QMESH_PASSWORD": "two"}
        self.qmesh("user add ann --tag web", QMESH_SET_PASSWORD="one")
        self.fails(1, "already", "user add ann", input="other")
        self.qmesh("user passwd ann", input="two")
        self.qmesh("user permit ann --vhost shop --configure ^ann")
        self.assertEqual(self.rows("user list"), [["ann", "web", "password", "shop:", "configure", "'^ann'"]])
        self.qmesh("queue create ann.jobs --vhost shop", **as_ann)
        self.fails(4, "configure access", "queue create jobs --vhost shop", **as_ann)
        self.assertNotIn("Disk", self.qmesh("status", **as_ann).stdout)
        self.fails(4, "administrator", "user list", **as_ann)
        for command in ("user forbid ann --vhost shop", "user delete ann"):
            self.fails(2, "--yes", command)
            self.qmesh(command, "--yes")
            self.qmesh("queue create ann.jobs --vhost shop", status=4, **as_ann)
        self.assertEqual(self.json("user list"), [])

    def test_a_secret_key_signs_requests(self):
        url = self.broker.rocketmq_url.replace("://", "://ann@")
        self.qmesh("user add ann --no-password")
        self.qmesh("user permit ann --all")
        self.qmesh("doctor", url, QMESH_SIGNING_KEY=self.qmesh("user key ann --generate").stdout.strip())
        self.qmesh("user key ann", input="a chosen key\n")
        self.qmesh("doctor", url, QMESH_SIGNING_KEY="a chosen key")
        self.assertNotIn("chosen", self.qmesh("user list --json").stdout)
        self.qmesh("user key ann --remove")
        self.qmesh("doctor", url, QMESH_SIGNING_KEY="a chosen key", status=4)

    def test_mistakes_change_nothing(self):
        self.fails(2, "is empty", "user add ann", input="\n")
        self.fails(2, "UTF-8", "user add ann", input=b"\xff\n")
        self.fails(2, "extra argument", "user add ann secret")
        self.fails(1, "no user 'ann'", "user passwd ann", input="secret")
        self.fails(2, "--all", "user permit ann")
        self.assertEqual(self.json("user list"), [])


class StoppedBrokerTests(CliTestCase):
    def setUp(self):
        super().setUp()
        self.data = str(self.make_folder())
        with (
            BrokerInstance(
                BrokerOptions(data=self.data, amqp=0, users={"ann": {"password": "lost", "read": "a"}})
            ) as b,
            amqp_connect(b.amqp_url) as connection,
        ):
            connection.publish("", connection.declare_queue("jobs"), "kept")

    def test_a_lost_password_is_replaced_and_messages_are_untouched(self):
        self.qmesh("user --data", self.data, "passwd", "ann", input="found")
        self.start(data=self.data)
        method, _, body = self.channel().basic_get("jobs")
        self.assertEqual((body, method.redelivered), (b"kept", False))
        self.log_in("ann", "found")
        self.qmesh("status")

    def test_every_change_is_what_the_broker_then_shows(self):
        for command in [
            "add bob --no-password",
            "key bob --generate",
            "permit bob --all --write x",
            "forbid ann -y",
            "add cy --no-password",
            "delete cy -y",
        ]:
            self.qmesh(f"user {command} --data", self.data)
        self.fails(1, "no vhost 'shop'", "user permit bob --all --vhost shop --data", self.data)
        self.fails(1, "no regular expression", "user permit bob --read * --data", self.data)
        stopped = self.json("user list --data", self.data)
        self.assertEqual(
            [user["permissions"] for user in stopped], [{}, {"/": {"configure": ".*", "write": "x", "read": ".*"}}]
        )
        self.start(data=self.data)
        self.assertEqual([{field: user[field] for field in stopped[0]} for user in self.json("user list")], stopped)

    def test_a_change_that_was_not_synced_is_a_failure(self):
        put = FolderAccounts.put

        def put_on_a_broken_disk(*arguments, **fields):
            with mock.patch("qmesh.platforms.sync_file", side_effect=OSError(errno.EIO, "broken")):
                put(*arguments, **fields)

        with mock.patch.object(FolderAccounts, "put", put_on_a_broken_disk):
            self.fails(1, "not stored.*broken", "user passwd ann --data", self.data, input="found")

    def test_folders_that_are_refused(self):
        self.fails(2, "no log folder", "user list --data", self.make_folder())
        self.fails(2, "not both", "user list --data", self.data, "--url", os.environ["QMESH_URL"])
        if not IS_WINDOWS:
            with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
                self.fails(1, "run this as that user", "user list --data", self.data)
        self.start(data=self.data)
        self.fails(1, "in use by process", "user list --data", self.data)
