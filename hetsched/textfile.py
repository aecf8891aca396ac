"""Text from outside: files as people really save them, and showing it safely."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from hetsched.errors import FormatError, HetschedWarning, UsageError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
"""What editors and spreadsheets save. Among more, short files are misjudged."""
_STREAM_HEAD_BYTES = 4 << 20
"""So much of a file that is read line by line is looked at for its encoding."""


def read_text(path: Path, max_bytes: int) -> str:
    """Line ends become `\\n`."""
    with _opened(path, max_bytes) as file:
        # A pipe has no size, so the limit is checked again while reading.
        data = file.read(max_bytes + 1)
    _check_size(path, len(data), max_bytes)
    return io.TextIOWrapper(io.BytesIO(data), _encoding(data), "replace").read().rstrip("\x1a")


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Like `read_text`, without holding the file in memory."""
    with _opened(path, max_bytes) as file:
        size, text = 0, io.TextIOWrapper(file, _encoding(file.peek()), "replace")
        while line := text.readline(max_bytes + 1):
            _check_size(path, size := size + len(line), max_bytes)
            yield line.rstrip("\x1a")


def _encoding(data: bytes) -> str:
    if data.isascii() and 0 not in data:
        return "utf-8"  # chardet takes 0.1 s to start, as long as loading a whole program does
    import chardet

    return (
        chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
        or "utf-8"
    )


@contextlib.contextmanager
def _opened(path: Path, max_bytes: int) -> Iterator[Any]:
    try:
        _check_size(path, path.stat().st_size, max_bytes)
        with io.BufferedReader(io.FileIO(path), _STREAM_HEAD_BYTES) as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _check_size(path: Path, size: int, max_bytes: int) -> None:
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
