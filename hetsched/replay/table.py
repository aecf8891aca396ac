"""Runtime tables: CSV files of measured times."""

import re
from statistics import median

from hetsched.core.values import Device, Work
from hetsched.errors import FormatError
from hetsched.replay import sheets
from hetsched.replay.workload import (
    MAX_SECONDS,
    MIN_SECONDS,
    JobSpec,
    Machine,
    Phase,
    Timing,
    Workload,
)

_COLUMNS = ("kernel", "size", "device", "devicekind", "time")
_SHOWN = {"devicekind": "device_kind", "time": "seconds (or ms, us or ns)"}
_KINDS = ("cpu", "gpu", "accelerator")


def read_table(text: str, source: str) -> Workload:
    """A job is one (kernel, input, size). Repeated rows are repeated measurements."""
    header, positions, per_second = _find_header(text, source)
    rows = list(sheets.rows(text, header, source, positions, len(_COLUMNS)))
    if not rows:
        raise FormatError(f"{source} has no rows below its header, on line {header.line}.")
    for line, row in rows:
        if not all(row[:5]):
            empty = _COLUMNS[row.index("")]
            raise FormatError(
                f"{source}, line {line}: no value for {_SHOWN.get(empty, empty)}. Fill it in, "
                "or remove the row."
            )
    decimal = sheets.decimal_mark((row[4] for _, row in rows), header, source)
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
        items = sheets.number(size, decimal, "size", 2.0**63, where, whole=True)
        seconds = sheets.number(time, decimal, "time", MAX_SECONDS * per_second, where) / per_second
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


def _heading(word: str) -> tuple[str, float]:
    """A header cell's column, and for the time how many of its units make a second."""
    unit = re.sub(r"^(run|kernel)?time(in)?", "", word)
    return ("time", sheets.UNITS[unit]) if unit in sheets.UNITS else (word, 0.0)


def _find_header(text: str, source: str) -> tuple[sheets.Header, list[int], float]:
    """The first line that names all the columns, with their positions and the time's unit."""
    nearest: tuple[int, list[str]] = (1, list(_COLUMNS))
    for header in sheets.possible_headers(text):
        headings, where = list(map(_heading, header.words)), f"{source}, line {header.line}"
        names = [name if unit or name != "time" else "" for name, unit in headings]
        missing = [column for column in _COLUMNS if column not in names]
        if len(missing) < len(nearest[1]):
            nearest = (header.line, missing)
        if missing:
            continue
        for column in (*_COLUMNS[:-1], "input"):
            if names.count(column) > 1:
                raise FormatError(f"{where}: two columns are named {column}. Rename one.")
        # Among several time columns, the one in the largest unit.
        times = sorted((unit, i) for i, (_, unit) in enumerate(headings) if unit)
        if len(times) > 1 and times[0][0] == times[1][0]:
            raise FormatError(f"{where}: two columns hold the time. Rename one.")
        label = names.index("input") if "input" in names else -1
        return header, [*map(names.index, _COLUMNS[:-1]), times[0][1], label], times[0][0]
    line, missing = nearest
    raise FormatError(
        f"{source}, line {line}: no column {', '.join(_SHOWN.get(c, c) for c in missing)}. A "
        "runtime table is a CSV file with the header kernel,size,device,device_kind,seconds. A job "
        "log has a header with submit, and with duration or with start and end."
    )
