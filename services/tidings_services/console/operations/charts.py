"""Lays out lines over time, in a box of 100 by 100 that the page stretches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tidings_services.console.operations.flows import Points

_MINUTES = (2, 4, 10, 20, 30, 60)


@dataclass(frozen=True)
class Line:
    name: str
    latest: float
    points: str
    area: str


@dataclass(frozen=True)
class Chart:
    top: int
    minutes: int
    lines: list[Line]


def chart_of(series: Mapping[str, Points]) -> Chart:
    # Each line ends at its own last point, since each database has a clock of its own.
    aged = {
        name: [((points[-1][0] - at).total_seconds() / 60, value) for at, value in points]
        for name, points in series.items()
        if points
    }
    oldest = max((points[0][0] for points in aged.values()), default=0)
    minutes = next((span for span in _MINUTES if span >= oldest), _MINUTES[-1])
    aged = {name: [p for p in points if p[0] <= minutes] for name, points in aged.items()}
    top = _round_up(max((value for points in aged.values() for _, value in points), default=0))
    lines = []
    for name, points in aged.items():
        placed = [(100 - 100 * age / minutes, 100 - 100 * value / top) for age, value in points]
        line = " ".join(f"{x:.2f},{y:.2f}" for x, y in placed)
        lines.append(Line(name, points[-1][1], line, f"{placed[0][0]:.2f},100 {line} 100,100"))
    return Chart(top, minutes, lines)


def _round_up(value: float) -> int:
    """To a number whose half is round too."""
    power: int = 10 ** math.floor(math.log10(max(value, 1)))
    return next(step * power for step in (2, 4, 6, 8, 10) if step * power >= value)
