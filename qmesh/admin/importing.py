"""Taking in a RabbitMQ definitions file.

The whole file is checked for its shape before anything changes. Then each row is applied or reported by itself, so
importing again after a crash or a correction is safe. A permission that would allow more here than it did there is
left out, since `rabbitmqadmin` shows nobody the report.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, Literal

import msgspec
from msgspec import Struct

from qmesh.admin.declarations import (
    BindingDeclaration,
    ExchangeDeclaration,
    LockOutError,
    PermissionDeclaration,
    QueueDeclaration,
    Table,
    UserDeclaration,
)
from qmesh.admin.node import Node
from qmesh.broker import ADMINISTRATOR, BrokerError, PreconditionFailedError, Session, User
from qmesh.broker.access.checkers import GUEST

NO_POLICIES = "qmesh has no policies: give each queue or exchange the matching x- arguments when it is declared"
_NO_LIMITS = "qmesh has no limits for one user or vhost: use connections_max, channels_max and queues_max"
_BUILT_IN_GUEST = "guest is built in, with every right until an administrator exists: add a user of another name"
_NO_KEY_LIMITS = "qmesh doesn't limit routing keys: give this user permissions that are safe with any key"
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_SLICE_ROWS = 50


class _Queue(QueueDeclaration, kw_only=True):
    name: str
    vhost: str | None = None


class _Exchange(ExchangeDeclaration, kw_only=True):
    name: str
    vhost: str | None = None


class _Binding(BindingDeclaration, kw_only=True):
    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]
    vhost: str | None = None


class _Permission(PermissionDeclaration, kw_only=True):
    user: str
    vhost: str


class _User(UserDeclaration, kw_only=True):
    name: str
    limits: Table = None


class _VirtualHost(Struct):
    name: str
    default_queue_type: str | None = None
    description: str | None = None
    tags: Any = None
    metadata: Table = None
    limits: Any = None


class _Foreign(Struct):
    """Only enough to name it. Its value may hold a password, as a shovel's URI does."""

    name: str = ""
    vhost: str | None = None
    component: str = ""


class _TopicPermission(Struct):
    user: str = ""
    vhost: str | None = None
    write: str = ""
    read: str = ""

    @property
    def is_limit(self) -> bool:
        return not self.write == self.read == ".*"


class Definitions(Struct):
    vhosts: list[_VirtualHost] = []
    users: list[_User] = []
    permissions: list[_Permission] = []
    exchanges: list[_Exchange] = []
    queues: list[_Queue] = []
    bindings: list[_Binding] = []
    policies: list[_Foreign] = []
    parameters: list[_Foreign] = []
    global_parameters: list[_Foreign] = []
    topic_permissions: list[_TopicPermission] = []


class Remark(Struct):
    kind: str
    name: str
    vhost: str | None
    reason: str


class Report(Struct):
    imported: dict[str, int]
    not_imported: list[Remark] = []
    warnings: list[Remark] = []
    """About what was imported, but not quite as it was."""


class Import:
    """With a `vhost`, all queues, exchanges and bindings go there, and nothing outside it is touched."""

    def __init__(self, node: Node, user: User, vhost: str | None) -> None:
        self._user = copy(user)  # with the rights that it has now, since the file may retire guest half-way
        self._node = node
        self._broker = node.broker
        self._vhost = vhost
        kinds = ("vhosts", "users", "permissions", "exchanges", "queues", "bindings")
        self.report = Report(dict.fromkeys(kinds, 0))
        self._limited: set[tuple[str, str | None]] = set()
        self._users_left_out: set[str] = set()

    async def run(self, file: Definitions, unknown_sections: list[str]) -> Report:
        had_administrator = self._broker.users.has_administrator
        self._limited = {(row.user, row.vhost) for row in file.topic_permissions if row.is_limit}
        self._users_left_out = {row.name for row in file.users}
        # Administrators first, so that another may then lose the tag, or have it without a password.
        users = sorted(
            file.users, key=lambda user: ADMINISTRATOR not in user.tag_list or not (user.password_hash or user.password)
        )
        rows = [*file.vhosts, *users, *file.permissions, *file.exchanges, *file.queues, *file.bindings]
        async for some in self._node.slices(rows, _SLICE_ROWS):
            self._node.check_disk()
            for row in some:
                await self._add(row)
                self._node.check_open()
        if self._broker.users.has_administrator and not had_administrator:
            self._warn("user", GUEST, "an administrator exists now, so guest no longer manages this broker")
        self.report.not_imported += _foreign(file)
        for section in unknown_sections:
            self.report.not_imported.append(
                Remark("section", section, None, "qmesh doesn't know this part of the file")
            )
        return self.report

    async def _add(self, row: Struct) -> None:
        match row:
            case _VirtualHost():
                with self._attempt("vhost", row.name, None):
                    self._add_virtual_host(row)
            case _User():
                with self._attempt("user", row.name, None):
                    await self._add_user(row)
            case _Permission():
                with self._attempt("permission", row.user, row.vhost):
                    self._add_permission(row)
            case _Exchange() | _Queue():
                with self._attempt("queue" if isinstance(row, _Queue) else "exchange", row.name, self._home(row)):
                    row.apply(self._session(row), row.name)
            case _Binding():
                with self._attempt(
                    "binding", f"{row.source} -> {row.destination} ({row.routing_key})", self._home(row)
                ):
                    row.apply(self._session(row), row.source, row.destination_type, row.destination)

    def _add_virtual_host(self, row: _VirtualHost) -> None:
        self._check_broker_wide()
        self._broker.add_virtual_host(row.name)
        details = msgspec.structs.asdict(row) | dict(row.metadata or {})
        if details["default_queue_type"] not in (None, "undefined", "classic"):
            self._warn("vhost", row.name, "qmesh has no default queue type: give x-queue-type where it matters")
        if details["description"] or details["tags"]:
            self._warn("vhost", row.name, "qmesh keeps no description or tags for a vhost")
        if row.limits:
            self._warn("vhost", row.name, _NO_LIMITS)

    async def _add_user(self, row: _User) -> None:
        self._check_broker_wide(row.name)
        users = self._broker.users
        try:
            await row.apply(self._node, row.name)
        except LockOutError:
            if row.name in users.accounts:
                raise
            tags = [tag for tag in row.tag_list if tag != ADMINISTRATOR]
            await msgspec.structs.replace(row, tags=tags).apply(self._node, row.name)
            self._warn("user", row.name, "it is no administrator, or nobody could log in: set the tag again")
        self._users_left_out.discard(row.name)
        if users.get(row.name).is_administrator:
            self._warn("user", row.name, "an administrator has every right in every vhost, whatever its permissions")
        if users.get(row.name).password_hash is None:
            self._warn("user", row.name, "it has no password: set one with `qmesh user`")
        if row.limits:
            self._warn("user", row.name, _NO_LIMITS)

    def _add_permission(self, row: _Permission) -> None:
        self._check_broker_wide(row.user)
        if row.user in self._users_left_out:  # One of that name may exist here, and be someone else.
            raise PreconditionFailedError("its user was left out: mend that, and import again")
        if (row.user, row.vhost) in self._limited:
            raise PreconditionFailedError(f"a topic permission narrowed it, and {_NO_KEY_LIMITS}")
        if any(map(_POSIX_CLASS.search, (row.configure, row.write, row.read))):
            raise PreconditionFailedError("Python reads a class such as [:digit:] otherwise: write a range such as 0-9")
        row.apply(self._broker, row.vhost, row.user)

    def _check_broker_wide(self, user: str = "") -> None:
        if self._vhost is not None:
            raise PreconditionFailedError("it isn't part of one vhost: import the file without naming a vhost")
        if user == GUEST:
            raise PreconditionFailedError(_BUILT_IN_GUEST)

    def _home(self, row: _Queue | _Exchange | _Binding) -> str:
        """A file that was exported from one vhost doesn't name it."""
        return self._vhost or row.vhost or "/"

    def _session(self, row: _Queue | _Exchange | _Binding) -> Session:
        return Session(self._broker, self._user, self._home(row))

    @contextmanager
    def _attempt(self, kind: str, name: str, vhost: str | None) -> Iterator[None]:
        try:
            yield
        except BrokerError as error:
            self.report.not_imported.append(Remark(kind, name, vhost, str(error)))
        else:
            self.report.imported[kind + "s"] += 1

    def _warn(self, kind: str, name: str, reason: str) -> None:
        self.report.warnings.append(Remark(kind, name, None, reason))


def _foreign(file: Definitions) -> Iterator[Remark]:
    for row in file.policies:
        yield Remark("policy", row.name, row.vhost, NO_POLICIES)
    for row in file.parameters:
        reasons = {"operator_policy": NO_POLICIES, "vhost-limits": _NO_LIMITS}
        reason = reasons.get(row.component, f"qmesh has no {row.component or 'plugins'}: do that job in a client")
        yield Remark("parameter", row.name, row.vhost, reason)
    for row in file.global_parameters:
        yield Remark("global parameter", row.name, None, "qmesh has none: a cluster's name is the setting `cluster`")
    for permission in file.topic_permissions:
        if permission.is_limit:
            yield Remark("topic permission", permission.user, permission.vhost, _NO_KEY_LIMITS)
