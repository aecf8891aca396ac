"""Text from outside: files as people really save them, and showing it safely."""

import codecs
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from hetsched.errors import FormatError, HetschedWarning, UsageError


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8 or UTF-16 with or without a BOM, else Windows-1252; line ends become `\\n`."""
    too_large = f"{path} is over the limit of {max_bytes >> 20} MiB. Split it into smaller files."
    try:
        if path.stat().st_size > max_bytes:
            raise FormatError(too_large)
        with path.open("rb") as file:
            # A pipe has no size, so the limit is checked again while reading.
            chunks, size = [], 0
            while chunk := file.read(1 << 20):
                chunks.append(chunk)
                if (size := size + len(chunk)) > max_bytes:
                    raise FormatError(too_large)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return _decode(b"".join(chunks)).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if len(data) >= 4 and data[1:4:2] == b"\0\0" and 0 not in data[0:4:2]:
        return data.decode("utf-16-le", errors="replace")
    try:
        # Not final: a file cut off inside a character is still UTF-8.
        return codecs.getincrementaldecoder("utf-8-sig")().decode(data, final=False)
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def json_lines(
    text: str, source: str, format: str, version: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects after a `{"format": ..., "version": ...}` line, each with its line number."""
    text = text.rstrip()
    last = text.count("\n") + 1
    checked = False
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.strip():
            continue
        try:
            record = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            if not checked:
                break
            if number < last:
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
