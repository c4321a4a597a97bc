"""Running totals, from which monitors work out rates."""

import attrs


@attrs.define
class Traffic:
    """Messages since the broker started."""

    published: int = 0
    enqueued: int = 0
    """Counts a message once for each queue that it reached."""
    delivered: int = 0
    settled: int = 0
