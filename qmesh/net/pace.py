"""Adapts how much of a channel's input its handlers get in one turn of a loop.

Bytes are a poor measure of work: the same 256 KiB take two milliseconds as messages and seconds as tiny requests. So
each read is timed, and the next is sized from that.
"""

from time import monotonic, thread_time

READ_SECONDS = 0.005
QUANTUM_BYTES_MIN = 512
QUANTUM_BYTES_FIRST = 4 * 1024
QUANTUM_BYTES_MAX = 256 * 1024


class Pace:
    """Keeps `quantum` at about the bytes that one loop handles in `READ_SECONDS`. Time a read with `clock`."""

    __slots__ = ("clock", "quantum")

    def __init__(self) -> None:
        self.quantum = QUANTUM_BYTES_FIRST
        self.clock = monotonic

    def note(self, size: int, seconds: float) -> None:
        if seconds > READ_SECONDS:
            self.quantum = max(int(min(size, self.quantum) * READ_SECONDS / seconds), QUANTUM_BYTES_MIN)
        elif size >= self.quantum:
            growth = min(READ_SECONDS / seconds, 4) if seconds else 4
            self.quantum = min(int(self.quantum * growth), QUANTUM_BYTES_MAX)
        # CPU time leaves out waits for the GIL or for a core, but costs a system call, which quick reads would feel.
        self.clock = thread_time if seconds > READ_SECONDS / 16 else monotonic
