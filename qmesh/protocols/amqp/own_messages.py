"""What `no-local` needs to know."""

from array import array
from bisect import bisect_right

from qmesh.broker import Message


class OwnMessages:
    """Recognises a connection's latest messages by their log positions, for `no-local`."""

    COUNT_MAX = 100_000

    def __init__(self) -> None:
        self._positions = array("q")
        self._latest: Message | None = None

    def expect(self, message: Message) -> None:
        """Call this before publishing, since a consumer may be offered the message before that returns."""
        if self._latest is not None and self._latest.position:
            self._positions.append(self._latest.position)
            if len(self._positions) == 2 * self.COUNT_MAX:
                del self._positions[: self.COUNT_MAX]
        self._latest = message

    def __contains__(self, message: Message) -> bool:
        after = bisect_right(self._positions, message.position)
        is_latest = self._latest is not None and self._latest.position == message.position
        return is_latest or (after > 0 and self._positions[after - 1] == message.position)
