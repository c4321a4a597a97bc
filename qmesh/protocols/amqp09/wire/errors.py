"""Reply codes, and the exception that carries one."""

from enum import IntEnum


class ReplyCode(IntEnum):
    REPLY_SUCCESS = 200
    CONTENT_TOO_LARGE = 311
    NO_ROUTE = 312
    NO_CONSUMERS = 313
    CONNECTION_FORCED = 320
    INVALID_PATH = 402
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541

    @property
    def closes_connection(self) -> bool:
        """Whether this is one of the specification's hard errors. The others close only a channel."""
        return self >= 500 or self in (ReplyCode.CONNECTION_FORCED, ReplyCode.INVALID_PATH)


class AmqpError(Exception):
    """The peer's mistake, or a refusal of what it asked. Our own mistakes are ValueError and TypeError."""

    def __init__(self, code: ReplyCode, detail: str) -> None:
        super().__init__(f"{code.name} - {detail}")
        self.code = code

    @property
    def reply_text(self) -> str:
        return shortened(str(self))


def shortened(text: str) -> str:
    """Cut text to fit a short string."""
    return text.encode(errors="replace")[:255].decode(errors="ignore")


def malformed(detail: str) -> AmqpError:
    return AmqpError(ReplyCode.SYNTAX_ERROR, detail)
