"""Running totals, from which monitors work out rates."""

import attrs


@attrs.define
class Traffic:
    """Messages since the broker started."""

    published: int = 0
    delivered: int = 0
    settled: int = 0
