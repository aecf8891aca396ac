"""Which cards and cores each running program holds, and beside whom it has run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.core.jobs import Job
from hetsched.core.values import Cost, Device, Needs


class Place(NamedTuple):
    """Cards by their ids, and cores by their numbers."""

    cards: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()

    def units(self, devices: Mapping[str, Device]) -> list[str]:
        """As in `Device.resources`."""
        chips = [unit for id in self.cards for unit in devices[id].resources]
        return [*chips, *map(core_unit, self.cores)]


def core_unit(core: int) -> str:
    return f"core {core}"


@dataclass(eq=False, slots=True)
class Booking:
    job: Job
    device: Device
    cost: Cost
    needs: Needs
    place: Place
    held: list[str]
    """Units that no device may use meanwhile. Empty if the job is in its device's queue."""
    busy: list[str]
    """Cores that it is expected to keep busy. Only programs that ask for cores keep off them."""
    start: float
    end: float
    """As predicted."""
    beside: dict[str, float] = field(default_factory=dict)
    """Seconds for which each other program has shared its card."""
    shared_seconds: float = 0.0
    """For which any has."""


class Bookings:
    def __init__(self) -> None:
        self.of: dict[Job, Booking] = {}
        self.holders: dict[str, list[Booking]] = {}
        """By unit. There are several where a card is shared."""
        self._counted_until = 0.0

    def add(self, booking: Booking) -> None:
        self.count_sharing(booking.start)
        self.of[booking.job] = booking
        for unit in booking.held:
            self.holders.setdefault(unit, []).append(booking)

    def remove(self, job: Job, now: float) -> None:
        self.count_sharing(now)
        for unit in (booking := self.of.pop(job)).held:
            self.holders[unit].remove(booking)
            if not self.holders[unit]:
                del self.holders[unit]

    def on(self, device: Device) -> list[Booking]:
        """Those that hold any of its hardware."""
        if not self.holders:
            return []
        found = (booking for unit in device.resources for booking in self.holders.get(unit, ()))
        return list(dict.fromkeys(found))

    def count_sharing(self, now: float) -> None:
        seconds, self._counted_until = max(now - self._counted_until, 0.0), now
        for booking in (own for own in self.of.values() if own.needs.shares):
            others = [other for other in self.on(booking.device) if other is not booking]
            booking.shared_seconds += seconds * bool(others)
            for kernel in (other.job.work.kernel for other in others):
                booking.beside[kernel] = booking.beside.get(kernel, 0.0) + seconds
