"""Columns of moments and of durations, as programs and people write them."""

import contextlib
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from dateutil import parser

from hetsched.errors import FormatError
from hetsched.replay import sheets
from hetsched.replay.workload import MAX_SECONDS

UNITS = {
    **{word: 1 / count for word, count in sheets.UNITS.items()},
    **dict.fromkeys(["minutes", "minute", "mins", "min", "m"], 60.0),
    **dict.fromkeys(["hours", "hour", "hrs", "hr", "h"], 3600.0),
    **dict.fromkeys(["days", "day", "d"], 86400.0),
}
"""In seconds."""
_MISSING = {"", "unknown", "none", "null", "nan", "nat", "n/a", "na", "#n/a", "-", "-1", "\\n"}
_MISSING |= {"unlimited", "partition_limit", "invalid"}
_BARE = re.compile(r"'?[-+\u2212]?[0-9.,][0-9.,'\u2019_\s]*(e[-+]?[0-9]+)?", re.IGNORECASE)
_CLOCK = re.compile(
    r"(?:(\d{1,6})(?:-|\s*d(?:ays?)?,?\s+))?(?:(\d{1,7}):)?(\d{1,7}):(\d\d?(?:[.,]\d+)?)", re.ASCII
)
_SPELLED = re.compile(r"([0-9]+(?:[.,][0-9]{1,2})?)\s*([a-z\u03bc]+)[\s,]*")
_NUMERIC_DATE = re.compile(r"(?<![0-9:])([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})\b")
_SPREADSHEET_DAYS = 32874, 73051
"""1990 and 2100, as a spreadsheet counts days."""
_EPOCH_SCALES = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3))
"""A count since 1970 that is so large is of nano-, micro- or milliseconds."""

Cell = tuple[int, str]
"""With its line."""


def is_missing(cell: str) -> bool:
    return len(cell) < 16 and cell.lower() in _MISSING


def is_bare(cell: str) -> bool:
    """Whether it is a number with no unit."""
    return _BARE.fullmatch(cell) is not None


class Reader:
    """A convention is taken from all the cells that show it, and never guessed."""

    def __init__(
        self, header: sheets.Header, source: str, moments: Sequence[Cell], others: Sequence[Cell]
    ) -> None:
        self._source, self._has_zone = source, set[bool]()
        moments = [cell for cell in moments if not is_missing(cell[1])]
        numbers = [cell for cell in moments if is_bare(cell[1])]
        if 0 < len(numbers) < len(moments):
            raise self._error(numbers[0], "is a number, and other times are dates. Use one form")
        bare = (text for _, text in (*numbers, *others) if is_bare(text))
        self._decimal = sheets.decimal_mark(bare, header, source)
        self._day_first = not numbers and self._is_day_first(moments)

    def moments(self, cells: Sequence[Cell], unit: float | None) -> list[float | None]:
        found = self._each(cells, self._moment)
        known = [(own, cell) for own, cell in zip(found, cells, strict=True) if own is not None]
        if not known or not is_bare(known[0][1][1]):
            return found
        least, most = min(known)[0], max(known)[0]
        if unit is None and _SPREADSHEET_DAYS[0] < least <= most < _SPREADSHEET_DAYS[1]:
            raise self._error(
                known[0][1],
                "could be a spreadsheet's days, or seconds. Put the unit in the header, as in "
                "'submit (days)', or format the column as dates",
            )
        unit = unit or next((scale for size, scale in _EPOCH_SCALES if most > size), 1.0)
        return [own and own * unit for own in found]

    def durations(
        self, cells: Sequence[Cell], unit: float | None, is_slurm: bool
    ) -> list[float | None]:
        def read(cell: Cell) -> float:
            if (seconds := self._duration(cell, unit or 1.0, is_slurm)) > MAX_SECONDS:
                raise self._error(
                    cell, "is too long. Put its unit in the header, as in 'time (ms)'"
                )
            return seconds

        return self._each(cells, read)

    def _each(self, cells: Sequence[Cell], read: Callable[[Cell], float]) -> list[float | None]:
        return [None if is_missing(cell[1]) else read(cell) for cell in cells]

    def _error(self, cell: Cell, why: str) -> FormatError:
        return FormatError(f"{self._source}, line {cell[0]}: {cell[1]!r:.60} {why}.")

    def _number(self, cell: Cell) -> float:
        return sheets.number(
            cell[1], self._decimal, "time", 2.0**63, f"{self._source}, line {cell[0]}"
        )

    def _is_day_first(self, cells: Sequence[Cell]) -> bool:
        shown: dict[bool, Cell] = {}
        doubtful: dict[tuple[str, ...], Cell] = {}
        for cell in cells:
            if cell[1][:4].isdecimal() or not (date := _NUMERIC_DATE.search(cell[1])):
                continue
            first, mark, second, year = date.groups()
            if mark == "-" and len(year) == 2:
                raise self._error(cell, "could begin or end with its year. Write it as 2026-03-31")
            if int(second) > 12 or int(first) > 12 or mark == ".":
                shown.setdefault(int(second) <= 12, cell)
            else:
                doubtful.setdefault(date.groups(), cell)
        if len(shown) == 2:
            raise self._error(shown[True], f"begins with the day, unlike line {shown[False][0]}")
        if not shown and len(doubtful) > 1:
            cell = next(iter(doubtful.values()))
            raise self._error(cell, "could begin with the day or the month. Write it as 2026-03-31")
        return True in shown

    def _moment(self, cell: Cell) -> float:
        if is_bare(text := cell[1]):
            return self._number(cell)
        moment = datetime.min
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            with contextlib.suppress(ValueError, OverflowError):
                day_first = self._day_first and not text[:4].isdecimal()
                moment = parser.parse(text[:100], default=moment, dayfirst=day_first, tzinfos=_zone)
        if moment.year < 1900:
            raise self._error(cell, "is not a date with a year. Write it as 2026-03-31 14:05:00")
        self._has_zone.add(moment.tzinfo is not None)
        if len(self._has_zone) == 2:
            raise self._error(cell, "differs from earlier times: give all a time zone, or none")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _duration(self, cell: Cell, unit: float, is_slurm: bool) -> float:
        if is_bare(text := cell[1].lower()):
            return self._number(cell) * unit
        if clock := _CLOCK.fullmatch(text):
            days, hours, minutes, seconds = (
                float(own.replace(",", ".")) for own in clock.groups("0")
            )
            if clock[2] is None and not is_slurm:
                raise self._error(cell, "could be hours or minutes. Write it as HH:MM:SS")
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        spelled = re.sub(r"^p(\w*?)t", r"\1", text[:100])  # as ISO 8601's P1DT2H
        parts = _SPELLED.findall(spelled)
        if _SPELLED.sub("", spelled) or any(word not in UNITS for _, word in parts):
            raise self._error(cell, "is not a duration. Write it in seconds, or as D-HH:MM:SS")
        return sum(float(count.replace(",", ".")) * UNITS[word] for count, word in parts)


def _zone(name: str | None, offset: int | None) -> int | None:
    """A name such as CST stands for several zones, so it is taken for the local time."""
    return offset
