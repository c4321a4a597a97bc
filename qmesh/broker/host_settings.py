"""What an administrator sets on a virtual host: its metadata, its default queue type and its limits."""

from msgspec import field

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.queues.arguments import CHECKS, number
from qmesh.broker.store import Table, TableRow

LIMITS = ("max-connections", "max-queues")
_METADATA_CHARACTERS_MAX = 4096


class HostSettings(TableRow):
    description: str = ""
    tags: list[str] = field(default_factory=list)
    default_queue_type: str = "classic"
    """For the queues that name no type and are named, durable, and neither exclusive nor auto-delete."""
    limits: dict[str, int] = field(default_factory=dict)
    """By the names in `LIMITS`. A negative one is no limit."""

    def check(self) -> None:
        if len(self.description) + len(",".join(self.tags)) > _METADATA_CHARACTERS_MAX:
            raise PreconditionFailedError(
                f"a vhost's description and tags may take {_METADATA_CHARACTERS_MAX} characters: shorten them"
            )
        if not (check := CHECKS["queue-type"]).passes(self.default_queue_type):
            raise PreconditionFailedError(f"default_queue_type is {self.default_queue_type!r}: use {check.expected}")
        for name, value in self.limits.items():
            if name not in LIMITS:
                raise PreconditionFailedError(f"a vhost has no limit {name!r}: use {' or '.join(LIMITS)}")
            if not number(-(2**63)).passes(value):
                raise PreconditionFailedError(f"invalid {name}: expected a whole number, or -1 for no limit")


HOST_SETTINGS = Table("virtual host settings", tuple[str], HostSettings)
