"""Compares a follower's folder with the leader's store, before the leader changes anything in it."""

from qmesh.broker.store.replicas import ReplicatedStore
from qmesh.replication.messages import Hello


def holds_another_store(hello: Hello, set_id: int, store: ReplicatedStore) -> bool:
    if store_id := hello.manifest.store_id:
        return store_id != store.id
    return bool(hello.manifest.files) and hello.set_id != set_id  # packed segments and format 1 name no store


def has_what_we_lack(hello: Hello, store: ReplicatedStore, position: int) -> bool:
    """Whether the follower has committed records that the store lacks, as one that was rolled back would."""
    epoch, committed = hello.manifest.committed
    starts = {each: start for (each,), start in store.epochs.items()}
    end = min([start for each, start in starts.items() if each > epoch], default=position)
    return committed > end or (epoch not in starts and epoch > min(starts))
