"""From the API's samples to the lines of a chart, in a box of 1000 by 100 that the page stretches."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import attrs

from qmesh.broker.runtime.history import DAY_MS, HOUR_MS, MINUTE_MS, RECENT_MS, SAMPLE_MS

SPANS_MS = {"5m": RECENT_MS, "1h": HOUR_MS, "1d": DAY_MS}
"""By the `span` in a page's address. The first is the default."""

_RATES = {"Published": "publish", "Delivered": "deliver_get", "Acknowledged": "ack"}
_LENGTHS = {"Ready": "messages_ready", "In flight": "messages_unacknowledged"}

Row = Mapping[str, Any]
Points = Sequence[tuple[int, float]]
"""Times and the values then. The newest is first."""


@attrs.frozen
class Line:
    label: str
    latest: float
    stroke: str
    area: str


@attrs.frozen
class Chart:
    top: float
    lines: list[Line]


@attrs.frozen
class Span:
    """The stretch of time that a page's charts show, which ends now."""

    length_ms: int
    end_ms: int
    choices: Mapping[str, int]

    @classmethod
    def chosen(cls, name: str | None, kept_ms: int, now_ms: int) -> "Span":
        choices = {each: length_ms for each, length_ms in SPANS_MS.items() if length_ms <= kept_ms}
        return cls(choices.get(name or "", RECENT_MS), now_ms, choices)

    @property
    def query(self) -> dict[str, object]:
        """Asks the API for every sample that it has kept of this span."""
        age, step = self.length_ms // 1000, (SAMPLE_MS if self.length_ms <= RECENT_MS else MINUTE_MS) // 1000
        rates = {"msg_rates_age": age, "msg_rates_incr": step}
        return {"lengths_age": age, "lengths_incr": step, "lengths_peaks": "true", **rates}

    def rates(self, counters: Row) -> Chart:
        """Messages a second. A counter may fall when a queue is deleted, and that counts as zero."""

        def points(name: str) -> Points:
            steps = pairwise(_samples(counters, name))
            earlier = [(at, max(new - old, 0) * 1000 / (at - old_at)) for (at, new), (old_at, old) in steps]
            return [(self.end_ms, max(counters[f"{name}_details"]["rate"], 0)), *earlier]

        return self._chart({label: points(name) for label, name in _RATES.items()})

    def backlog(self, lengths: Row) -> Chart:
        return self._chart(
            {label: [(self.end_ms, lengths[name]), *_samples(lengths, name)] for label, name in _LENGTHS.items()}
        )

    def _chart(self, series: Mapping[str, Points]) -> Chart:
        top = _round_up(max(value for points in series.values() for _, value in points))
        return Chart(top, [self._line(label, points, top) for label, points in series.items()])

    def _line(self, label: str, points: Points, top: float) -> Line:
        ages = [min(max((self.end_ms - at_ms) / self.length_ms, 0), 1) for at_ms, _ in points]
        places = [(1000 * (1 - age), 100 * (1 - value / top)) for age, (_, value) in zip(ages, points, strict=True)]
        stroke = " ".join([f"{x:.1f},{y:.1f}" for x, y in reversed(places)])
        return Line(label, points[0][1], stroke, f"{places[-1][0]:.1f},100 {stroke} 1000,100")


def _samples(row: Row, name: str) -> Points:
    return [(each["timestamp"], each["sample"]) for each in row[f"{name}_details"].get("samples", ())]


def _round_up(value: float) -> float:
    """The top of an axis: a round number whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(max(value, 2)))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10) if step * unit >= max(value, 4))
