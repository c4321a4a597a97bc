"""Slows down guesses at secret keys, which unlike passwords cost the broker nothing to check."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from zlib import crc32

from qmesh.broker.errors import AccessRefusedError
from qmesh.net import Address

FREE_GUESSES = 20
SECONDS_PER_GUESS = 1.0
ENTRIES_MAX = 65_536
_NAME_BUCKETS = 256  # so that one host can't push its own entry out by making up names


class GuessThrottle:
    """A host may be wrong about a name `FREE_GUESSES` times at once, and from then on once in `SECONDS_PER_GUESS`.

    Names that no user has are treated alike, so a refusal doesn't tell which exist.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._forgiven_at: OrderedDict[Hashable, float] = OrderedDict()

    def check(self, peer: Address, name: str) -> None:
        """Call it before judging a guess. The right key is refused too, or the answer would judge each guess."""
        debt_seconds = self._forgiven_at.get(_key(peer, name), float("-inf")) - self._clock()
        if debt_seconds > (FREE_GUESSES - 1) * SECONDS_PER_GUESS:
            raise AccessRefusedError(
                "login was refused: too many requests from this address had a wrong access key or secret key: "
                "correct the client that sends them, and try again in a second"
            )

    def note_wrong(self, peer: Address, name: str) -> None:
        key, now = _key(peer, name), self._clock()
        self._forgiven_at[key] = max(self._forgiven_at.pop(key, now), now) + SECONDS_PER_GUESS
        if len(self._forgiven_at) > ENTRIES_MAX:
            self._forgiven_at.popitem(last=False)


def _key(peer: Address, name: str) -> Hashable:
    return peer.origin, crc32(name.encode(errors="replace")) % _NAME_BUCKETS
