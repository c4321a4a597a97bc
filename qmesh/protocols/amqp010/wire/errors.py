"""The specification's codes, and the exceptions that carry them."""

from enum import IntEnum


class CloseCode(IntEnum):
    NORMAL = 200
    CONNECTION_FORCED = 320
    INVALID_PATH = 402
    FRAMING_ERROR = 501


class DetachCode(IntEnum):
    NORMAL = 0
    SESSION_BUSY = 1
    TRANSPORT_BUSY = 2
    NOT_ATTACHED = 3
    UNKNOWN_IDS = 4


class RejectCode(IntEnum):
    UNSPECIFIED = 0
    UNROUTABLE = 1
    IMMEDIATE = 2


class ErrorCode(IntEnum):
    UNAUTHORIZED_ACCESS = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    RESOURCE_DELETED = 408
    ILLEGAL_STATE = 409
    COMMAND_INVALID = 503
    RESOURCE_LIMIT_EXCEEDED = 506
    NOT_ALLOWED = 530
    ILLEGAL_ARGUMENT = 531
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541
    INVALID_ARGUMENT = 542


class ProtocolError(Exception):
    """The peer's mistake, which ends the connection. Our own mistakes are ValueError and TypeError."""

    def __init__(self, detail: str, code: CloseCode = CloseCode.FRAMING_ERROR) -> None:
        super().__init__(detail)
        self.code = code


class SessionError(Exception):
    """The refusal of a command, which ends its session."""

    def __init__(self, code: ErrorCode, detail: str) -> None:
        super().__init__(detail)
        self.code = code
