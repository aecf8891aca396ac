"""Text from outside: files as people really save them, and showing it safely."""

import contextlib
import io
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from hetsched.errors import FormatError, HetschedWarning, UsageError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
"""What editors and spreadsheets save. Among more, short files are misjudged."""
MAX_LINE_BYTES = 16 << 20


def read_bytes(path: Path, max_bytes: int) -> bytes:
    with _opened(path, max_bytes) as file:
        # A pipe has no size, so the limit is checked again while reading.
        data: bytes = file.read(max_bytes + 1)
    _check_size(path, len(data), max_bytes)
    return data


def read_text(path: Path, max_bytes: int) -> str:
    """Line ends become `\\n`."""
    import chardet

    data = read_bytes(path, max_bytes)
    encoding = chardet.detect(data, max_bytes=max_bytes, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise FormatError(f"{path} is not text. Name a text file, or save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(data), encoding, "replace").read().rstrip("\x1a")


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Of JSON, without holding the file in memory."""
    with _opened(path, max_bytes) as file:
        size, text = 0, io.TextIOWrapper(file, json.detect_encoding(file.peek()), "replace")
        while line := text.readline(MAX_LINE_BYTES + 1):
            _check_size(f"A line of {path}", len(line), MAX_LINE_BYTES)
            _check_size(path, size := size + len(line), max_bytes)
            yield line.rstrip("\x1a")


@contextlib.contextmanager
def _opened(path: Path, max_bytes: int) -> Iterator[Any]:
    try:
        _check_size(path, path.stat().st_size, max_bytes)
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _check_size(path: Path | str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise FormatError(
            f"{path} is over the limit of {max_bytes >> 20} MiB. Split it into smaller files."
        )


def json_lines(
    lines: Iterable[str], source: str, format: str, version: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects after a `{"format": ..., "version": ...}` line, each with its line number."""
    checked, numbered = False, enumerate(lines, 1)
    for number, line in numbered:
        if not line.strip():
            continue
        try:
            record = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            if not checked:
                break
            if any(later.strip() for _, later in numbered):
                raise FormatError(
                    f"{source}, line {number}: not a JSON object ({error})."
                ) from None
            message = f"{source} is cut off in its last line, {number}, which was left out."
            warnings.warn(message, HetschedWarning, stacklevel=2)
            return
        if checked:
            yield number, record
        elif (found := record.get("format")) != format:
            if found in ("hetsched-trace", "hetsched-history"):
                reader = "replay" if found == "hetsched-trace" else "history import"
                raise FormatError(f"{source} is a {found} file. Use `hetsched {reader}` on it.")
            break
        elif record.get("version") not in range(1, version + 1):
            raise FormatError(
                f"{source} has format version {record.get('version')!r}, and this hetsched reads "
                f"up to {version}. Upgrade hetsched."
            )
        checked = True
    if not checked:
        raise FormatError(f'{source} does not start with a line that has "format": "{format}".')


def printable(text: str) -> str:
    """With control characters spelled out, so that they cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
