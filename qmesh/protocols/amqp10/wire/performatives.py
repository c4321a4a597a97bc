"""What frames say: the performatives (2.7), SASL (5.3.3), termini (3.5) and delivery states (3.4).

Trailing fields that qmesh neither reads nor writes are left out, and ignored on input.
"""

from qmesh.protocols.amqp.confidential import Confidential
from qmesh.protocols.amqp10.wire.composites import (
    Anything,
    Binary,
    Boolean,
    Composite,
    Map,
    Name,
    Names,
    Text,
    UByte,
    UInt,
    ULong,
    UShort,
    described_as,
)

SERIAL_MASK = 2**32 - 1
"""Ids and counts wrap around."""

SENDER, RECEIVER = False, True
UNSETTLED, SETTLED, MIXED = range(3)
SETTLES_FIRST, SETTLES_SECOND = range(2)
SASL_OK, SASL_REFUSED = range(2)


def serial_distance(start: int, end: int) -> int:
    """Negative if `end` comes before `start` (RFC 1982)."""
    return ((end - start + 2**31) & SERIAL_MASK) - 2**31


def credit_left(link_credit: int, receiver_count: int | None, sender_count: int) -> int:
    """What a sender may use of a flow's credit, since deliveries on their way to the receiver count against it."""
    return max(link_credit - max(serial_distance(receiver_count or 0, sender_count), 0), 0)


@described_as("open", 0x10)
class Open(Composite):
    container_id: Text
    hostname: Text | None = None
    max_frame_size: UInt = SERIAL_MASK
    channel_max: UShort = 65535
    idle_time_out: UInt = 0
    outgoing_locales: Names = ()
    incoming_locales: Names = ()
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Map | None = None


@described_as("begin", 0x11)
class Begin(Composite, kw_only=True):
    remote_channel: UShort | None = None
    next_outgoing_id: UInt
    incoming_window: UInt
    outgoing_window: UInt
    handle_max: UInt = SERIAL_MASK


@described_as("attach", 0x12)
class Attach(Composite):
    name: Text
    handle: UInt
    role: Boolean
    snd_settle_mode: UByte = MIXED
    rcv_settle_mode: UByte = SETTLES_FIRST
    source: Anything = None
    target: Anything = None
    unsettled: Map | None = None
    incomplete_unsettled: Boolean = False
    initial_delivery_count: UInt | None = None
    max_message_size: ULong = 0
    offered_capabilities: Names = ()
    desired_capabilities: Names = ()
    properties: Map | None = None


@described_as("flow", 0x13)
class Flow(Composite, kw_only=True):
    next_incoming_id: UInt | None = None
    incoming_window: UInt
    next_outgoing_id: UInt
    outgoing_window: UInt
    handle: UInt | None = None
    delivery_count: UInt | None = None
    link_credit: UInt | None = None
    available: UInt | None = None
    drain: Boolean = False
    echo: Boolean = False


@described_as("transfer", 0x14)
class Transfer(Composite):
    handle: UInt
    delivery_id: UInt | None = None
    delivery_tag: Binary | None = None
    message_format: UInt | None = None
    settled: Boolean = False
    more: Boolean = False
    rcv_settle_mode: UByte | None = None
    state: Anything = None
    resume: Boolean = False
    aborted: Boolean = False


@described_as("disposition", 0x15)
class Disposition(Composite):
    role: Boolean
    first: UInt
    last: UInt | None = None
    settled: Boolean = False
    state: Anything = None


@described_as("detach", 0x16)
class Detach(Composite):
    handle: UInt
    closed: Boolean = False
    error: Anything = None


@described_as("end", 0x17)
class End(Composite):
    error: Anything = None


@described_as("close", 0x18)
class Close(Composite):
    error: Anything = None


@described_as("error", 0x1D)
class Error(Composite):
    condition: Name
    description: Text | None = None


@described_as("received", 0x23)
class Received(Composite):
    pass


@described_as("accepted", 0x24)
class Accepted(Composite):
    pass


@described_as("rejected", 0x25)
class Rejected(Composite):
    error: Anything = None


@described_as("released", 0x26)
class Released(Composite):
    pass


@described_as("modified", 0x27)
class Modified(Composite):
    delivery_failed: Boolean = False
    undeliverable_here: Boolean = False
    message_annotations: Map | None = None


Outcome = Accepted | Rejected | Released | Modified


class Terminus(Composite):
    address: Text | None = None
    durable: UInt = 0
    expiry_policy: Name = "session-end"
    timeout: UInt = 0
    dynamic: Boolean = False
    dynamic_node_properties: Map | None = None


@described_as("source", 0x28)
class Source(Terminus):
    distribution_mode: Name | None = None
    filter: Map | None = None
    default_outcome: Anything = None
    outcomes: Names = ()
    capabilities: Names = ()


@described_as("target", 0x29)
class Target(Terminus):
    capabilities: Names = ()


@described_as("delete-on-close", 0x2B)
class DeleteOnClose(Composite):
    pass


@described_as("coordinator", 0x30)
class Coordinator(Composite):
    pass


@described_as("sasl-mechanisms", 0x40)
class SaslMechanisms(Composite):
    mechanisms: Names


@described_as("sasl-init", 0x41)
class SaslInit(Confidential, Composite):
    mechanism: Name
    initial_response: Binary | None = None


@described_as("sasl-challenge", 0x42)
class SaslChallenge(Composite):
    challenge: Binary


@described_as("sasl-response", 0x43)
class SaslResponse(Confidential, Composite):
    response: Binary


@described_as("sasl-outcome", 0x44)
class SaslOutcome(Composite):
    code: UByte
