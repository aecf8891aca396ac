"""`Runtime(verify=True)`: a kernel's first result on each device is checked against another's."""

from collections.abc import Sequence

import numpy as np

from hetsched.core.jobs import Grant
from hetsched.errors import DriverError, VerificationError
from hetsched.execution.jobs.tasks import Retry
from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.launch import Launch
from hetsched.kernel.types import Pointer, Type, Vector
from hetsched.memory.device import OpenDevice
from hetsched.memory.dtypes import scalar_dtype
from hetsched.memory.matching import difference
from hetsched.memory.operands import Borrowed, Managed, aligned_copy


class VerifiedLaunch(Launch):
    """Takes three grants: the device is chosen, another computes the reference, the first runs."""

    verified: set[str]
    """The devices on which this kernel has passed."""
    _target = ""
    _reference: tuple[str, dict[int, np.ndarray]] | None = None

    def candidates(self) -> Sequence[str]:
        if self._target in self.left_out or self._target in self.context.set_aside:
            self._target, self._reference = "", None
        if not self._target:
            return super().candidates()
        return [self._target] if self._reference else self._referees(self._target) or [self._target]

    def accepts(self, device: str) -> bool:
        return bool(self._target) or super().accepts(device)

    def why_not(self) -> dict[str, str]:
        return self.left_out if self._target else super().why_not()

    def run(self, grant: Grant) -> None:
        assert grant.device is not None
        here = grant.device.id
        if not self._target and grant.costs and here not in self.verified and self._referees(here):
            self._target = here
            raise Retry
        if self._target and here != self._target:
            try:
                self._reference = (here, self._on_copies(self.context.devices[here]))
            except DriverError as error:
                raise Retry(error) from None
            raise Retry
        super().run(grant)
        if self._reference is not None:
            referee, expected = self._reference
            operands = dict(self.bound.operands)
            for position, theirs in expected.items():
                use, param = operands[position], self.info.params[position]
                dtype = self.bound.array(position, use).dtype.newbyteorder("=")
                ours, theirs = use.contents().view(dtype), theirs.view(dtype)
                if problem := difference(*(_unpadded(param.type, x) for x in (ours, theirs))):
                    raise VerificationError(
                        f"{self.name} gives different results on {here} and {referee}: "
                        f"'{param.name}' "
                        f"{problem}. Look for a race, a missing barrier or an assumed "
                        "work-group size."
                    )
            self.verified.update((here, referee))

    def _referees(self, target: str) -> list[str]:
        """The other devices that can run it, those already trusted if there are any."""
        unable = {target, *self.left_out, *self.context.set_aside}
        able = [
            id
            for id in self.context.devices
            if id not in unable and (id not in self.builds.results or self.fits(id))
        ]
        return [id for id in able if id in self.verified] or able

    def _on_copies(self, target: OpenDevice) -> dict[int, np.ndarray]:
        """Run it on copies of its arrays, and return the outputs by position."""
        bound, copies = Bound(self.values), dict[object, Borrowed]()
        bound.plain = self.bound.plain
        for position, use in self.bound.operands:
            contents = aligned_copy(use.contents())
            if isinstance(use, Managed) and use.written:
                # Both devices must start from the same bytes, even where none were ever set.
                use.storage.written_on_host(use.region)
            fresh = Borrowed("a copy", contents, use.written, use.layout)
            copy = copies.setdefault((getattr(use, "region", use), use.layout), fresh)
            copy.written |= use.written
            bound.operands.append((position, copy))
        bound.borrowed = list(copies.values())
        twin = Launch(self.context, self.info, self.builds, self.grid, bound, self.work)
        twin.run(Grant(twin, target.device, 0.0, "", {}))
        outputs = ((i, use) for i, use in bound.operands if self.info.params[i].written)
        return {position: use.contents() for position, use in outputs}

    def drop_references(self) -> None:
        super().drop_references()
        self._reference = None


def _unpadded(type: Type, values: np.ndarray) -> np.ndarray:
    """Without the fourth lane of three-element vectors, where a device may put anything."""
    if isinstance(type, Pointer) and isinstance(type.target, Vector) and type.target.count == 3:
        return values.view(scalar_dtype(type.target.element)).reshape(-1, 4)[:, :3]
    return values
