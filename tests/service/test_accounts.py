import os
import stat
import textwrap

from qmesh.broker import Account, Permission
from qmesh.plugin import Role
from qmesh.plugin.errors import OptionError
from qmesh.service import BrokerInstance, BrokerOptions
from qmesh.service.sources import server_options
from qmesh.testing import TestCase


class FirstUsersTests(TestCase):
    def read(self, text="", **environment):
        path = self.make_folder() / "qmesh.toml"
        path.write_text(textwrap.dedent(text))
        return server_options(Role.ALL_IN_ONE, {}, environment, str(path))

    def refusal(self, text="", **environment):
        said = str(self.assertRaises(OptionError, self.read, text, **environment))
        self.assertNotIn("hunter", said)
        return said

    def test_from_a_file(self):
        options = self.read("""
            [users.ann]
            password = "hunter 2"
            Secret-Key = "hunter234"
            read = ".*"
            permissions.staging = {write = "^a"}
            [users.root]
            administrator = true
            """)
        permissions = {"/": Permission(read=".*"), "staging": Permission(write="^a")}
        ann = Account(name="ann", password="hunter 2", secret_key="hunter234", permissions=permissions)
        self.assertEqual(options.first_users(), (ann, Account(name="root", tags=("administrator",))))
        self.assertNotIn("hunter", repr(options) + repr(options.core_settings()))

    def test_from_the_environment(self):
        options = self.read(QMESH_ADMIN_PASSWORD="hunter2\n", QMESH_USERS='{ann = {password = "x"}}')
        admin = Account(name="admin", password="hunter2", tags=("administrator",))
        self.assertEqual(options.first_users(), (admin, Account(name="ann", password="x")))
        self.assertNotIn("hunter", repr(options))

    def test_mistakes_are_named_and_secrets_are_not(self):
        for text, wanted in [
            ('[users.ann]\ntags = "Administrator"', "would grant nothing: write it as 'administrator'"),
            ('[users.ann]\npasword = "hunter2"', "user 'ann': there is no key 'pasword': did you mean password"),
            ('[users.ann]\npassword = ["hunter2"]', "write it in quotes"),
            ('[users.ann]\nsecret_key = "hunter"', "8 to 256"),
            ('[users.ann]\nread = "*"', "write '.*'"),
            ('[users.ann]\nread = "a"\npermissions."/".read = "b"', "given twice"),
            ('[users.ann]\npermissions = ".*"', "permissions.staging"),
            ('[users.guest]\npassword = "hunter2"', "reserved"),
            ('[users]\nann = "hunter2"', "[users.alice]"),
            ('[[users]]\npassword = "hunter2"', "[users.alice]"),
            ('admin_password = "hunter2"\n[users.admin]', "define it once"),
            ('admin_user = "root"', "has no secret"),
            ("admin_password = hunter2", "not TOML"),
        ]:
            self.assertIn(wanted, self.refusal(text))
        self.assertIn("inline TOML table", self.refusal(QMESH_USERS="ann:hunter2"))


class DataFolderTests(TestCase):
    def open_modes(self, folder):
        with BrokerInstance(BrokerOptions(data=folder)):
            return {path.name for path in [folder, *folder.iterdir()] if path.is_dir() and path.stat().st_mode & 0o77}

    def test_it_is_private_even_if_someone_else_made_it(self):
        folder = self.make_folder()
        (folder / "log").mkdir()
        for path in (folder, folder / "log"):
            path.chmod(0o755)
        self.assertEqual(self.open_modes(folder), set())
        self.assertEqual({stat.S_IMODE(os.stat(path).st_mode) for path in (folder / "log").iterdir()}, {0o600})

    def test_a_folder_that_holds_other_things_keeps_its_mode(self):
        folder = self.make_folder()
        (folder / "notes.txt").touch()
        folder.chmod(0o755)
        self.assertEqual(self.open_modes(folder), {folder.name})
