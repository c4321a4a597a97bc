"""What an operator's tools need to know of topics and groups that only their protocol does."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
from zope.interface import Interface

from qmesh.broker.codecs import NeutralMessage
from qmesh.broker.message import Message

if TYPE_CHECKING:
    from qmesh.broker.topics.partition import Partition
    from qmesh.broker.topics.topic import Topic, TopicSettings


@attrs.frozen(kw_only=True)
class GroupMember:
    client_id: str
    address: str
    language: str
    broadcast: bool
    """It gets every message, and keeps its own offsets."""
    subscriptions: Mapping[str, str]
    """Its filter, by topic."""
    standing_by: str | None
    """Why it gets no messages for now."""


class ITopicFront(Interface):
    """Called on the core's loop unless noted. Refusals are `BrokerError`s."""

    def declare(name: str, settings: TopicSettings) -> None:
        """Make or change a topic, keeping the protocol's own settings."""

    def compose(topic: Topic, body: bytes, tag: str, keys: Sequence[str], properties: Mapping[str, str]) -> Message:
        """A message as a producer would send it."""

    def groups() -> Collection[str]: ...

    def members(group: str) -> list[GroupMember]: ...

    def subscribers(topic: str) -> Iterable[str]:
        """The groups whose members share a topic's partitions now, whether or not they have stored an offset."""

    def reset(group: str, offsets: Mapping[Partition, int]) -> dict[Partition, int | None]:
        """Move a group's offsets, and its running members with them. Returns where they were."""

    def retrying_group(topic: str) -> str | None:
        """The group whose retries a topic holds. On any thread."""

    def failed_group(topic: str) -> str | None:
        """The group whose dead letters a topic holds. On any thread."""

    def attempts(message: Message) -> int:
        """How often a group has failed it. On any thread."""

    def revive(group: str, letter: Message) -> None:
        """Store a dead letter where only that group gets it, with a full set of retries."""

    def keys_of(message: NeutralMessage) -> Iterable[str]:
        """The keys that its producer gave it, and the offset id of the message that it is a retry of. On any thread."""

    def position_of(offset_id: str) -> int | None:
        """None if the text is no such id."""
