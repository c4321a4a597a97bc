"""Keeps offsets and positions from being used twice when a store has lost its newest part, as a restored one has.

Clients still hold numbers from that part, and nobody knows how far it went. The wall clock gives numbers beyond it,
even if the same backup is restored twice, since no partition takes a message every microsecond.
"""

from qmesh.broker.store.state import StoreState
from qmesh.broker.store.tables import Table, Tables

OFFSET_FLOOR = Table("offset floor", tuple[str], int)
FLOOR_KEY = ("partitions",)
_OFFSETS_SKIPPED = 1 << 32  # for a clock that is behind the offsets
_POSITIONS_SKIPPED = 1 << 42
_HASH_FACTOR = 0x9E3779B97F4A7C15


def raise_offset_floor(state: StoreState, tables: Tables, now_seconds: float) -> int:
    """Set and return the offset from which all partitions go on: see `Store.skip_to_floor`."""
    floors, now_us = tables[OFFSET_FLOOR], int(now_seconds * 1e6)
    highest = max([floors.get(FLOOR_KEY, 0), *(stream.next_offset for stream in state.streams.values())])
    floor = floors[FLOOR_KEY] = now_us if now_us > highest else highest + _OFFSETS_SKIPPED
    return floor


def skip_positions(position: int, now_seconds: float) -> int:
    """Where a restored log goes on. Positions are message ids, so they must differ from those of other restores.

    The time is hashed for that, which puts two restores far apart even if they are made within a second.
    """
    return position + _POSITIONS_SKIPPED + int(now_seconds * 1e6) * _HASH_FACTOR % _POSITIONS_SKIPPED
