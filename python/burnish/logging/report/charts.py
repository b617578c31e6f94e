"""Chart geometry. `templates/charts.html` draws it as static SVG and CSS."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnish.logging.report.runs import Series

Formatter = Callable[[float], str]
Point = tuple[float, float]

_MAX_POINTS = 400
_MAX_MARKERS = 30
_MAX_TOOLTIPS = 40


class Frame(NamedTuple):
    """The SVG's size, and the edges of the plot area inside it."""

    width: int = 480
    height: int = 230
    left: int = 62
    right: int = 462
    top: int = 10
    bottom: int = 206


class Curve(NamedTuple):
    name: str
    color: int
    dashed: bool
    series: Series


class Trace(NamedTuple):
    """A curve in SVG coordinates."""

    curve: Curve
    line: list[Point]
    markers: list[Point]
    band: list[Point]  # the min-max envelope, if the curve was downsampled


class LineChart(NamedTuple):
    title: str
    frame: Frame
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[Trace]
    tooltips: list[tuple[float, float, str]]  # a column's left edge, width and text


class Bar(NamedTuple):
    label: str
    value: float
    text: str


class BarChart(NamedTuple):
    title: str
    color: int
    bars: list[Bar]

    def percent(self, bar: Bar) -> float:
        return 100 * max(bar.value, 0) / max(1e-300, *(other.value for other in self.bars))


def format_number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


class _Axis:
    """A linear map from [low, high] to the coordinates [start, end]."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        margin = 0.0
        if high - low <= max(1e-6 * abs(high), 1e-300):  # A constant gets a range around it.
            margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        self.low, self.high, self.start, self.end = low - margin, high + margin, start, end

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, show: Formatter, min_spacing: float = 0) -> list[tuple[float, str]]:
        """Coordinates and labels, at multiples of 1, 2 or 5 times a power of ten."""
        target = max((self.high - self.low) / 5.5, min_spacing)
        spacing = 10.0 ** math.floor(math.log10(target))
        for factor in (2, 2.5, 2):
            spacing *= factor if spacing < target else 1
        first = math.ceil(self.low / spacing)
        values = ((first + index) * spacing for index in range(12))
        return [(self(value), show(value)) for value in values if value <= self.high]


def _trace(curve: Curve, x: _Axis, y: _Axis) -> Trace:
    """Downsamples to bucket means. The min-max band keeps a single spike visible."""
    steps, values = curve.series
    buckets = min(len(steps), _MAX_POINTS)
    edges = len(steps) * np.arange(buckets + 1) // buckets
    starts, sizes = edges[:-1], np.diff(edges)
    xs = list(map(x, np.add.reduceat(steps, starts) / sizes))

    def points(heights: NDArray[np.float64]) -> list[Point]:
        return list(zip(xs, map(y, heights), strict=True))

    line, band = points(np.add.reduceat(values, starts) / sizes), []
    if buckets < len(steps):
        band = points(np.minimum.reduceat(values, starts))[::-1]
        band += points(np.maximum.reduceat(values, starts))
    return Trace(curve, line, line if buckets <= _MAX_MARKERS else [], band)


def _nearest_value(curve: Curve, step: float, show: Formatter) -> str:
    steps, values = curve.series
    index = int(np.searchsorted(steps, step))
    if index == len(steps) or (index > 0 and steps[index] - step > step - steps[index - 1]):
        index -= 1
    return f"{curve.name}: {show(values[index])} at step {steps[index]:.0f}"


def line_chart(
    title: str, curves: Sequence[Curve], show: Formatter, from_zero: bool
) -> LineChart | None:
    """None if no curve has a point."""
    curves = [curve for curve in curves if len(curve.series.steps)]
    if not curves:
        return None
    first = min(float(curve.series.steps[0]) for curve in curves)
    last = max(float(curve.series.steps[-1]) for curve in curves)
    low = min(float(curve.series.values.min()) for curve in curves)
    high = max(float(curve.series.values.max()) for curve in curves)
    frame = Frame()
    x = _Axis(first, last, frame.left, frame.right)
    y = _Axis(min(low, 0) if from_zero else low, high, frame.bottom, frame.top)

    columns = int(min(last - first + 1, _MAX_TOOLTIPS))
    gaps = max(columns - 1, 1)
    width = (frame.right - frame.left) / gaps
    tooltips = []
    for column in range(columns):
        step = first + (last - first) * column / gaps
        text = "\n".join(_nearest_value(curve, step, show) for curve in curves)
        tooltips.append((x(step) - width / 2, width, text))

    traces = [_trace(curve, x, y) for curve in curves]
    return LineChart(title, frame, x.ticks("{:.0f}".format, 1), y.ticks(show), traces, tooltips)
