"""Changes to users and virtual hosts that only some tools ask for."""

import json

from qmesh.broker import AccessRefusedError, Permission, PreconditionFailedError, Session
from qmesh.broker.errors import LockOutError
from qmesh.broker.host_settings import HostSettings
from qmesh.broker.policies import Policy, PolicyKind
from tests.admin.harness import HttpTestCase


class AdministrationTests(HttpTestCase):
    def test_the_session_itself_refuses_a_user_who_is_no_administrator(self):
        ann = self.add_user("ann", ["monitoring", "policymaker"], configure=".*", write=".*", read=".*")
        self.broker.add_virtual_host("shop")
        administration, position = Session(self.broker, ann).administration, self.broker.store.position
        policy = Policy("p", "", {"max-length": 1})
        for act in [
            administration.users,
            lambda: administration.user("ann"),
            lambda: administration.put_user("ann", tags=["administrator"]),
            lambda: administration.delete_user("ann"),
            lambda: administration.set_user_limits("ann", {}),
            lambda: administration.permit("ann", "shop", Permission()),
            lambda: administration.forbid("ann", "/"),
            lambda: administration.host_settings("/"),
            lambda: administration.put_virtual_host("new", HostSettings()),
            lambda: administration.set_limits("/", {}),
            lambda: list(administration.delete_virtual_host("shop")),
            lambda: administration.put_policies("shop", [policy]),
            lambda: administration.put_policies("/", [policy, Policy("o", "", {}, kind=PolicyKind.OPERATOR)]),
            lambda: administration.delete_policy("/", PolicyKind.OPERATOR, "o"),
        ]:
            self.assertRaises(AccessRefusedError, act)
        self.assertEqual(self.broker.store.position, position)

    def test_the_session_itself_refuses_a_policy_that_would_stop_the_next_start(self):
        administration = Session(self.broker, self.add_user("ann", ["administrator"])).administration
        good = Policy("good", "", {"max-length": 1})
        for bad in Policy("p", "(", {"max-length": 1}), Policy("p", "", {"max-length": 1}, apply_to="some"):
            self.assertRaises(PreconditionFailedError, administration.put_policies, "/", [good, bad])
        self.restart()
        self.assertEqual(self.get("/api/policies", user="ann"), [])

    def test_the_session_itself_keeps_an_administrator_who_has_a_password(self):
        as_guest = Session(self.broker, self.broker.users.guest).administration
        self.assertRaises(LockOutError, as_guest.put_user, "signer", tags=["administrator"])
        administration = Session(self.broker, self.add_user("ann", ["administrator"])).administration
        administration.put_user("signer", tags=["administrator"], secret_key="12345678")
        position = self.broker.store.position
        self.assertRaises(LockOutError, administration.put_user, "ann", password_hash=None)
        self.assertRaises(LockOutError, administration.put_user, "ann", tags=[])
        self.assertRaises(LockOutError, administration.delete_user, "ann")
        self.assertEqual(self.broker.store.position, position)
        self.add_user("bob", ["administrator"])
        self.assertRaises(LockOutError, administration.check_delete_users, {"ann", "bob"})
        administration.delete_user("ann")
        self.assertEqual(list(self.broker.users.accounts), ["signer", "bob"])

    def test_protection_from_deletion_outlasts_a_restart_and_an_export(self):
        self.ask("PUT", "/api/vhosts/shop", {"protected_from_deletion": True})
        exported = self.get("/api/definitions")
        self.restart()
        self.ask("DELETE", "/api/vhosts/shop", status=412)
        self.assertRaises(PreconditionFailedError, self.broker.delete_virtual_host, "shop")
        self.ask("DELETE", "/api/vhosts/shop/deletion/protection")
        self.ask("DELETE", "/api/vhosts/shop")
        self.ask("POST", "/api/definitions", exported)
        self.ask("DELETE", "/api/vhosts/shop", status=412)

    def test_a_bulk_delete_may_include_its_sender_but_not_every_administrator(self):
        for name in "ann", "bob":
            self.add_user(name, ["administrator"])
        self.add_user("cy")
        self.ask("POST", "/api/users/bulk-delete", {"users": ["cy", "ann", "bob"]}, user="ann", status=400)
        self.assertEqual([each["name"] for each in self.get("/api/users/without-permissions", user="ann")], ["cy"])
        self.ask("POST", "/api/users/bulk-delete", {"users": ["ann", "cy"]}, user="ann")
        self.assertEqual(list(self.broker.users.accounts), ["bob"])

    def test_definitions_can_be_uploaded_as_a_form(self):
        def upload(field):
            form = f'--b\r\nContent-Disposition: form-data; name="{field}"; filename="file"\r\n\r\n%s\r\n--b--\r\n'
            body = (form % json.dumps({"queues": [{"name": "q"}]}, indent=1)).encode()
            headers = {"Content-Type": 'multipart/form-data; boundary="b"'}
            return self.request("POST", "/api/definitions", body, headers=headers)

        self.assertIn("no field named 'file'", upload("other").reason)
        self.assertEqual(upload("file").json["imported"]["queues"], 1)
