"""The two steps by which an operator leaves a replica set behind when too many of its members are lost."""

from qmesh.broker.store import IDisk, StoreError
from qmesh.broker.store.log_end import END_NAME
from qmesh.broker.store.replicas import MEMBER_NAME
from qmesh.replication.cluster_state import LEADER_KEY, STATE_KEY, ClusterView
from qmesh.replication.etcd import EtcdClient, EtcdSettings
from qmesh.replication.interfaces import CoordinatorError
from qmesh.replication.member_file import read_member_file


def detach(disk: IDisk) -> None:
    """Make a stopped member's folder that of a single broker.

    It may lack the newest records, so it then counts as a restore: it gets a new identity, and offsets jump ahead.
    """
    disk.lock()
    try:
        if MEMBER_NAME not in disk.names("log"):
            raise StoreError(f"{disk.path('log')} is not part of a replica set, so there is nothing to do")
        if not read_member_file(disk).is_whole:
            raise StoreError(
                f"{disk.path('log')} was still catching up, or is damaged, so it may lack messages from any time: "
                "use another member's folder or a backup, or else delete log/member and run `qmesh repair`"
            )
        for name in (END_NAME, MEMBER_NAME):
            disk.delete(name)
            disk.sync_folder("log")
    finally:
        disk.unlock()


def reset(settings: EtcdSettings) -> bool:
    """Have etcd forget the set, so that a detached folder can found it anew. Returns whether there was one."""
    etcd = EtcdClient(settings)
    view = ClusterView.decode(etcd.range())
    if view.members or view.leader:
        raise CoordinatorError(f"these members are running: {', '.join(sorted(view.members))}. Stop them first")
    if not etcd.transact(view.revisions(STATE_KEY, LEADER_KEY), {STATE_KEY: None}):
        raise CoordinatorError("a member has just started: stop it first")
    return view.state is not None
