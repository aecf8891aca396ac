"""Small SVG charts whose marks say what they are when pointed at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hetsched.report.html import Markup, tag

_CHARACTER = 6.8
_LONGEST_LABEL = 26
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

    def ticks(self) -> list[tuple[float, str]]:
        if self.rows:
            return [(i + 0.5, _shorten(name)) for i, name in enumerate(self.rows)]
        if self.log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            values = [10.0**i for i in range(first, last + 1, 1 + (last - first) // 7)]
        else:
            rough = (self.high - self.low) / 6
            unit = 10.0 ** math.floor(math.log10(rough))
            step = unit * next(m for m in (1, 2, 5, 10) if m * unit >= rough)
            values = [
                i * step for i in range(math.ceil(self.low / step), int(self.high // step) + 1)
            ]
        return [(value, self.format(value) if value else "0") for value in values]


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "\u2026"


class Plot:
    """Marks are placed in the axes' units."""

    def __init__(self, x: Axis, y: Axis, height: float = 300.0, width: float = 560.0) -> None:
        self._x, self._y, self._width, self._height = x, y, width, height
        widest = max((len(label) for _, label in y.ticks()), default=0)
        self._left = 12 + _CHARACTER * widest + (18 if y.title else 0)
        self._marks: list[Markup] = []
        for value, label in x.ticks():
            self.line([(value, y.low), (value, y.high)], _GRID)
            self._text(self._across(value), height + 24, label, "middle")
        for value, label in y.ticks():
            if not y.rows:
                self.line([(x.low, value), (x.high, value)], _GRID)
            self._text(self._left - 6, self._down(value) + 4, label, "end")
        self._text((self._left + width) / 2, height + 42, x.title, "middle")
        turned = f"translate(12 {height / 2}) rotate(-90)"
        self._marks.append(tag("text", y.title, transform=turned, text_anchor="middle"))

    def bar(self, row: int, start: float, end: float, colour: str, tip: str) -> None:
        left, top = self._across(start), self._down(row + 0.12)
        size = {"width": max(self._across(end) - left, 0.3), "height": self._down(row + 0.88) - top}
        edge = {"stroke": "#fff", "stroke_width": 0.5} if size["width"] > 2 else {}
        self._marks.append(
            tag("rect", tag("title", tip), x=left, y=top, fill=colour, **size, **edge)
        )

    def point(self, x: float, y: float, colour: str, tip: str, radius: float = 3.0) -> None:
        at = {"cx": self._across(x), "cy": self._down(y), "r": radius}
        self._marks.append(tag("circle", tag("title", tip), fill=colour, fill_opacity=0.75, **at))

    def line(
        self, points: Sequence[tuple[float, float]], colour: str, dashed: bool = False
    ) -> None:
        path = " ".join(f"{self._across(x):.1f},{self._down(y):.1f}" for x, y in points)
        dashes = "4 3" if dashed else "none"
        self._marks.append(
            tag("polyline", points=path, stroke=colour, fill="none", stroke_dasharray=dashes)
        )

    def label(self, x: float, y: float, text: str, before: bool = False, lift: float = 0.0) -> None:
        """Text just to the right of a place, or `before` it."""
        across = self._across(x) + (-7 if before else 7)
        self._text(across, self._down(y) + 4 - lift, text, "end" if before else "start")

    def svg(self) -> Markup:
        box = f"0 0 {self._width} {self._height + 48}"
        return tag("svg", *self._marks, viewBox=box, role="img", xmlns="http://www.w3.org/2000/svg")

    def _across(self, x: float) -> float:
        return self._left + self._x.share(x) * (self._width - self._left - 28)

    def _down(self, y: float) -> float:
        return 8 + (1 - self._y.share(y)) * self._height

    def _text(self, x: float, y: float, text: str, anchor: str) -> None:
        self._marks.append(tag("text", text, x=x, y=y, text_anchor=anchor))
