"""From samples to the lines of a chart, in a box of 1000 by 100 that the page stretches."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import attrs

from qmesh.admin.console.history import KEPT_SECONDS, Sample

_SPANS_SECONDS = (30, 60, 120, 180, 240, KEPT_SECONDS)

Points = Sequence[tuple[float, float]]
"""Seconds before the newest sample, and the value then. The oldest is first."""


@attrs.frozen
class Line:
    label: str
    latest: float | None
    stroke: str
    area: str


@attrs.frozen
class Chart:
    top: float
    span_seconds: int
    lines: list[Line]


def rates(samples: Sequence[Sample]) -> Chart:
    """Messages a second. A counter falls when a queue is deleted, and that counts as zero."""

    def per_second(counter: str) -> Points:
        counts = _points(samples, counter)
        return [(age, max(new - old, 0) / (old_age - age)) for (old_age, old), (age, new) in pairwise(counts)]

    labels = {"Published": "published", "Delivered": "delivered", "Acknowledged": "settled"}
    return _chart(samples, {label: per_second(counter) for label, counter in labels.items()})


def backlog(samples: Sequence[Sample]) -> Chart:
    return _chart(samples, {"Ready": _points(samples, "ready"), "In flight": _points(samples, "unsettled")})


def _points(samples: Sequence[Sample], stat: str) -> Points:
    return [(samples[-1].at - sample.at, getattr(sample.stats, stat)) for sample in samples]


def _chart(samples: Sequence[Sample], series: Mapping[str, Points]) -> Chart:
    span = next(each for each in _SPANS_SECONDS if each >= samples[-1].at - samples[0].at)
    top = _round_up(max((value for points in series.values() for _, value in points), default=0))
    return Chart(top, span, [_line(label, points, span, top) for label, points in series.items()])


def _line(label: str, points: Points, span: int, top: float) -> Line:
    if not points:
        return Line(label, None, "", "")
    places = [(1000 * (1 - age / span), 100 * (1 - value / top)) for age, value in points]
    stroke = " ".join(f"{x:.0f},{y:.1f}" for x, y in places)
    return Line(label, points[-1][1], stroke, f"{places[0][0]:.0f},100 {stroke} 1000,100")


def _round_up(value: float) -> float:
    """The top of an axis: a round number whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(max(value, 2)))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10) if step * unit >= max(value, 4))
