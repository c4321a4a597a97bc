"""What a `Node` needs of the world: a coordinator, links to its peers, and a broker to run while it leads.

Every call is made on the node's loop, and so is every callback.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from twisted.internet.defer import Deferred
from zope.interface import Interface

if TYPE_CHECKING:
    from qmesh.broker.settings import ReloadReport
    from qmesh.broker.store import Replicas
    from qmesh.replication.messages import Message


class CoordinatorError(Exception):
    """The coordinator gave no answer, or refused us. A change that fails this way may still take effect later."""


class KeyValue(NamedTuple):
    value: bytes
    revision: int = 0
    """When the key was last put: etcd's `mod_revision`. A put ignores it."""
    lease: int = 0
    """The lease with which the key goes, or 0."""


class ICoordinator(Interface):
    """The part of etcd's API that replication uses, within one replica set's prefix. It is linearizable.

    Each Deferred fires within a few seconds, if need be with a `CoordinatorError` that names the cause and the cure.
    """

    def range() -> Deferred[dict[str, KeyValue]]:
        """Every key, without the prefix."""

    def transact(expected: Mapping[str, int], changes: Mapping[str, KeyValue | None]) -> Deferred[bool]:
        """If each expected key has that revision, or for 0 is absent, put or delete all the changes, and give True.

        A put with a lease that has expired changes nothing, and gives False.
        """

    def grant(ttl_seconds: int) -> Deferred[int]:
        """A new lease, which lasts at least that long after each renewal."""

    def renew(lease: int) -> Deferred[bool]:
        """False if the lease has expired."""

    def revoke(lease: int) -> Deferred[None]:
        """End a lease, and delete its keys. One that has expired is no error."""


class ILink(Interface):
    """An authenticated, ordered connection between two members."""

    def send(message: Message) -> None:
        """Messages wait while the link connects, and are dropped once it has closed."""

    def close() -> None:
        """Try to send what is waiting, and close. The handler hears nothing more, not even `link_closed`."""


class ILinkHandler(Interface):
    def message_received(message: Message) -> None: ...

    def link_closed(reason: str) -> None:
        """The peer closed the link, or it failed, or could not be made. Never called from within a link's method."""


class IConnector(Interface):
    def connect(address: str, handler: ILinkHandler) -> ILink:
        """Start a link to a member's replication address, where it arrives at `Node.accept`."""


class IBrokerHost(Interface):
    """Runs the broker on the node's data folder for one epoch."""

    def open(replicas: Replicas) -> Deferred[None]:
        """Recover the folder, off the loop, into a broker whose store uses `replicas`. Accept no client yet.

        It fails with the `StoreError` or `OSError`, and then leaves nothing open.
        """

    def serve() -> None:
        """Accept clients. Send them nothing while `Node.is_serving` is false."""

    def reload() -> Deferred[ReloadReport]:
        """Have this member read its settings again, in either role."""

    def close() -> Deferred[None]:
        """Drop the clients and close the broker. Fires once the folder is unlocked. The store may have been failed."""
