"""Which rights each operation on a virtual host needs, whatever protocol asks for it. The table is RabbitMQ's.

Looking needs only access to the virtual host: a passive declaration, or a query of a definition or a count. So does
settling a message that was delivered.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from qmesh.broker.access.permissions import Right
from qmesh.broker.access.user import IMPERSONATOR, User
from qmesh.broker.errors import ImpersonationError

GENERATED_QUEUE = "amq.gen-" + "x" * 22
"""Stands for the name that the broker is about to choose."""


class Access(msgspec.Struct, frozen=True):
    """One user in one virtual host. Each check raises `AccessRefusedError`, as does making one for an outsider.

    Check before looking a name up, so that the refusal is the same whether or not it exists.
    """

    user: User
    virtual_host: str

    def __post_init__(self) -> None:
        self.user.check_virtual_host(self.virtual_host)

    def check_declare_exchange(self, name: str, arguments: Mapping[str, Any]) -> None:
        self._check_declare(name, arguments.get("alternate-exchange"))

    def check_declare_queue(self, name: str, arguments: Mapping[str, Any]) -> None:
        self._check_declare(name or GENERATED_QUEUE, arguments.get("x-dead-letter-exchange"))

    def check_delete(self, name: str) -> None:
        """Check the right to delete an exchange or a queue."""
        self._check(Right.CONFIGURE, name)

    def check_bind(self, source: str, destination: str) -> None:
        """Check the rights to bind or unbind. The destination is a queue or an exchange."""
        self._check(Right.WRITE, destination)
        self._check(Right.READ, source)

    def check_publish(self, exchange: str) -> None:
        self._check(Right.WRITE, exchange)

    def check_consume(self, queue: str) -> None:
        """Check the right to consume from a queue, or to get, browse or purge its messages."""
        self._check(Right.READ, queue)

    def check_user_id(self, user_id: str) -> None:
        """Raises `ImpersonationError` unless a message may name that user as its sender."""
        if user_id != self.user.name and IMPERSONATOR not in self.user.tags:
            raise ImpersonationError(
                f"user_id property set to {user_id[:40]!r} but authenticated user was {self.user.name!r}: leave it out"
            )

    def _check_declare(self, name: str, overflow_exchange: object) -> None:
        self._check(Right.CONFIGURE, name)
        if isinstance(overflow_exchange, str):  # messages will flow there, as along a binding
            self.check_bind(name, overflow_exchange)

    def _check(self, right: Right, name: str) -> None:
        self.user.check(right, self.virtual_host, name)
