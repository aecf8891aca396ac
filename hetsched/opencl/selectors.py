"""The language of `Runtime(devices=...)`, `HETSCHED_DEVICES` and `device=`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hetsched.core.values import Device
from hetsched.errors import UsageError

MAX_CORE = 8191
_EXAMPLE = "Write an id, a kind or a vendor, with optional cores, as in 'gpu,cpu@0-5'."
_CORES = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")

Selection = str | Sequence[str | Device] | Device | None


@dataclass(frozen=True, slots=True)
class Selector:
    word: str
    cores: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.word}@{format_cores(self.cores)}" if self.cores else self.word

    def matches(self, device: Device) -> bool:
        return self.word in (device.id, device.kind, device.vendor, "all")


def parse_selectors(selection: Selection) -> list[Selector]:
    """Read `gpu,cpu@0-3,6` or a list of such texts and devices."""
    if selection is None:
        return []
    items = [selection] if isinstance(selection, str | Device) else selection
    if not isinstance(items, Iterable) or not all(isinstance(i, str | Device) for i in items):
        raise UsageError(f"{selection!r} does not select devices. {_EXAMPLE}")
    text = ",".join(item.id if isinstance(item, Device) else item for item in items)
    selectors: list[Selector] = []
    for part in filter(None, map(str.strip, text.lower().split(","))):
        word, at, cores = (piece.strip() for piece in part.partition("@"))
        if _CORES.fullmatch(part) and selectors and selectors[-1].cores:
            last = selectors.pop()
            selectors.append(Selector(last.word, tuple(sorted({*last.cores, *_cores(part)}))))
        elif re.fullmatch(r"[\w.-]+", word):
            selectors.append(Selector(word, _cores(cores) if at else ()))
        else:
            raise UsageError(f"Cannot read the device selector {part!r}. {_EXAMPLE}")
    return selectors


def _cores(text: str) -> tuple[int, ...]:
    match = _CORES.fullmatch(text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
    if not first <= last <= MAX_CORE:
        raise UsageError(
            f"Cannot read the cores {text!r}. Write a number or a rising range up to {MAX_CORE}, "
            "as in cpu@0 or cpu@0-5."
        )
    return tuple(range(first, last + 1))


def format_cores(cores: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for core in sorted(cores):
        if runs and core == runs[-1][1] + 1:
            runs[-1][1] = core
        else:
            runs.append([core, core])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
