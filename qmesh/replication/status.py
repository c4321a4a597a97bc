"""What a node says about itself and its replica set, for operators."""

from enum import StrEnum

import msgspec

from qmesh.replication.cluster_state import ClusterView
from qmesh.replication.leader import Leader


class Role(StrEnum):
    LEADER = "leader"
    CANDIDATE = "candidate"
    """Elected, and not yet serving."""
    FOLLOWER = "follower"
    DOWN = "down"


class MemberStatus(msgspec.Struct):
    node: str
    role: Role
    in_sync: bool
    lag_bytes: int | None
    """Only the leader knows it for every member."""
    version: str
    endpoints: dict[str, str]


class ClusterStatus(msgspec.Struct):
    node: str
    role: Role
    leader: str | None
    epoch: int
    copies_min: int
    members: list[MemberStatus]
    problems: list[str]


def describe_members(view: ClusterView, leader: Leader | None) -> list[MemberStatus]:
    state = leader.state if leader else view.state
    in_sync = state.in_sync if state else {}
    lags = {each.hello.node: leader.lag_bytes(each) for each in leader.replicas.values()} if leader else {}
    leading = in_sync[leader.state.leader_id] if leader else view.leader.node if view.leader else None
    members = []
    for node in sorted({*view.members, *lags, *(state.nodes if state else ())}):
        member = view.members.get(node)
        members.append(
            MemberStatus(
                node,
                Role.LEADER if node == leading else Role.FOLLOWER if member or node in lags else Role.DOWN,
                member.folder_id in in_sync if member else node in in_sync.values(),
                0 if node == leading else lags.get(node),
                member.version if member else "",
                member.endpoints if member else {},
            )
        )
    return members
