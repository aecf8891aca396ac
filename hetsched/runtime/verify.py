"""`Runtime(verify=True)`: a kernel's first result on each device is checked against another's."""

from collections.abc import Sequence

import numpy as np

from hetsched.core.jobs import Grant
from hetsched.errors import DriverError, VerificationError
from hetsched.kernel.types import Pointer, Vector
from hetsched.runtime.dtypes import scalar_dtype
from hetsched.runtime.launch import Launch, outputs
from hetsched.runtime.operands import Operand, scratch_replica
from hetsched.runtime.station import Replica, Station
from hetsched.runtime.storage import Storage
from hetsched.runtime.tasks import Retry
from hetsched.tuning.matching import difference


class VerifiedLaunch(Launch):
    """Takes three grants: the device is chosen, another computes the reference, the first runs."""

    verified: set[str]
    """The devices on which this kernel has passed."""
    _target = ""
    _reference: tuple[str, dict[Operand, np.ndarray]] | None = None

    def candidates(self) -> Sequence[str]:
        if self._target in self.left_out or self._target in self.engine.set_aside:
            self._target, self._reference = "", None
        if not self._target:
            return super().candidates()
        return [self._target] if self._reference else self._referees(self._target) or [self._target]

    def accepts(self, device: str) -> bool:
        return bool(self._target) or super().accepts(device)

    def why_not(self, grant: Grant) -> dict[str, str]:
        return self.left_out if self._target else super().why_not(grant)

    def start_in_caller(self, grant: Grant) -> bool:
        return False

    def run(self, grant: Grant) -> None:
        assert grant.device is not None
        here = grant.device.id
        if not self._target and grant.costs and here not in self.verified and self._referees(here):
            self._target = here
            raise Retry
        if self._target and here != self._target:
            try:
                self._reference = (here, self._on_copies(self.engine.stations[here]))
            except DriverError as error:
                raise Retry(error) from None
            raise Retry
        super().run(grant)
        if self._reference is not None:
            referee, expected = self._reference
            for use, theirs in expected.items():
                dtype = use.array.dtype.newbyteorder("=")  # type: ignore[attr-defined]
                ours, theirs = use.contents().view(dtype), theirs.view(dtype)
                if problem := difference(*(self._unpadded(use, x) for x in (ours, theirs))):
                    raise VerificationError(
                        f"{self.name} gives different results on {here} and {referee}: "
                        f"'{use.name}' "
                        f"{problem}. Look for a race, a missing barrier or an assumed "
                        "work-group size."
                    )
            self.verified.update((here, referee))

    def _unpadded(self, use: Operand, values: np.ndarray) -> np.ndarray:
        """Without the fourth lane of three-element vectors, where a device may put anything."""
        type = next(param.type for param in self.info.params if param.name == use.name)
        if isinstance(type, Pointer) and isinstance(type.target, Vector) and type.target.count == 3:
            return values.view(scalar_dtype(type.target.element)).reshape(-1, 4)[:, :3]
        return values

    def _referees(self, target: str) -> list[str]:
        """The other devices that can run it, those already trusted if there are any."""
        unable = {target, *self.left_out, *self.engine.set_aside}
        able = [
            id
            for id in self.engine.stations
            if id not in unable and (id not in self.builds.results or self.fits(id))
        ]
        return [id for id in able if id in self.verified] or able

    def _on_copies(self, station: Station) -> dict[Operand, np.ndarray]:
        station.clock += 1
        copies: dict[Operand, tuple[Storage, Replica]] = {}
        shared: dict[object, Operand] = {}
        for managed in self.managed:
            if managed.written:
                # Both devices must start from the same bytes, even where none were ever set.
                managed.storage.on_host(managed.region, to_change=True)
                managed.storage.before_host_write(managed.region)
        for _, use in self.bound.operands:
            twin = shared.setdefault((getattr(use, "region", use), use.layout), use)
            copies[use] = copies.get(twin) or scratch_replica(use.contents(), station, use.layout)
        station.driver.wait(
            self.start_kernel(station, {use: copy[1] for use, copy in copies.items()})
        )
        for storage, replica in (copies[use] for use in outputs(self.bound)):
            storage.written_on_device(storage.whole, replica)
            storage.on_host(storage.whole)
        return {use: copies[use][0].whole.host for use in outputs(self.bound)}

    def drop_references(self) -> None:
        super().drop_references()
        self._reference = None
