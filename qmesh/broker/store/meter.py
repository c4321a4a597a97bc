"""A running total of what some streams hold of the log."""

from typing import Protocol


class Metered(Protocol):
    """What a meter needs of a `Stream`."""

    id: int
    durable: bool
    live_bytes: int
    meters: tuple["Meter", ...]


class Meter:
    """Each stream keeps `live_bytes` up to date as it changes, so reading the total costs nothing."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self.streams: set[Metered] = set()

    def add(self, stream: Metered) -> None:
        if stream not in self.streams:
            self.streams.add(stream)
            stream.meters += (self,)
            self.live_bytes += stream.live_bytes

    def remove(self, stream: Metered) -> None:
        """The store also calls this while it drops the stream, so it must not write."""
        self.streams.remove(stream)
        stream.meters = tuple(each for each in stream.meters if each is not self)
        self.live_bytes -= stream.live_bytes
