"""Small SVG charts whose marks say what they are when pointed at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hetsched.report.html import Markup, tag

_CHARACTER = 6.8
_LONGEST_LABEL = 20
_MARGIN = 16
_WIDE_BAR = 0.005
_ZOOMS = (1, 10, 100)
"""The page's style knows these."""
_GRID = "#e3e7ec"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    title: str = ""
    log: bool = False
    format: Callable[[float], str] = "{:g}".format
    rows: Sequence[str] = ()
    """Names for the bands from 0 to 1, 1 to 2 and so on, in place of ticks."""

    @staticmethod
    def of(rows: Sequence[str]) -> "Axis":
        """A band for each name, the first at the top."""
        return Axis(len(rows), 0, rows=rows)

    def share(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self, zoom: int = 1) -> list[tuple[float, str]]:
        if self.rows:
            return [(i + 0.5, _shorten(name)) for i, name in enumerate(self.rows)]
        if self.log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            values = [10.0**i for i in range(first, last + 1, 1 + (last - first) // 7)]
        else:
            rough = (self.high - self.low) / 6 / zoom
            unit = 10.0 ** math.floor(math.log10(rough))
            step = unit * next(m for m in (1, 2, 5, 10) if m * unit >= rough)
            values = [
                i * step for i in range(math.ceil(self.low / step), int(self.high // step) + 1)
            ]
        if zoom > 1:  # the usual format has too few digits to tell these apart
            return [(value, f"{value:g} s") for value in values]
        return [(value, self.format(value) if value else "0") for value in values]


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "\u2026"


class Plot:
    """Marks are placed in the axes' units.

    Across, they are drawn in per cent of the room that there is, so that text keeps its size.
    """

    def __init__(self, x: Axis, y: Axis, height: float = 300.0, zooms: bool = False) -> None:
        self._x, self._y, self._height, self._zooms = x, y, height, zooms
        widest = max((len(label) for _, label in y.ticks()), default=0)
        self._left = 4 + _CHARACTER * widest + (18 if y.title else 0)
        self._marks: list[Markup] = []
        self._names: list[Markup] = []
        for zoom in _ZOOMS if zooms else _ZOOMS[:1]:
            ticks = (self._tick(i, *tick) for i, tick in enumerate(x.ticks(zoom)))
            self._marks.append(tag("g", *ticks, class_=f"ticks x{zoom}" * zooms))
        for value, label in y.ticks():
            if not y.rows:
                self.line([(x.low, value), (x.high, value)], _GRID)
            self._names.append(_text(self._left, self._down(value) + 4, label, "end"))
        self._marks.append(_text("50%", height + 42, x.title, "middle"))
        turned = f"translate(12 {height / 2}) rotate(-90)"
        self._names.append(tag("text", y.title, transform=turned, text_anchor="middle"))

    def bar(
        self, row: int, start: float, end: float, colour: str, tip: str, is_thin: bool = False
    ) -> None:
        margin, share = 0.33 if is_thin else 0.12, self._x.share(end) - self._x.share(start)
        top, bottom = self._down(row + margin), self._down(row + 1 - margin)
        size = {"width": f"{100 * share:.4f}%", "height": bottom - top}
        # An edge parts wide bars from their neighbours, and keeps narrow ones in sight.
        edge = {"stroke": "#fff" if share > _WIDE_BAR else colour, "stroke_width": 0.5}
        at = {"x": self._across(start), "y": top}
        self._marks.append(tag("rect", tag("title", tip), fill=colour, **at, **size, **edge))

    def point(self, x: float, y: float, colour: str, tip: str, radius: float = 3.0) -> None:
        at = {"cx": self._across(x), "cy": self._down(y), "r": radius}
        self._marks.append(tag("circle", tag("title", tip), fill=colour, fill_opacity=0.75, **at))

    def line(
        self, points: Sequence[tuple[float, float]], colour: str, dashed: bool = False
    ) -> None:
        """Its points take no per cent, so it gets a frame of its own that stretches."""
        path = " ".join(f"{100 * self._x.share(x):.2f},{self._down(y):.1f}" for x, y in points)
        stroke = {"stroke": colour, "stroke_dasharray": "4 3" if dashed else "none"}
        line = tag(
            "polyline", points=path, fill="none", vector_effect="non-scaling-stroke", **stroke
        )
        frame = {"viewBox": f"0 0 100 {self._whole}", "preserveAspectRatio": "none"}
        self._marks.append(tag("svg", line, overflow="visible", **frame))

    def label(self, x: float, y: float, text: str, before: bool = False, lift: float = 0.0) -> None:
        """Text just to the right of a place, or `before` it."""
        at = {"x": self._across(x), "y": self._down(y) + 4 - lift, "dx": -7 if before else 7}
        self._marks.append(tag("text", text, text_anchor="end" if before else "start", **at))

    def chart(self) -> Markup:
        """For a page. The names stay in place while a zoomed area scrolls."""
        names = tag("svg", *self._names, width=self._left, height=self._whole)
        area = tag("div", tag("svg", *self._marks, height=self._whole), class_="area")
        chart = tag("div", names, area, class_="chart", role="img")
        if not self._zooms:
            return chart
        choices = (tag("option", f"{zoom}x", class_=f"x{zoom}") for zoom in _ZOOMS)
        return tag("div", tag("label", "Zoom ", tag("select", *choices)), chart, class_="zooms")

    def svg(self, width: float) -> Markup:
        """For a file of its own."""
        size = {"x": self._left + _MARGIN, "width": width - self._left - 3 * _MARGIN}
        area = tag("svg", *self._marks, height=self._whole, overflow="visible", **size)
        return tag("svg", *self._names, area, width=width, height=self._whole)

    @property
    def _whole(self) -> float:
        return self._height + (48 if self._x.title else 30)

    def _tick(self, index: int, value: float, label: str) -> Markup:
        """A narrow page leaves out every second label."""
        at = self._across(value)
        grid = tag("line", x1=at, x2=at, y1=8, y2=8 + self._height, stroke=_GRID)
        text = _text(at, self._height + 24, label, "middle")
        return tag("g", grid, text, class_="odd" * (index % 2))

    def _across(self, x: float) -> str:
        return f"{100 * self._x.share(x):.4f}%"

    def _down(self, y: float) -> float:
        return 8 + (1 - self._y.share(y)) * self._height


def _text(x: float | str, y: float, text: str, anchor: str) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)
