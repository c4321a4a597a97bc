"""Prometheus's text format, written straight from the core's counters, a slice at a time.

A client library builds objects for every sample, which for thousands of queues costs many times as much.
"""

from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, NamedTuple

from qmesh.admin.node import CHEAP_SLICE_ITEMS, Node


class Family(NamedTuple):
    name: str
    help: str
    read: Callable[[Any], int]


Subject = tuple[list[Family], Iterable[tuple[str, Any]]]
"""Some families, and the things to read each of them from. A thing comes with its labels, braces included."""


async def exposition(node: Node, prefix: str, subjects: Iterable[Subject]) -> AsyncGenerator[bytes, None]:
    for families, labelled in subjects:
        slices = [
            (_lines([label for label, _ in some]), [thing for _, thing in some])
            async for some in node.slices(labelled, CHEAP_SLICE_ITEMS)
        ]
        for family in families:
            name, kind = prefix + family.name, "counter" if family.name.endswith("_total") else "gauge"
            head = f"# HELP {name} {family.help}\n# TYPE {name} {kind}\n".encode()
            for lines, things in slices:  # the connection lets the loop turn after each piece
                yield head + name.encode().join(lines) % tuple(map(family.read, things))
                head = b""


def if_known(name: str, help: str, value: float | None) -> Subject:
    """A single value, which is left out if it is None."""
    return [Family(name, help, int)], [] if value is None else [("", value)]


def escaped(text: str) -> str:
    """For a label's value."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _lines(labels: Iterable[str]) -> list[bytes]:
    """The pieces that make a `%` template for a family's values, once they are joined by its name."""
    return [b"", *[f"{each.replace('%', '%%')} %d\n".encode() for each in labels]]
