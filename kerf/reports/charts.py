"""Line charts and heat maps are drawn with no script and no outside file."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from kerf.reports.markup import Markup, tag
from kerf.utils.arrays import Array

Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 860, 270, 76, 680, 12, 226
_LINE_HEIGHT = 15
_PALETTE = np.array([(13, 22, 48), (22, 96, 136), (46, 176, 150), (250, 240, 150)])


class Axes(NamedTuple):
    x_title: str
    y_title: str
    x_end: float
    low: float
    high: float
    logarithmic: bool = True
    """This is about the vertical axis."""

    def x(self, value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / self.x_end, 1)

    def y(self, value: float) -> float:
        values = np.array([self.low, np.clip(value, self.low, self.high), self.high])
        low, at, high = (np.log(values) if self.logarithmic else values).tolist()
        return round(_BOTTOM - (_BOTTOM - _TOP) * (at - low) / (high - low), 1)


def chart(
    titles: tuple[str, str],
    line: Points,
    dots: Points = (),
    rules: Mapping[str, float] | None = None,
) -> Markup:
    """Draw a line, dots and labelled horizontal rules. A dot far too high goes at the top."""
    line, dots = ([p for p in points if math.isfinite(p[1])] for points in (line, dots))
    rules = {name: value for name, value in (rules or {}).items() if value < 1e29}
    values = [y for y in (*(y for _, y in line), *rules.values()) if 0 < y < 1e29] or [1.0]
    if dots:
        values.append(min(float(np.median([y for _, y in dots])), 10 * max(values)))
    x_end = max((x for x, _ in line), default=1)
    axes = Axes(*titles, x_end, max(min(values), 1e-12) / 1.1, max(values) * 1.1)
    return _drawn(axes, line, dots, rules)


def curve(titles: tuple[str, str], points: Points, rules: Mapping[str, float]) -> Markup:
    """Draw joined dots on linear axes."""
    points = [point for point in points if math.isfinite(point[1])]
    rules = {name: value for name, value in rules.items() if math.isfinite(value)}
    values = [*(y for _, y in points), *rules.values()] or [0.0]
    room = 0.08 * (max(values) - min(values)) or 0.01 * abs(values[0]) or 1.0
    x_end = 1.05 * max((x for x, _ in points), default=1)
    axes = Axes(*titles, x_end, min(values) - room, max(values) + room, logarithmic=False)
    return _drawn(axes, points, points, rules)


def _drawn(axes: Axes, line: Points, dots: Points, rules: Mapping[str, float]) -> Markup:
    path = " ".join(f"{axes.x(x)},{axes.y(y)}" for x, y in line)
    return tag(
        "svg",
        _frame(axes),
        (tag("circle", cx=axes.x(x), cy=axes.y(y), r=2.5) for x, y in dots),
        _rules(axes, rules),
        tag("polyline", points=path),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{axes.y_title} against {axes.x_title}",
    )


def _frame(axes: Axes) -> list[Markup]:
    parts = []
    for value in (_log_ticks if axes.logarithmic else _even_ticks)(axes.low, axes.high):
        y = axes.y(value)
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid"))
        parts.append(tag("text", f"{value:g}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for x in _even_ticks(0, axes.x_end, 1 if axes.logarithmic else 0):
        parts.append(tag("text", f"{x:,.10g}", x=axes.x(x), y=_BOTTOM + 17, text_anchor="middle"))
    middle = {"text_anchor": "middle"}
    return [
        *parts,
        tag("line", x1=_LEFT, x2=_RIGHT, y1=_BOTTOM, y2=_BOTTOM, class_="axis"),
        tag("text", axes.x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, **middle),
        tag("text", axes.y_title, x=-_BOTTOM / 2, y=11, transform="rotate(-90)", **middle),
    ]


def _log_ticks(low: float, high: float) -> list[float]:
    """Return 1, 2 and 5 times the powers of ten, or fewer, or even ticks in a short span."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 2, 5), (1,)):
        ticks = [x for power in powers for n in factors if low <= (x := n * 10.0**power) <= high]
        if len(ticks) <= 8:
            break
    return ticks[:: -(-len(ticks) // 8)] if len(ticks) > 2 else _even_ticks(low, high)


def _even_ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    unit = 10 ** math.floor(math.log10(max((high - low) / 8, least_gap)))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if high - low <= 8 * unit * factor)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _rules(axes: Axes, rules: Mapping[str, float]) -> list[Markup]:
    parts, free = [], 0.0
    for name, value in sorted(rules.items(), key=lambda item: -item[1]):
        y = axes.y(value)
        free = max(y + 4, free + _LINE_HEIGHT)
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="rule"))
        parts.append(tag("text", f"{name} {value:.3g}", x=_RIGHT + 8, y=free))
    return parts


def heat_map(values: Array, low: float, high: float, title: str) -> Markup:
    shares = np.clip((values - low) / max(high - low, 1e-12), 0, 1)
    stops = np.linspace(0, 1, len(_PALETTE))
    colours = np.stack([np.interp(shares, stops, channel) for channel in _PALETTE.T], axis=-1)
    image, content = Image.fromarray(colours.astype(np.uint8)), io.BytesIO()
    image.thumbnail((112, 112))
    image.save(content, "PNG")
    source = "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
    return tag("img", src=source, alt=title)
