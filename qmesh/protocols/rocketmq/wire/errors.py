"""A peer's mistakes, each with the response code that reports it."""

from qmesh.logs import quoted as quoted
from qmesh.protocols.rocketmq.wire.codes import Response


class Refusal(Exception):
    """A request that can't be served. Its text becomes the remark of a response with `code`."""

    def __init__(self, code: int, remark: str) -> None:
        super().__init__(remark)
        self.code = code


class Malformed(Refusal):
    """Bytes that don't follow the format."""

    def __init__(self, remark: str, code: int = Response.SYSTEM_ERROR) -> None:
        super().__init__(code, remark)


class IllegalMessage(Malformed):
    """A message that no RocketMQ broker could store."""

    def __init__(self, remark: str) -> None:
        super().__init__(remark, Response.MESSAGE_ILLEGAL)
