"""The test kit's `ReplicaSetMember`, whose clock, coordinator and network the test controls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import attrs
from twisted.internet.defer import Deferred, fail
from zope.interface import implementer

from qmesh.broker import IDisk
from qmesh.broker.store import Workers
from qmesh.replication.interfaces import CoordinatorError, IConnector, ICoordinator, ILink, ILinkHandler
from qmesh.replication.link import Links
from qmesh.replication.memory_coordinator import MemoryCoordinator
from qmesh.replication.messages import Message
from qmesh.replication.settings import ReplicationSettings
from qmesh.replication.status import ClusterStatus
from qmesh.service import BrokerOptions
from qmesh.service.member import ReplicaSetMember

_PARTITION = "the test has made a partition"
_POLL_SECONDS = 0.08


class ClusterEnvironment:
    """What the members of a test cluster share."""

    def __init__(self) -> None:
        self.now = 0.0
        self.coordinator = MemoryCoordinator(lambda: self.now)
        self.isolated: set[str | None] = set()
        """Replication addresses."""
        self.members: list[ControlledMember] = []
        self.failures: list[Exception] = []


@implementer(IConnector)
class ControlledMember(ReplicaSetMember):
    def __init__(self, options: BrokerOptions, disk: IDisk, environment: ClusterEnvironment) -> None:
        super().__init__(options, disk=disk, on_failure=environment.failures.append)
        self._environment = environment
        self._following: tuple[str, ILink, ILinkHandler] | None = None
        environment.members.append(self)

    @property
    def is_isolated(self) -> bool:
        return self.options.replication in self._environment.isolated

    @property
    def is_listening(self) -> bool:
        return self.host.is_listening

    @property
    def is_settled(self) -> bool:
        """Whether every follower in sync has its link and has caught up."""
        status = self.status()
        return all(each.lag_bytes == 0 for each in status.members if each.in_sync)

    def status(self) -> ClusterStatus:
        return self.loop.submit(self.node.status).result()

    def replace_disk(self, disk: IDisk) -> None:
        self._disk = disk

    def isolate(self) -> None:
        self._environment.isolated.add(self.options.replication)
        for member in self._environment.members:
            if member.running:
                member.loop.submit(member._cut_link).result()

    def kill(self) -> None:
        """Cut off first, so that it can neither hand over nor give up its lease."""
        if self.running:
            self.isolate()
            self.loop.submit(self.node.resign, "the test has killed it").result()
            self.stop()
        self._environment.isolated.discard(self.options.replication)

    def connect(self, address: str, handler: ILinkHandler) -> ILink:
        link = _NoLink() if self._is_cut_off_from(address) else self._links.connect(address, handler)
        self._following = (address, link, handler)
        self.loop.execute(self._cut_link)
        return link

    def _cut_link(self) -> None:
        if self._following is not None and self._is_cut_off_from(self._following[0]):
            (_, link, handler), self._following = self._following, None
            link.close()
            handler.link_closed(_PARTITION)

    def _is_cut_off_from(self, address: str) -> bool:
        return self.is_isolated or address in self._environment.isolated

    def _replication_settings(self) -> ReplicationSettings:
        return attrs.evolve(super()._replication_settings(), poll_seconds=_POLL_SECONDS)

    def _clock(self) -> Callable[[], float]:
        return lambda: self._environment.now

    def _connector(self, links: Links) -> IConnector:
        self._links = links
        return self

    def _coordinator(self, workers: Workers) -> ICoordinator:
        return cast(ICoordinator, _Reachable(self._environment.coordinator, lambda: self.is_isolated))


@attrs.frozen
class _Reachable:
    """A coordinator, unless the member is cut off."""

    _coordinator: ICoordinator
    _is_isolated: Callable[[], bool]

    def __getattr__(self, name: str) -> Callable[..., Deferred[Any]]:
        method = getattr(self._coordinator, name)
        return lambda *args: fail(CoordinatorError(_PARTITION)) if self._is_isolated() else method(*args)


@implementer(ILink)
class _NoLink:
    def send(self, message: Message) -> None:
        pass

    def close(self) -> None:
        pass
