"""What a replica set keeps in etcd, as JSON under its own prefix.

state         the epoch and the in-sync set, changed only by compare-and-swap
leader        the leader's `Member`, under its lease
members/NAME  each running member, under its lease
"""

from collections.abc import Mapping

import attrs
import msgspec

from qmesh.replication.interfaces import CoordinatorError, KeyValue

STATE_KEY = "state"
LEADER_KEY = "leader"
MEMBERS_PREFIX = "members/"

InSync = dict[int, str]
"""Node names by folder id. The id is what counts, since a node that has lost its disk keeps its name."""


class Member(msgspec.Struct, frozen=True):
    node: str
    address: str
    """Where its peers reach it."""
    endpoints: dict[str, str] = {}
    """Where clients reach its listeners while it leads, by the listener's name."""
    version: str = ""
    folder_id: int = 0
    has_data: bool = False


class State(msgspec.Struct, frozen=True):
    set_id: int
    """Drawn when the set is formed, to tell it from another of the same name."""
    epoch: int
    """Rises with each election."""
    generation: int
    """Rises with each change of `in_sync`. Members store it, and so notice when etcd has gone back."""
    leader_id: int
    """The folder that was elected in this epoch."""
    in_sync: InSync
    """The members that have all that was acknowledged. Only they may lead."""
    nodes: list[str]
    """Every node that has been in sync, and has not been removed."""


@attrs.frozen
class ClusterView:
    """The keys at one moment."""

    keys: Mapping[str, KeyValue] = attrs.Factory(dict)
    state: State | None = None
    leader: Member | None = None
    members: Mapping[str, Member] = attrs.Factory(dict)

    @classmethod
    def decode(cls, keys: Mapping[str, KeyValue]) -> "ClusterView":
        try:
            state = _decode_state(keys[STATE_KEY].value) if STATE_KEY in keys else None
            leader = _decode_member(keys[LEADER_KEY].value) if LEADER_KEY in keys else None
            members = [_decode_member(each.value) for key, each in keys.items() if key.startswith(MEMBERS_PREFIX)]
        except msgspec.DecodeError as error:
            raise CoordinatorError(
                f"etcd holds something else under this set's prefix ({error}): choose another --cluster or --name"
            ) from None
        return cls(keys, state, leader, {member.node: member for member in members})

    def revisions(self, *keys: str) -> dict[str, int]:
        """What a transaction must expect, so that it fails if one of these keys has changed since."""
        return {key: self.keys[key].revision if key in self.keys else 0 for key in keys}

    def lease_of(self, key: str) -> int | None:
        return self.keys[key].lease if key in self.keys else None


def to_put(value: Member | State, lease: int = 0) -> KeyValue:
    return KeyValue(msgspec.json.encode(value), lease=lease)


_decode_state = msgspec.json.Decoder(State).decode
_decode_member = msgspec.json.Decoder(Member).decode
