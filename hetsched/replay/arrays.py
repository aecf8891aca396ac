"""The copies that a recorded job's arrays would need on each device."""

from collections.abc import Iterable

from hetsched.core.records import Use
from hetsched.core.residence import Residence
from hetsched.replay.workload import Machine

_HOST, _ANY_SIZE = "", 2**63


class Arrays:
    """An array starts on the host, and goes from one device to another through it."""

    def __init__(self) -> None:
        self._residences: dict[int, Residence[str]] = {}

    def bytes_to_move(self, uses: Iterable[Use], machine: Machine) -> int:
        here, total = _holder(machine), 0
        for array, nbytes, written in uses:
            if not array:  # a NumPy array goes there, and back if written, for each job
                total += 2 * nbytes if written else nbytes * (not machine.in_place)
                continue
            for lo, hi, holders in self._residence(array).missing(here, 0, nbytes):
                total += (hi - lo) * ((_HOST not in holders) + (here != _HOST))
        return total

    def ran(self, uses: Iterable[Use], machine: Machine) -> None:
        here = _holder(machine)
        for array, nbytes, written in uses:
            if array and written:
                self._residence(array).write(here, 0, nbytes)
            elif array and (residence := self._residence(array)).missing(here, 0, nbytes):
                residence.copy(_HOST, 0, nbytes)
                residence.copy(here, 0, nbytes)

    def _residence(self, array: int) -> Residence[str]:
        if array not in self._residences:
            self._residences[array] = Residence(_ANY_SIZE)
            self._residences[array].write(_HOST, 0, _ANY_SIZE)
        return self._residences[array]


def _holder(machine: Machine) -> str:
    return _HOST if machine.in_place else machine.device.id
