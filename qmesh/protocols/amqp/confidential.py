"""Keeps passwords out of logs and tracebacks."""


class Confidential:
    """A mixin for frames that carry a SASL response."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"
