"""What a consumer gets when it pops: messages, each with the receipt handle that acknowledges it."""

import secrets
from typing import Final, NamedTuple

import msgspec

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.messages.message import Message

INVISIBLE_MS_MAX: Final = 12 * 3_600_000


class ReceiptHandle(NamedTuple):
    """Names one delivery of a message to a group. It is valid until the message is visible again."""

    queue_id: int
    offset: int
    token: int
    """Random, and 31 bits long so that remoting can carry it."""
    is_retry: bool = False
    """Whether the queue is one of the group's retry topic."""

    def __str__(self) -> str:
        return f"{self.is_retry:d}-{self.queue_id:x}-{self.offset:x}-{self.token:x}"

    @classmethod
    def parse(cls, text: str) -> "ReceiptHandle":
        """The reverse of `str`. Any other text gives a handle that is never valid."""
        try:
            is_retry, queue_id, offset, token = (int(part, 16) for part in text[:64].split("-"))
        except ValueError:
            return INVALID_HANDLE
        handle = cls(queue_id, offset, token, bool(is_retry))
        return handle if str(handle) == text else INVALID_HANDLE


INVALID_HANDLE: Final = ReceiptHandle(-1, -1, 0)


class Popped(msgspec.Struct, gc=False):
    topic: str
    """The topic that it was sent to. A replayed dead letter may be of another of the group's topics."""
    message: Message
    """In the topics' format."""
    handle: ReceiptHandle
    attempt: int
    """1 for its first delivery to the group."""
    visible_at_ms: int
    is_ordered: bool
    """Whether the later messages of its message group wait for it."""


def new_token() -> int:
    return secrets.randbits(30) | 1 << 30


def check_invisibility(invisible_ms: int, minimum: int = 0) -> None:
    if not minimum <= invisible_ms <= INVISIBLE_MS_MAX:
        raise PreconditionFailedError(
            f"a message can be invisible for {minimum} to {INVISIBLE_MS_MAX} ms (12 hours), not for {invisible_ms}"
        )
