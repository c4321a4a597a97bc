"""A clock that tests can move."""

import time


class MovableClock:
    """The time of day plus a lead. It can be held at an instant, and then runs on from there."""

    def __init__(self) -> None:
        self._lead_ms = 0
        self._held_ms: int | None = None
        self._rewound_ms = 0

    def seconds(self) -> float:
        held_ms = self._held_ms
        return time.time() + self._lead_ms / 1000 if held_ms is None else held_ms / 1000

    def monotonic_seconds(self) -> float:
        """It moves on with `seconds`, but never back."""
        return self.seconds() + self._rewound_ms / 1000

    def lead_ms(self) -> int:
        """How far it is ahead of the time of day."""
        held_ms = self._held_ms
        return self._lead_ms if held_ms is None else held_ms - int(time.time() * 1000)

    def hold_at(self, time_ms: int) -> None:
        self._held_ms = time_ms

    def release(self) -> None:
        self._lead_ms = self.lead_ms()
        self._held_ms = None

    def rewind(self) -> None:
        """Go back to the time of day."""
        self._rewound_ms += self._lead_ms
        self._lead_ms = 0
