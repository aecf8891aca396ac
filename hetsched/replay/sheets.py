"""CSV files as people and spreadsheets save them: the header, the rows and the numbers."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hetsched.errors import FormatError

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_GROUPED = r"[1-9][0-9]{0,2}(%s[0-9]{3})+"
UNITS = {
    **dict.fromkeys(["seconds", "second", "secs", "sec", "s"], 1.0),
    **dict.fromkeys(["ms", "msec", "milliseconds"], 1e3),
    **dict.fromkeys(["us", "\u03bcs", "usec", "microseconds"], 1e6),
    **dict.fromkeys(["ns", "nanoseconds"], 1e9),
}
"""How many of each make a second."""


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def words(self) -> list[str]:
        """The cells in lower case, with only their letters and digits."""
        return [re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", c).lower()) for c in self.cells]


def possible_headers(text: str) -> Iterator[Header]:
    for line, content in enumerate(itertools.islice(io.StringIO(text), MAX_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            start = [content[:100_000].rstrip("\n")]
            reader = csv.reader(start, delimiter=delimiter, skipinitialspace=True)
            yield Header(line, delimiter, next(reader, []))


def clean(cell: str) -> str:
    if cell.isascii():
        return cell.strip()
    return unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b")


def rows(
    text: str,
    header: Header,
    source: str,
    positions: Sequence[int],
    needed: int,
    free: int | None = None,
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line, and its cells at these positions. Comments and repeated headers are skipped.

    A row that has the first `needed` of them is no comment. With a `free` column nothing is
    quoted, and that one may hold the delimiter.
    """
    lines, width = itertools.islice(io.StringIO(text), header.line, None), len(header.cells)
    quoting = csv.QUOTE_MINIMAL if free is None else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]
    line = header.line + 1
    try:
        for cells in reader:
            if free is not None and (more := len(cells) - width) > 0:
                cells[free : free + more + 1] = ["|".join(cells[free : free + more + 1])]
            row = [clean(cells[at]) if 0 <= at < len(cells) else "" for at in positions]
            is_comment = cells and cells[0].startswith("#") and not all(row[:needed])
            if any(map(clean, cells)) and cells != header.cells and not is_comment:
                if any(map(clean, cells[width:])):
                    raise FormatError(
                        f"{source}, line {line}: more cells than the header has. Put quotes around "
                        f"values that contain {header.delimiter!r}."
                    )
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"{source}, line {line}: {error}. Look for an unclosed quote.") from None


def decimal_mark(times: Iterable[str], header: Header, source: str) -> str:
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
    if doubtful and ("," in doubtful) != (header.delimiter == ";"):
        raise FormatError(
            f"{source}, from line {header.line + 1}: a time such as {doubtful} could have a "
            "decimal or a thousands separator. Write the times without thousands separators, and "
            "with four decimals."
        )
    return "," if "," in doubtful else "."


def number(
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
