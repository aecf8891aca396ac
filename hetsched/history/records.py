"""The history's values, as they are handed in and out and exported."""

from typing import Annotated, NamedTuple

import msgspec

from hetsched.core.records import Run
from hetsched.core.values import Device, Work
from hetsched.predict.correction import Sketch

Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
"""Seconds since the epoch."""


class Session(msgspec.Struct, frozen=True):
    """One `Runtime`, from creation to close."""

    uuid: str
    started: Moment
    policy: str
    devices: tuple[Device, ...]
    in_place: tuple[str, ...] = ()
    """Ids of the devices that worked directly on host memory."""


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
    updated: Moment


class Sketched(NamedTuple):
    work: Work
    device: str
    sketch: Sketch


class Copies(NamedTuple):
    """A device's latest transfers, as bytes and seconds."""

    device: str
    recent: list[tuple[Annotated[int, msgspec.Meta(gt=0)], Annotated[float, msgspec.Meta(ge=0)]]]


def work_text(work: Work) -> str:
    """4 and 4.0 are one size, so they must be one text."""
    trips, scalars = tuple(map(float, work.trips)), tuple(map(float, work.scalars))
    plain = work._replace(items=float(work.items), trips=trips, scalars=scalars)
    return msgspec.json.encode(plain).decode()
