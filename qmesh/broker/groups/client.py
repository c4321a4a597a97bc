"""A protocol's connection, as groups see it."""

from typing import Protocol

from qmesh.broker.access import User
from qmesh.broker.messages.message import Message
from qmesh.broker.topics.half_messages import HalfMessage


class GroupClient(Protocol):
    """Compared by identity. Its protocol calls `Members.disconnect` when it has gone."""

    user: User
    client_id: str
    address: str
    language: str
    version: int

    @property
    def is_reading(self) -> bool:
        """Whether it takes what it is sent. The broker tells and asks nothing of one that doesn't."""

    def members_changed(self, group: str) -> None:
        """Tell the client to divide the group's partitions anew."""

    def check_transaction(self, half: HalfMessage, message: Message) -> None:
        """Ask the client for its verdict on an open transaction."""
