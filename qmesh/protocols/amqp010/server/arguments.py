"""Qpid's arguments for a queue, in the core's terms."""

from typing import Any

from qmesh.broker import PreconditionFailedError
from qmesh.protocols.amqp010.server.errors import not_implemented

ALTERNATE = "alternate-exchange"

# Each is the core's name, and what to add: Qpid counts levels and deliveries where the core has a top and returns.
_NUMBERS = {
    "qpid.max_count": ("x-max-length", 0),
    "qpid.max_size": ("x-max-length-bytes", 0),
    "qpid.priorities": ("x-max-priority", -1),
    "x-qpid-priorities": ("x-max-priority", -1),
    "x-qpid-maximum-delivery-count": ("x-delivery-limit", -1),
}
_POLICY = "qpid.policy_type"
_OVERFLOWS = {"reject": "reject-publish", "ring": "drop-head"}


def queue_arguments(arguments: dict[str, Any], alternate_exchange: str | None) -> dict[str, Any]:
    """Qpid's names stay beside the core's, for clients that assert them."""
    table = dict(arguments)
    if table.get("no-local") is False:
        del table["no-local"]
    for name, value in arguments.items():
        if name in _NUMBERS:
            if type(value) is not int or value < 0:
                raise PreconditionFailedError(f"{name} must be a whole number from 0 up, not {value!r}")
            if value:  # to Qpid, 0 means no limit
                table[_NUMBERS[name][0]] = value + _NUMBERS[name][1]
        elif name != _POLICY and name.startswith(("qpid.", "x-qpid-")):
            raise not_implemented(f"the queue argument {name!r}", "leave it out")
    if _POLICY in arguments or arguments.get("qpid.max_count") or arguments.get("qpid.max_size"):
        policy = str(arguments.get(_POLICY, "reject")).lower()
        if policy not in _OVERFLOWS:
            raise not_implemented(f"the {_POLICY} {policy!r}", "use reject or ring")
        table["x-overflow"] = _OVERFLOWS[policy]
    if alternate_exchange:
        table[ALTERNATE] = table["x-dead-letter-exchange"] = alternate_exchange
    return table
