"""The two ids of a message: the one its producer makes up, and the one that says where it is stored."""

import itertools
import os

from qmesh.protocols.rocketmq.wire.errors import Malformed, quoted
from qmesh.protocols.rocketmq.wire.records import Host, pack_host, unpack_host


def encode_offset_id(store_host: Host, position: int) -> str:
    return (pack_host(store_host) + position.to_bytes(8)).hex().upper()


def decode_offset_id(offset_id: str) -> tuple[Host, int]:
    """The store host and the position."""
    try:
        data = bytes.fromhex(offset_id)
        return unpack_host(data[:-8]), int.from_bytes(data[-8:])
    except ValueError:
        raise Malformed(f"{quoted(offset_id)} is no offset message id, which has 32 or 56 hex digits") from None


class _UniqueKeys:
    """Makes ids in Java's layout: 10 bytes name the process, 4 hold the ms since the month began, and 2 count.

    Java names a process by address and pid, which containers share; random bytes differ everywhere. `mqadmin` searches
    from the time in the id onwards, so zero there finds the message all month, and the count can spill into it.
    """

    def __init__(self) -> None:
        self._restart()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _restart(self) -> None:
        self._prefix = os.urandom(10).hex().upper()
        self._count = itertools.count()

    def next(self) -> str:
        return f"{self._prefix}{next(self._count):012X}"


new_unique_key = _UniqueKeys().next
