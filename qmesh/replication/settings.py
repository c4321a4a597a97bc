"""A replica set's settings."""

import attrs

CLOCK_MARGIN = 0.9
"""A leader counts on this share of a lease, in case its clock runs slower than another's."""


@attrs.frozen(kw_only=True)
class ReplicationSettings:
    copies_min: int = 2
    """The synced copies, the leader's included, without which nothing is acknowledged."""
    lease_seconds: int = 2
    """How long a silent leader keeps its place, and how long a slow follower may hold up the others."""
    poll_seconds: float = 0.4
    """How often a member renews its lease and reads etcd. Without a leader it does so four times as often."""
    link_timeout_seconds: float = 10.0
    disk_timeout_seconds: float = 10.0
    """A leader whose disk takes longer than this for one write resigns."""
    piece_bytes: int = 1 << 20
    """How much of a file is copied or scrubbed at a time."""
    scrub_bytes_per_second: int = 2 << 20
    segment_bytes: int = 32 << 20
    """As in the broker's settings."""
    reserve_bytes: int = 512 << 20
    """As in the broker's settings."""
