"""What an administrator sets on a virtual host: its metadata, its default queue type and its limits."""

from msgspec import field

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.queues.arguments import CHECKS
from qmesh.broker.runtime.quotas import check_limits
from qmesh.broker.store import Table, TableRow

_METADATA_CHARACTERS_MAX = 4096


class HostSettings(TableRow):
    description: str = ""
    tags: list[str] = field(default_factory=list)
    default_queue_type: str = "classic"
    """For the queues that name no type and are named, durable, and neither exclusive nor auto-delete."""
    limits: dict[str, int] = field(default_factory=dict)
    """A negative one is no limit."""
    protected_from_deletion: bool = False

    def deletion_refusal(self, name: str) -> str | None:
        """The refusal to give if the virtual host is protected from deletion, or None."""
        cure = "lift that with `qmesh vhost set --no-protect`"
        return f"vhost {name!r} is protected from deletion: {cure}" if self.protected_from_deletion else None

    def check(self) -> None:
        if len(self.description) + len(",".join(self.tags)) > _METADATA_CHARACTERS_MAX:
            raise PreconditionFailedError(
                f"a vhost's description and tags may take {_METADATA_CHARACTERS_MAX} characters: shorten them"
            )
        if not (check := CHECKS["queue-type"]).passes(self.default_queue_type):
            raise PreconditionFailedError(f"default_queue_type is {self.default_queue_type!r}: use {check.expected}")
        check_limits("vhost", self.limits)


HOST_SETTINGS = Table("virtual host settings", tuple[str], HostSettings)
