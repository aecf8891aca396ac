"""Devices on which no program may start: drained ones, and cards that outsiders are using."""

import contextlib
import fcntl
import math
from collections.abc import Collection, Mapping
from pathlib import Path

from hetsched.core.values import Device
from hetsched.errors import UsageError
from hetsched.opencl import cards

LOOK_SECONDS = 0.25
"""An idle card's processes are read so often. NVML takes a millisecond or more for each card."""
DRAINED = "it is drained"
_FILE = "drained"


def _name(device: Device) -> str:
    """Ids of twin cards depend on which of them a process sees."""
    return device.chip or device.id


def drained(folder: Path, devices: Collection[Device]) -> list[str]:
    with contextlib.suppress(OSError), (folder / _FILE).open(errors="replace") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        names = file.read().split()
        return [device.id for device in devices if _name(device) in names]
    return []


def set_drained(folder: Path, devices: Collection[Device], is_drained: bool) -> None:
    try:
        with (folder / _FILE).open("a+", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            before, names = set(file.read().split()), set(map(_name, devices))
            if not is_drained:
                file.truncate(0)
            file.writelines(
                f"{name}\n" for name in (names - before if is_drained else before - names)
            )
    except OSError as error:
        raise UsageError(f"Cannot write {folder / _FILE}: {error.strerror}.") from None


class Bars:
    def __init__(self, folder: Path) -> None:
        self.reasons: dict[str, str] = {}
        """By device."""
        self._folder = folder
        self._outsiders: dict[str, tuple[float, list[int]]] = {}
        """By idle card: when it was looked at, and the processes that were found."""

    def forget(self, chips: Collection[str]) -> None:
        """These have been in use, so they must be looked at afresh."""
        for chip in chips:
            self._outsiders.pop(chip, None)

    def update(
        self, devices: Mapping[str, Device], busy: Collection[str], ours: set[int], now: float
    ) -> bool:
        """`busy` devices are granted, and `ours` are the clients. Says whether any has changed."""
        reasons = dict.fromkeys(drained(self._folder, devices.values()), DRAINED)
        self.forget(in_use := {devices[id].chip for id in busy if id in devices})
        for id, device in devices.items():
            if not (chip := device.chip) or chip in in_use or id in reasons:
                continue
            if now - self._outsiders.get(chip, (-math.inf,))[0] >= LOOK_SECONDS:
                card = cards.find(chip)
                self._outsiders[chip] = (
                    now,
                    sorted(cards.at_work(card).keys() - ours if card else ()),
                )
            if pids := self._outsiders[chip][1]:
                reasons[id] = f"process {pids[0]}, from outside the queue, is at work on it"
        has_changed, self.reasons = reasons.keys() != self.reasons.keys(), reasons
        return has_changed
