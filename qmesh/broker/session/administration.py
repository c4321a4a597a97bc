"""What a user may do with users, permissions, virtual hosts and policies."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from twisted.internet.defer import Deferred

from qmesh.broker.access import ADMINISTRATOR, Permission, User
from qmesh.broker.broker import Broker
from qmesh.broker.errors import LockOutError
from qmesh.broker.host_settings import HostSettings
from qmesh.broker.policies import Policy, PolicyKind
from qmesh.broker.virtual_host import VirtualHost


class Administration:
    """`Session.administration`. Each operation checks the user's tags and then acts. A refusal is a `BrokerError`."""

    def __init__(self, broker: Broker, user: User) -> None:
        self._broker = broker
        self._user = user

    # Users and permissions

    def users(self) -> list[User]:
        self._user.check_administrator("listing the users")
        return list(self._broker.users.accounts.values())

    def user(self, name: str) -> User:
        self._user.check_administrator("looking at a user")
        return self._broker.users.get(name)

    def put_user(self, name: str, **changes: Any) -> None:
        """The changes are those of `Users.put`."""
        self._user.check_administrator("changing a user")
        old = self._broker.users.accounts.get(name) or User(name)
        is_administrator = ADMINISTRATOR in changes.get("tags", old.tags)
        if not (is_administrator and changes.get("password_hash", old.password_hash)):
            self._check_no_lock_out({name}, is_administrator)
        self._broker.users.put(name, **changes)

    def delete_user(self, name: str) -> None:
        self.check_delete_users({name})
        self._broker.users.delete(name)

    def check_delete_users(self, names: Set[str]) -> None:
        """Raise unless all of them may go, for a caller who then deletes them one by one."""
        self._user.check_administrator("deleting a user")
        self._check_no_lock_out(names)

    def set_user_limits(self, name: str, limits: Mapping[str, int]) -> None:
        self._user.check_administrator("changing a user's limits")
        self._broker.set_user_limits(name, limits)

    def permit(self, name: str, virtual_host: str, permission: Permission) -> None:
        self._user.check_administrator("granting a permission")
        self._broker.virtual_host(virtual_host)
        self._broker.users.permit(name, virtual_host, permission)

    def forbid(self, name: str, virtual_host: str) -> None:
        self._user.check_administrator("revoking a permission")
        self._broker.users.forbid(name, virtual_host)

    def _check_no_lock_out(self, names: Set[str], makes_administrator: bool = False) -> None:
        """Call it before a change after which none of those users is an administrator with a password.

        Any administrator retires guest, and HTTP takes nothing but passwords, so one of them must have one.
        """
        accounts = self._broker.users.accounts
        if makes_administrator or any(accounts[name].is_administrator for name in names if name in accounts):
            others = (user for user in accounts.values() if user.name not in names)
            if not any(user.is_administrator and user.password_hash for user in others):
                raise LockOutError("that would leave no administrator who has a password: give one a password first")

    # Virtual hosts

    def host_settings(self, name: str) -> HostSettings:
        """For a user who is about to change them. A virtual host that doesn't exist yet has the defaults."""
        self._user.check_administrator("changing a vhost")
        host = self._broker.virtual_hosts.get(name)
        return host.settings if host else HostSettings()

    def put_virtual_host(self, name: str, settings: HostSettings) -> VirtualHost:
        self._user.check_administrator("changing a vhost")
        settings.check()
        with self._broker.atomic():
            host = self._broker.add_virtual_host(name)
            if settings != host.settings:
                host.configure(settings)
        return host

    def set_limits(self, virtual_host: str, limits: Mapping[str, int]) -> None:
        self._user.check_administrator("changing a vhost's limits")
        self._broker.virtual_host(virtual_host).set_limits(limits)

    def delete_virtual_host(self, name: str) -> Iterator[None]:
        """Nothing happens until the result is iterated. Each step is short, so a large one holds nobody up."""
        self._user.check_administrator("deleting a vhost")
        yield from self._broker.empty_virtual_host(name)
        self._broker.delete_virtual_host(name)

    # Policies

    def put_policies(self, virtual_host: str, policies: Sequence[Policy]) -> Deferred[None]:
        """Add or replace policies: all of them, or none. It fires once they apply to every queue and exchange."""
        for kind in {policy.kind for policy in policies}:
            self._check_may_change(virtual_host, kind)
        for policy in policies:
            policy.check(self._broker.settings.strict)
        return self._broker.virtual_host(virtual_host).put_policies(policies)

    def delete_policy(self, virtual_host: str, kind: PolicyKind, name: str) -> Deferred[None]:
        self._check_may_change(virtual_host, kind)
        return self._broker.virtual_host(virtual_host).delete_policy(kind, name)

    def _check_may_change(self, virtual_host: str, kind: PolicyKind) -> None:
        if kind is PolicyKind.OPERATOR:
            self._user.check_administrator("changing an operator policy")
        self._user.check_policymaker(virtual_host)
