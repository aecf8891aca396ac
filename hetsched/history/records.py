"""The history's values, as they are handed in and out and exported."""

from typing import NamedTuple

import msgspec

from hetsched.core.records import Run
from hetsched.core.values import Device, Work


class Session(msgspec.Struct, frozen=True):
    """One `Runtime`, from creation to close."""

    uuid: str
    started: float
    """Seconds since the epoch."""
    policy: str
    devices: tuple[Device, ...]


class Batch(NamedTuple):
    session: Session
    runs: list[Run]


class Shape(NamedTuple):
    """What is known of one size of one kernel on one device."""

    work: Work
    variant: str
    device: str
    runs: int
    recent: list[float]
    """The latest kernel times, oldest first."""
    updated: float
