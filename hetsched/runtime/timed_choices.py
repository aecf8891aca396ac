"""A user's timings of some configurations of a kernel: a CSV file, or Kernel Tuner's cache."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hetsched.errors import FormatError
from hetsched.replay import sheets
from hetsched.textfile import read_bytes, read_text

MAX_BYTES = 256 << 20
_MAX_SECONDS = 1e6
"""Kernel Tuner has marked failures with a time of 1e20."""
_VALUE = re.compile(r"[\w.+-]+")
_SIZES = ("local", "block")


class Timed(NamedTuple):
    macros: dict[str, str]
    local: str
    """As `--local` takes it; empty if the file has no such column."""
    seconds: float


def read_timed(path: Path, text: str) -> list[Timed]:
    """`text` is the kernel's source and its sizes. Columns that it does not name are ignored."""
    is_cache = path.name.lower().endswith((".json", ".json.gz"))
    words = set(re.findall(r"\w+", text))
    rows = list(_from_cache(path, words) if is_cache else _from_sheet(path, words))
    if not rows:
        raise FormatError(f"{path} holds no time. Give it a row for each measured configuration.")
    return rows


def _from_cache(path: Path, words: set[str]) -> Iterator[Timed]:
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(path, "rt") as file:
                text = file.read(MAX_BYTES)
        else:
            text = (data := read_bytes(path, MAX_BYTES)).decode(json.detect_encoding(data))
        # While Kernel Tuner runs, and after it is interrupted, the file lacks its last braces.
        text = text.rstrip("\x1a \t\r\n")
        whole: Any = json.loads(text[:-1] + "}}" if text.endswith(",") else text)
        names = [name for name in whole["tune_params_keys"] if name in words]
        for row in whole["cache"].values():
            if isinstance(time := row["time"], int | float) and 0 < time < _MAX_SECONDS * 1e3:
                macros = {name: _value(str(row[name]), name, str(path)) for name in names}
                yield Timed(macros, "", time / 1e3)
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(
            f"{path} is not a cache of Kernel Tuner ({error}). Name one, or a CSV file."
        ) from None


def _from_sheet(path: Path, words: set[str]) -> Iterator[Timed]:
    text, spellings = read_text(path, MAX_BYTES), {word.lower(): word for word in words}
    for header in sheets.possible_headers(text):
        # A bare `time` is in milliseconds, as Kernel Tuner's results are.
        units = [sheets.UNITS.get(re.sub("^time(in)?", "", w) or "ms") for w in header.words]
        times = [at for at, unit in enumerate(units) if unit and header.words[at]]
        cells = [sheets.clean(cell) for cell in header.cells]
        named = {
            at: cell.lower()
            if cell.lower() in _SIZES
            else cell
            if cell in words
            else spellings[cell.lower()]
            for at, cell in enumerate(cells)
            if at not in times[-1:] and (cell.lower() in _SIZES or cell.lower() in spellings)
        }
        if times and named:
            break
    else:
        raise FormatError(
            f"{path} needs a header with the kernel's macros or `local`, and with `seconds` or "
            "`ms`, as in TILE,local,ms."
        )
    rows = list(sheets.rows(text, header, str(path), [times[-1], *named], 1 + len(named)))
    mark, unit = (
        sheets.decimal_mark((row[0] for _, row in rows), header, str(path)),
        units[times[-1]],
    )
    assert unit
    for line, (time, *values) in rows:
        where, given = f"{path}, line {line}", dict(zip(named.values(), values, strict=True))
        local = given.pop("local", "") or given.pop("block", "")
        if not (seconds := sheets.number(time, mark, "time", _MAX_SECONDS * unit, where) / unit):
            raise FormatError(f"{where}: the time is zero. Measure it more finely.")
        yield Timed(
            {name: _value(cell, name, where) for name, cell in given.items()}, local, seconds
        )


def _value(cell: str, name: str, where: str) -> str:
    if not _VALUE.fullmatch(cell := re.sub(r"^'|(?<=\d)[.,]0+$", "", cell)):
        raise FormatError(f"{where}: {name} is {cell!r:.40}. Give it a number or a word.")
    return {"True": "1", "False": "0"}.get(cell, cell)
