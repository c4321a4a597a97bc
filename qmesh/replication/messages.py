"""What a leader and a follower say to each other.

The follower opens with `Hello`. It carries out the leader's requests one at a time, in order, and answers each with
`Done` once it is synced. A later release may add fields with defaults, since members are upgraded one by one.
"""

import msgspec

from qmesh.broker.settings import ReloadReport
from qmesh.broker.store.segments import Segment


class Message(msgspec.Struct, tag=True):
    pass


class SegmentFile(msgspec.Struct):
    """A segment that a member has."""

    segment: Segment
    size: int
    is_indexed: bool = False
    is_damaged: bool = False
    has_key_index: bool = False


class Manifest(msgspec.Struct):
    """What a data folder holds."""

    files: list[SegmentFile]
    committed: tuple[int, int]
    """An epoch and a position, up to which every later leader must have the log."""

    @property
    def store_id(self) -> int:
        return next((file.segment.store_id for file in reversed(self.files) if file.segment.store_id), 0)


# From the follower


class Hello(Message):
    node: str
    folder_id: int
    set_id: int
    epoch: int
    generation: int
    manifest: Manifest


class Done(Message):
    pass


class Pong(Message):
    """A promise not to stand for election for one lease."""

    sent: float


class Damaged(Message):
    """The follower's copy of a segment fails its checksums."""

    base: int


class Reloaded(Message):
    report: ReloadReport


# From the leader


class Ping(Message):
    sent: float
    """By the leader's clock."""
    lag_bytes: int
    """How much the follower still lacks."""


class Reload(Message):
    """Read your own settings again, and answer with `Reloaded`."""


class Refusal(Message):
    reason: str


class StepDown(Message):
    """The leader serves no more, so the follower is free of its promise."""

    successor: str | None


class Request(Message):
    """Work for the follower's disk."""


class Welcome(Request):
    set_id: int
    epoch: int
    generation: int
    is_in_sync: bool
    """If not, the folder may be unusable until `Resume`."""


class Generation(Request):
    """The in-sync set has changed."""

    generation: int


class Truncate(Request):
    """Delete segments, the newest first, and then cut `last` to `size`. Nothing in them was committed."""

    delete: list[Segment]
    last: Segment
    size: int


class Piece(Request):
    """Whole records, for the draft of a segment or, if `in_place`, for the end of the segment itself."""

    segment: Segment
    place: int
    data: bytes
    in_place: bool


class Install(Request):
    """Give drafts their real names, and then delete other segments, each in the order given."""

    install: list[Segment]
    delete: list[Segment]


class IndexPiece(Request):
    segment: Segment
    place: int
    data: bytes
    of_keys: bool = False


class Resume(Request):
    """The folder is a whole copy, and the log's steps follow."""

    last: Segment


class AppendStep(Request):
    place: int
    data: bytes


class RollStep(Request):
    segment: Segment
    checkpoint: bytes


_AnyMessage = (
    Hello
    | Done
    | Pong
    | Damaged
    | Reloaded
    | Ping
    | Reload
    | Refusal
    | StepDown
    | Welcome
    | Generation
    | Truncate
    | Piece
    | Install
    | IndexPiece
    | Resume
    | AppendStep
    | RollStep
)
encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(_AnyMessage).decode
