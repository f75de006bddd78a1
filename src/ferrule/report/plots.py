"""The geometry of a plot: times side by side on a logarithmic axis. The template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

HEIGHT = 230
_LEAST_US, _MOST_US = 1e-3, 1e12  # a logarithm needs bounds
_MAX_TICKS = 8


@dataclass(frozen=True)
class Point:
    median: float
    low: float
    high: float
    style: str  # a CSS class
    tip: str


@dataclass(frozen=True)
class Plot:
    """Each point has a column one unit wide. All points of a style share two SVG paths, which keeps the page small."""

    ticks: list[tuple[float, str]]
    layers: list[tuple[str, str, str]]  # a style, its spreads and its medians
    tips: list[str]


def _bounded(value: float) -> float:
    return min(max(value, _LEAST_US), _MOST_US)


def _ticks(low: float, high: float) -> list[float]:
    if high / low < 8:  # too few of 1, 2 and 5 would fall inside
        unit = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICKS))
        step = next(unit * times for times in (1, 2, 5, 10, 20) if (high - low) / (unit * times) < _MAX_TICKS)
        return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks[:: math.ceil(len(ticks) / _MAX_TICKS)]


def plot(points: Sequence[Point]) -> Plot | None:
    if not points:
        return None
    figures = [_bounded(figure) for point in points for figure in (point.low, point.median, point.high)]
    margin = max((max(figures) / min(figures)) ** 0.06, 1.02)
    low, high = min(figures) / margin, max(figures) * margin

    def y(value: float) -> float:
        return round(HEIGHT * math.log(high / value) / math.log(high / low), 1)

    spreads: dict[str, str] = {}
    medians: dict[str, str] = {}
    for x, point in enumerate(points):
        bottom, middle, top = (y(_bounded(figure)) for figure in (point.low, point.median, point.high))
        spreads[point.style] = spreads.get(point.style, "") + f"M{x}.5 {bottom:g}V{top:g}"
        medians[point.style] = medians.get(point.style, "") + f"M{x}.5 {middle:g}v.01"
    layers = [(style, spreads[style], medians[style]) for style in sorted(spreads)]
    ticks = [(y(tick), f"{tick:,.0f}" if 1000 <= tick < 1e6 else f"{tick:.4g}") for tick in _ticks(low, high)]
    return Plot(ticks, layers, [point.tip for point in points])
