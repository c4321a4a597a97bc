from pathlib import Path

from qmesh.plugin import OptionError, Role
from qmesh.service.sources import server_options
from qmesh.testing import TestCase


class SecretFileTests(TestCase):
    def options(self, content, variable="QMESH_ADMIN_PASSWORD_FILE", **others):
        path = Path(self.make_folder()) / "secret"
        path.write_bytes(content)
        return server_options(Role.ALL_IN_ONE, {}, {variable: str(path), **others}, None)

    def test_a_file_gives_the_same_secret_however_it_was_saved(self):
        for form in [b"%s", b"%s\n", b"%s \r\n", b"%s\n \t\n", b"\xef\xbb\xbf%s\r\n\r\n"]:
            self.assertEqual(self.options(form % "pass wörd".encode()).admin_password, "pass wörd")

    def test_every_kind_of_secret_has_one(self):
        self.assertEqual(self.options(b'{ann = {password = "x"}}\n', "QMESH_USERS_FILE").users[0].name, "ann")
        self.assertEqual(self.options(b"a secret key", "QMESH_ADMIN_SECRET_KEY_FILE").admin_secret_key, "a secret key")

    def test_a_bad_file_is_refused_without_showing_it(self):
        cases = [(b"\n", "is empty"), (b"hush\nhush", "several lines"), (b"hush\xff", "not UTF-8")]
        for content, cause in [*cases, ("hush".encode("utf-16-le"), "not UTF-8")]:
            with self.assertRaisesRegex(OptionError, f"^QMESH_ADMIN_PASSWORD_FILE: .*{cause}") as caught:
                self.options(content)
            self.assertNotIn("hush", str(caught.exception))
        self.assertRaisesRegex(OptionError, "both set", self.options, b"one", QMESH_ADMIN_PASSWORD="two")
        self.assertRaisesRegex(
            OptionError, "cannot read", self.options, b"", QMESH_ETCD_PASSWORD_FILE="missing", variable="X"
        )
