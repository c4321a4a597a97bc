"""Log lines that a client can provoke at will."""

from typing import Any

from qmesh.net import ThrottledWarning


class ThrottledLogger:
    """Those about one user, virtual host or broker. Each kind is throttled by itself, so a flood hides no other."""

    def __init__(self) -> None:
        self._by_format: dict[str, ThrottledWarning] = {}

    def __call__(self, format: str, /, **fields: Any) -> None:
        if format not in self._by_format:
            self._by_format[format] = ThrottledWarning(format)
        self._by_format[format](**fields)
