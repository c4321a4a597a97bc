"""The log of administrative actions, whichever way they came."""

from typing import Any

from qmesh.broker.access.user import AUDIT_LOG, User
from qmesh.net import Address
from qmesh.net.forwarding import FORWARDED_FOR

_ACTION_CHARACTERS_MAX = 1000


def log_action(
    user: User, peer: Address, protocol: str, action: str, refusal: str | None = None, has_failed: bool = False
) -> None:
    """`action` must hold no secret. Refusals are throttled, since a user with no rights can cause them at will."""
    address = peer.authority if peer.port else str(peer)
    if claim := peer.options.get(FORWARDED_FOR):
        address += f" (forwarded for {claim!r})"
    fields: dict[str, Any] = {
        "user": user.name,
        "address": address,
        "protocol": protocol,
        "action": action[:_ACTION_CHARACTERS_MAX],
    }
    if has_failed:
        AUDIT_LOG.error("User {user!r} at {address} over {protocol} began {action!r}, which failed partway", **fields)
    elif refusal is None:
        AUDIT_LOG.info("User {user!r} at {address} over {protocol} did {action!r}", **fields)
    else:
        format = "User {user!r} at {address} over {protocol} was refused {action!r}: {reason!r}"
        user.log_refusal(format, reason=refusal[:_ACTION_CHARACTERS_MAX], **fields)
