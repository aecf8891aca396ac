"""Runtime tables: CSV files of measured times, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from hetsched.core.values import Device, Work
from hetsched.errors import FormatError
from hetsched.replay.workload import (
    MAX_JOBS,
    MAX_SECONDS,
    MIN_SECONDS,
    JobSpec,
    Machine,
    Phase,
    Timing,
    Workload,
)

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_UNITS = {
    **dict.fromkeys(["seconds", "second", "secs", "sec", "s"], 1.0),
    **dict.fromkeys(["ms", "msec", "milliseconds"], 1e3),
    **dict.fromkeys(["us", "\u03bcs", "usec", "microseconds"], 1e6),
    **dict.fromkeys(["ns", "nanoseconds"], 1e9),
}
_COLUMNS = ("kernel", "size", "device", "devicekind", "time")
_SHOWN = {"devicekind": "device_kind", "time": "seconds (or ms, us or ns)"}
_KINDS = ("cpu", "gpu", "accelerator")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_GROUPED = r"[1-9][0-9]{0,2}(%s[0-9]{3})+"


@dataclass(frozen=True, slots=True)
class _Layout:
    line: int
    delimiter: str
    columns: dict[str, int]
    per_second: float
    header: list[str]


def read_table(text: str, source: str) -> Workload:
    """A job is one (kernel, input, size). Repeated rows are repeated measurements."""
    if text.count("\n") > MAX_JOBS + MAX_TITLE_LINES:
        raise FormatError(
            f"{source} is over the limit of {MAX_JOBS:,} lines. Keep fewer runs of each job."
        )
    layout = _find_header(text, source)
    rows = list(_rows(text, layout, source))
    if not rows:
        raise FormatError(f"{source} has no rows below its header, on line {layout.line}.")
    decimal = _decimal_mark([row[4] for _, row in rows], layout, rows[0][0], source)
    samples: dict[Work, dict[str, list[float]]] = {}
    kinds: dict[str, tuple[str, int]] = {}
    spellings: dict[str, str] = {}
    for line, (kernel, size, device, kind, time, label) in rows:
        where = f"{source}, line {line}"
        if (kind := kind.lower()) not in _KINDS:
            raise FormatError(
                f"{where}: the device_kind {kind!r} is not one of {', '.join(_KINDS)}."
            )
        device = spellings.setdefault(device.casefold(), device)
        first_kind, first_line = kinds.setdefault(device, (kind, line))
        if kind != first_kind:
            raise FormatError(
                f"{where}: {device} is a {kind} here but a {first_kind} on line {first_line}."
            )
        items = _number(size, decimal, "size", 2.0**63, where, whole=True)
        seconds = (
            _number(time, decimal, "time", MAX_SECONDS * layout.per_second, where)
            / layout.per_second
        )
        times = samples.setdefault(
            Work(kernel, kernel, items, global_size=(int(items),), label=label), {}
        )
        # Rounded, so that the same time in another unit is the same number.
        times.setdefault(device, []).append(max(float(f"{seconds:.13g}"), MIN_SECONDS))
    machines = [
        Machine(Device(id, id, kind, frozenset([id]), id)) for id, (kind, _) in kinds.items()
    ]
    jobs = [
        JobSpec(Timing(work, times, {device: median(t) for device, t in times.items()}))
        for work, times in samples.items()
    ]
    return Workload(source, machines, [[Phase(jobs)]])


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b")


def _heading(cell: str) -> tuple[str, float]:
    """A header cell's column, and for the time how many of its units make a second."""
    word = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell).lower())
    unit = re.sub(r"^(run|kernel)?time(in)?", "", word)
    return ("time", _UNITS[unit]) if unit in _UNITS else (word, 0.0)


def _find_header(text: str, source: str) -> _Layout:
    """The first line that names all the columns; failing that, say what the nearest one lacks."""
    nearest: tuple[int, list[str]] = (1, list(_COLUMNS))
    for line, content in enumerate(itertools.islice(io.StringIO(text), MAX_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader(
                    [content[:100_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True
                ),
                [],
            )
            headings = [_heading(cell) for cell in cells]
            names = [name if unit or name != "time" else "" for name, unit in headings]
            missing = [column for column in _COLUMNS if column not in names]
            if len(missing) < len(nearest[1]):
                nearest = (line, missing)
            if missing:
                continue
            for column in (*_COLUMNS[:-1], "input"):
                if names.count(column) > 1:
                    raise FormatError(
                        f"{source}, line {line}: two columns are named {column}. Rename one."
                    )
            columns = {name: names.index(name) for name in (*_COLUMNS, "input") if name in names}
            # Among several time columns, the one in the largest unit.
            times = sorted((unit, i) for i, (_, unit) in enumerate(headings) if unit)
            if len(times) > 1 and times[0][0] == times[1][0]:
                raise FormatError(f"{source}, line {line}: two columns hold the time. Rename one.")
            per_second, columns["time"] = times[0]
            return _Layout(line, delimiter, columns, per_second, cells)
    line, missing = nearest
    raise FormatError(
        f"{source}, line {line}: no column {', '.join(_SHOWN.get(c, c) for c in missing)}. "
        "A runtime "
        "table is a CSV file with the header kernel,size,device,device_kind,seconds."
    )


def _rows(text: str, layout: _Layout, source: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line, and its cells in the order of `_COLUMNS` followed by the input."""
    lines = itertools.islice(io.StringIO(text), layout.line, None)
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
    positions = [layout.columns.get(column, -1) for column in (*_COLUMNS, "input")]
    line = layout.line + 1
    try:
        for cells in reader:
            row = [_clean(cells[at]) if 0 <= at < len(cells) else "" for at in positions]
            comment = cells and cells[0].startswith("#") and not all(row[:5])
            if any(map(_clean, cells)) and cells != layout.header and not comment:
                if any(map(_clean, cells[len(layout.header) :])):
                    raise FormatError(
                        f"{source}, line {line}: more cells than the header has. Put quotes around "
                        f"values that contain {layout.delimiter!r}."
                    )
                if not all(row[:5]):
                    empty = _COLUMNS[row.index("")]
                    raise FormatError(
                        f"{source}, line {line}: no value for {_SHOWN.get(empty, empty)}. "
                        "Fill it in, "
                        "or remove the row."
                    )
                yield line, row
            line = layout.line + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"{source}, line {line}: {error}. Look for an unclosed quote.") from None


def _decimal_mark(times: list[str], layout: _Layout, line: int, source: str) -> str:
    """Take it from the times that can be read only one way, and never guess where none can."""
    doubtful = ""
    for time in times:
        marks = re.sub("[^.,]", "", time)
        if not marks:
            continue
        if not re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", time):
            repeated = len(marks) > 1 and len(set(marks)) == 1
            return ",."[marks[0] == ","] if repeated else marks[-1]
        doubtful = doubtful or time
    # Left: 1.234 or 1,234. Each is plain where the delimiter belongs to the same convention.
    if doubtful and ("," in doubtful) != (layout.delimiter == ";"):
        raise FormatError(
            f"{source}, from line {line}: a time such as {doubtful} could have a decimal or a "
            "thousands separator. Write the times without thousands separators, and with "
            "four decimals."
        )
    return "," if "," in doubtful else "."


def _number(
    cell: str, decimal: str, what: str, limit: float, where: str, whole: bool = False
) -> float:
    text = cell
    if not _NUMBER.fullmatch(text) or (decimal == "," and "." in text):
        text = text.replace("\u2212", "-").lstrip("'")
        groups = "[ \xa0\u202f\u2009'\u2019_%s]" % (",." if whole else ",."[decimal == ","])
        if grouped := re.match(_GROUPED % groups + r"(?![0-9])", text):
            text = re.sub("[^0-9]", "", grouped[0]) + text[grouped.end() :]
        text = text.replace(",", ".") if decimal == "," or whole else text
    elif whole and re.fullmatch(_GROUPED % r"\.", text) and not text.endswith(".000"):
        text = text.replace(".", "")
    if not _NUMBER.fullmatch(text):
        raise FormatError(f"{where}: the {what} {cell!r:.60} is not a number.")
    value = float(text)
    if not 0 <= value <= limit:
        raise FormatError(
            f"{where}: the {what} {cell:.60} is {'negative' if value < 0 else 'too large'}."
        )
    return value
