"""The binary records that the platform reads, so that its C parses no text.

A record is 64-bit words: its kind, its size in bytes, and its fields. A text or a list is an
offset and a length, and its contents follow. `native/platform/base/records.h` is this module's
output: python -m hetsched.broker.records
"""

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hetsched.home import replacing

MAX_DEVICES = 16
"""Sets of devices and of arguments are bits. Times are nanoseconds."""


# The set-up file


class Setup(NamedTuple):
    """Comes first."""

    daemon: str
    binaries: str


class Driver(NamedTuple):
    """One real device. Devices are numbered in the order of these."""

    id: str
    key: str
    library: str
    platform: str
    extensions: str
    uuid: bytes
    namesake: int
    position: int
    largest_group: int
    in_place_alignment: int
    has_images_in_place: int
    caches_builds: int
    timer_scale_ppb: int
    cores: Sequence[int]
    image_formats: Sequence[int]


class Prelude(NamedTuple):
    """Text that goes before each source that matches a POSIX pattern, on one device."""

    device: int
    pattern: str
    text: str


# From the daemon


class Lease(NamedTuple):
    """A queue may use a device. `covered` has pairs of a function and its time there."""

    id: int
    device: int
    ns: int
    idle_ns: int
    spare_ns: int
    stands_ns: int
    covered: Sequence[int]


class Help(NamedTuple):
    """A lease of a further device, which ends with the lease `lead`."""

    id: int
    device: int
    lead: int


class Recall(NamedTuple):
    """Shorter terms for a lease."""

    id: int
    ns: int
    idle_ns: int


class Times(NamedTuple):
    """What the history has measured of a shape, by device; 0 where it has nothing."""

    shape: int
    ns: Sequence[int]


class Prepare(NamedTuple):
    """Open this device, and build the program there."""

    program: int
    device: int


class Probe(NamedTuple):
    """Time a shape on this device. With `on_copies` that is a piece on copies of its data, or the
    whole launch if it cannot be cut and `may_be_whole`. Otherwise it is a real piece.
    """

    shape: int
    device: int
    on_copies: int
    may_be_whole: int


class Notice(NamedTuple):
    """For the user. An empty one answers a ping."""

    text: str


# From the planner


class Gathered(NamedTuple):
    """A source with its headers in it, and the options that it still needs."""

    id: int
    succeeded: int
    source: str
    options: str


class Ready(NamedTuple):
    """The program's file has more in it."""

    program: int


# A program's file, after a checksum


class Analysis(NamedTuple):
    """Comes first. `description` is a line for the daemon."""

    allowed: int
    why_barred: str
    description: bytes


class Function(NamedTuple):
    """A kernel. One without a name stands for all that have no record.

    It must run for `price_ns` before a plan for its pieces is worth what that has to build.
    """

    name: str
    arguments: int
    read_only: int
    steering: int
    alignment: int
    sees_groups: int
    is_pure: int
    is_tuned: int
    price_ns: int
    why_fixed: str
    why_whole: str


class Plan(NamedTuple):
    """How to run the launches of one shape whose arguments have the values in `depends`.

    `whole` and `pieces` have a `struct way` for each device, and `accesses` has `struct access`.
    """

    function: str
    id: int
    shape: Sequence[int]
    depends: Sequence[int]
    needs_capture: int
    whole: Sequence[int]
    pieces: Sequence[int]
    dimension: int
    slabs: int
    probe_slabs: int
    least_slabs: Sequence[int]
    accesses: Sequence[int]
    why_whole: str


Record = (
    Setup | Driver | Prelude | Lease | Help | Recall | Times | Prepare | Probe | Notice
    | Gathered | Ready | Analysis | Function | Plan
)  # fmt: skip
KINDS: tuple[type[Record], ...] = Record.__args__


def pack(*records: Record) -> bytes:
    return b"".join(map(_packed, records))


def _packed(record: Record) -> bytes:
    head, tail = list[int](), bytearray()
    start = 16 + sum(8 if kind is int else 16 for kind in type(record).__annotations__.values())
    for value in record:
        if isinstance(value, int):
            head.append(value)
            continue
        data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
        head += start + len(tail), len(data)
        tail += data + bytes(8 - len(data) % 8) if isinstance(data, bytes) else _words(data)
    return _words([KINDS.index(type(record)), start + len(tail), *head]) + tail


def _words(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}Q", *(number % 2**64 for number in numbers))


def unpack(data: bytes) -> Iterator[Record]:
    """The numbers in a list come back without their signs."""
    while data:
        number, size = struct.unpack_from("2Q", data)
        kind, words = KINDS[number], struct.iter_unpack("Q", data[16:size])
        values: list[Any] = []
        for type in kind.__annotations__.values():
            (value,) = next(words)
            if type in (str, bytes):
                value = data[value : value + next(words)[0]]
            elif type is not int:
                value = struct.unpack_from(f"{next(words)[0]}Q", data, value)
            values.append(value.decode(errors="surrogateescape") if type is str else value)
        yield kind(*values)
        data = data[size:]


def write_checked(path: Path, data: bytes) -> None:
    """As base/files.c reads it. Its folder is not made, since a user may have just deleted it."""
    with replacing(path) as file:
        file.write(_words([zlib.crc32(data)]) + data)


def read_checked(path: Path) -> bytes:
    """Nothing if it is missing or damaged."""
    with contextlib.suppress(OSError):
        if (data := path.read_bytes())[:8] == _words([zlib.crc32(data[8:])]):
            return data[8:]
    return b""


def c_header() -> str:
    kinds = {re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower(): kind for kind in KINDS}
    lines = ["// The output of python -m hetsched.broker.records, which describes these.", ""]
    lines += ["// clang-format off", f"enum {{ MAX_DEVICES = {MAX_DEVICES} }};", ""]
    lines += ["enum record_kind {", *(f"    {name.upper()}_RECORD," for name in kinds), "};", ""]
    layouts = []
    for name, kind in kinds.items():
        letters = {
            field: "n" if type is int else "t" if type in (str, bytes) else "l"
            for field, type in kind.__annotations__.items()
        }
        members = (
            f"    {'uint64_t' if letter == 'n' else 'struct span'} {field};"
            for field, letter in letters.items()
        )
        lines += [f"struct {name}_record {{", "    struct record record;", *members, "};", ""]
        layouts.append(f'    "{"".join(letters.values())}", \\')
    lines += ["// For each kind, a letter for each field: a number, a text or a list."]
    return "\n".join([*lines, "#define RECORD_LAYOUTS { \\", *layouts, "}"])


if __name__ == "__main__":
    print(c_header())
