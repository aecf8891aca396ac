"""Tables and Gantt charts for a terminal. Users' text is never read as markup or escapes."""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from hetsched.core.values import format_seconds
from hetsched.textfile import printable

_COLOURS = ("blue", "green", "yellow", "magenta", "cyan", "red")
_MARKS = string.ascii_uppercase + string.ascii_lowercase


class Bar(NamedTuple):
    """One job in a Gantt chart."""

    device: str
    name: str
    start: float
    end: float


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> Table:
    """The first `text_columns` are aligned left; the rest are figures, aligned right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    for i, heading in enumerate(headings):
        # A short name in the first column is never broken up.
        whole = i == 0 and all(len(row[0]) <= 24 for row in cells)
        side: Literal["left", "right"] = "left" if i < text_columns else "right"
        result.add_column(Text(heading), justify=side, overflow="fold", no_wrap=whole)
    for row in cells:
        result.add_row(*row)
    return result


def gantt(charts: Mapping[str, Sequence[Bar]], devices: Sequence[str], width: int) -> Text:
    """Several schedules on one time axis: a row per device, a letter per kernel."""
    names = sorted({bar.name for bars in charts.values() for bar in bars})
    marks = {
        name: (_MARKS[i] if i < len(_MARKS) else "#", f"black on {_COLOURS[i % len(_COLOURS)]}")
        for i, name in enumerate(names)
    }
    span = max((bar.end for bars in charts.values() for bar in bars), default=0.0) or 1.0
    margin = max(map(len, devices)) + 3
    cells = max(width - margin, 20)
    text = Text()
    for title, bars in charts.items():
        text.append(f"{printable(title)}\n", "bold")
        for device in devices:
            row: list[tuple[str, str]] = [(".", "dim")] * cells
            for bar in bars:
                if bar.device == device:
                    first, last = round(bar.start / span * cells), round(bar.end / span * cells)
                    row[first:last] = [marks[bar.name]] * (last - first)
            text.append(f"  {printable(device)}".ljust(margin))
            text.append_tokens([*row, ("\n", "")])
    text.append(" " * margin + "0" + format_seconds(span).rjust(cells - 1) + "\n")
    for name in names[: len(_MARKS)]:
        text.append_tokens([marks[name], (f"={printable(name)}  ", "")])
    return text
