"""Where each managed array is, for the model of copies."""

from collections.abc import Iterable

from hetsched.core.records import Use
from hetsched.replay.workload import Machine

_HOST = ""
_ON_HOST = frozenset([_HOST])


class Residence:
    """An array starts on the host. Copies between devices go through the host."""

    def __init__(self) -> None:
        self._holders: dict[int, frozenset[str]] = {}

    def bytes_to_move(self, uses: Iterable[Use], machine: Machine) -> int:
        here, total = _place(machine), 0
        for array, nbytes, written in uses:
            if not array:  # a NumPy array goes there, and back if written, for each job
                total += 2 * nbytes if written else nbytes * (not machine.in_place)
            elif here not in (holders := self._holders.get(array, _ON_HOST)):
                total += nbytes * ((_HOST not in holders) + (here != _HOST))
        return total

    def ran(self, uses: Iterable[Use], machine: Machine) -> None:
        here = _place(machine)
        for array, _, written in uses:
            if array and written:
                self._holders[array] = frozenset([here])
            elif array and here not in (holders := self._holders.get(array, _ON_HOST)):
                self._holders[array] = holders | {here, _HOST}


def _place(machine: Machine) -> str:
    return _HOST if machine.in_place else machine.device.id
