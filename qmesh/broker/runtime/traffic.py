"""Running totals, from which monitors work out rates."""

from collections.abc import Callable
from typing import Any

import attrs

from qmesh.broker.runtime.throughput import Throughput


@attrs.define
class Traffic:
    """Messages since the broker started."""

    published: int = 0
    routed: int = 0
    """Counts a published message once for each queue or topic that it was routed to."""
    enqueued: int = 0
    """Counts a message once for each queue that it reached."""
    delivered: int = 0
    settled: int = 0
    topic_puts: Throughput = attrs.Factory(Throughput)
    topic_gets: Throughput = attrs.Factory(Throughput)
    """What has joined topics, and what consumer groups have been given."""
    topic_misses: Throughput = attrs.Factory(Throughput)
    """The pulls and pops that ended with no message."""
    refused: Callable[[str, object], None] = lambda protocol, reason: None
    """Protocols call it for each request that they refuse. The test kit listens."""
    not_routed: Callable[[str, str, str, Any], None] = lambda virtual_host, exchange, key, outcome: None
    """Called for each publish whose `Outcome` is not `ROUTED`. The test kit listens."""
