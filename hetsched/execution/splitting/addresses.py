"""What a kernel's addresses prove about its launches. Each proof is made once, and kept."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.grid import Grid
from hetsched.execution.launches.sizes import Sizes
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.kernel.types import Pointer, Scalar
from hetsched.memory.operands import Borrowed, Managed

if TYPE_CHECKING:
    from hetsched.kernel.reach import Call

LEAST_SAVED_BYTES = 1 << 16
"""Not uploading a smaller output saves less than looking up the proof costs."""
_FREE_PROOFS, _BYTES_WORTH_A_PROOF = 16, 1 << 24
"""A proof takes a few milliseconds, as uploading so many bytes does. A kernel gets so many in the
hope that its launches repeat."""
_KEPT = 256


class Addresses:
    """One for a kernel."""

    def __init__(self, program: ProgramInfo, info: KernelInfo) -> None:
        self._program, self._info = program, info
        self.is_one_tree = info.is_one_tree
        params = list(enumerate(info.params))
        self.outputs = [
            i
            for i, p in params
            if isinstance(p.type, Pointer) and p.written and not p.read and self.is_one_tree
        ]
        self._integers = [
            (i, p.type.kind == "i")
            for i, p in params
            if isinstance(p.type, Scalar) and p.type.kind != "f"
        ]
        self._overwritten: dict[object, frozenset[int]] = {}
        self.accesses = functools.lru_cache(_KEPT)(self._accesses)

    def call(self, grid: Grid, local_size: Sizes | None, values: Sequence[Any]) -> "Call":
        from hetsched.kernel.reach import Call

        integers = [(i, int.from_bytes(values[i], "little", signed=s)) for i, s in self._integers]
        return Call(self._info.name, grid.global_size, local_size, grid.offset, tuple(integers))

    def spare_uploads(self, grid: Grid, bound: Bound) -> None:
        """Mark the outputs that the launch overwrites whole as needing none of their contents."""
        arrays = [getattr(use, "storage", use) for _, use in bound.operands]
        outputs = {
            at: (i, bound.array(i, use).nbytes)
            for at, (i, use) in enumerate(bound.operands)
            if i in self.outputs and arrays.count(arrays[at]) == 1
        }
        saved = sum(nbytes for _, nbytes in outputs.values())
        if saved < LEAST_SAVED_BYTES:
            return
        call = self.call(grid, grid.shared_local or None, bound.values)
        if (found := self._overwritten.get(key := (call, *outputs.values()))) is None:
            from hetsched.kernel.reach import overwritten

            if len(self._overwritten) >= _FREE_PROOFS and saved < _BYTES_WORTH_A_PROOF:
                return
            found = overwritten(self._program.module, call, dict(outputs.values()))
            if len(self._overwritten) < _KEPT:
                self._overwritten[key] = found
        for at in outputs:
            position, use = bound.operands[at]
            if position in found and isinstance(use, Borrowed):
                use.needed = False
            elif position in found and isinstance(use, Managed):
                own = Managed(use.storage, use.region, True)
                own.needed, bound.operands[at] = (use.region.lo, use.region.lo), (position, own)

    def _accesses(self, call: "Call", dimension: int) -> Any:
        from hetsched.kernel.reach import accesses_along

        return accesses_along(self._program.module if self.is_one_tree else None, call, dimension)
