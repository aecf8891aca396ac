"""From a call's sizes, arguments and options to a launch. A repeated call reuses the most."""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import FIFOCache

from hetsched.core.values import Work
from hetsched.errors import ArgumentError, UsageError
from hetsched.execution.jobs.placement import (
    Placement,
    checked_deadline,
    checked_key,
    checked_priority,
)
from hetsched.execution.jobs.tasks import HostTask
from hetsched.execution.launches.binding import Binding
from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.builds import Builds
from hetsched.execution.launches.grid import Grid, arguments_misfit
from hetsched.execution.launches.launch import Launch
from hetsched.execution.launches.verify import VerifiedLaunch
from hetsched.execution.splitting.addresses import LEAST_SAVED_BYTES, Addresses
from hetsched.execution.splitting.cutting import Cutter, common_local_size
from hetsched.execution.splitting.split import SplittableLaunch
from hetsched.kernel.info import KernelInfo
from hetsched.opencl.selectors import Selection
from hetsched.profiling.analyst import KernelAnalysis
from hetsched.runtime.arguments import Signature
from hetsched.runtime.future import JobFuture, submitted

if TYPE_CHECKING:
    from hetsched.runtime.tuned import Tuned

_CACHED = 1024
"""For each kernel. A factorisation launches a few hundred sizes in turn."""


class Launcher:
    """One for a kernel."""

    def __init__(
        self,
        analysis: KernelAnalysis,
        placement: Placement,
        builds: Builds,
        info: KernelInfo,
        key: str,
        verify: bool,
        split: bool,
    ) -> None:
        self.engine = engine = analysis.analyst.engine
        self.analysis, self.builds, self.info, self.key = analysis, builds, info, key
        self.tuned: Tuned | None = None
        self._placement = placement
        self._signature = Signature(engine.host, info)
        self._addresses = Addresses(analysis.program, info)
        copies = not all(target.in_place for target in engine.devices.values())
        self._may_spare = bool(copies and self._addresses.outputs and not verify)
        self._cutter = Cutter(engine, analysis.program, info, builds, self._addresses)
        hardware = [target.device.resources for target in engine.devices.values()]
        self._has_partners = any(not a & b for a in hardware for b in hardware)
        self._why_whole = info.why_whole or ("verify=True checks whole launches" if verify else "")
        self._may_split = split and self._has_partners and not self._why_whole
        self._verified: set[str] | None = set() if verify else None
        self._steering = [i for i, param in enumerate(info.params) if param.steers]
        self._steering_of: Any = operator.itemgetter(*self._steering) if self._steering else len
        self._binding = functools.lru_cache(_CACHED)(self._new_binding)
        self._grid = functools.lru_cache(_CACHED)(self._new_grid)
        self._grids: FIFOCache[Any, Grid] = FIFOCache(_CACHED)
        self._smallest_buffer_limit = min(s.max_buffer for s in engine.devices.values())

    def submit(
        self,
        global_size: Any,
        local_size: Any,
        offset: Any,
        args: tuple[Any, ...],
        device: Selection,
        priority: int,
        key: object,
        split: bool | None,
        deadline: object = None,
    ) -> JobFuture:
        engine = self.engine
        binding, bound = self._bind(global_size, local_size, offset, args, device, key)
        if priority != 0:
            priority = checked_priority(priority)
        last = engine.open if deadline is None else None
        if split is not None and split is not False and self._is_forced(split, binding.grid):
            last = None
        plain = bound.plain and self.tuned is None and self._verified is None
        if last is not None and self.info.why_fixed:
            plain = plain and last.likeness is binding
        if last is not None and last.priority == priority and plain:
            number = engine.join(last, binding, bound, self._placement.pin())
            if number:
                return JobFuture(engine, last, number)
        task = self._task(
            binding,
            bound,
            priority,
            split or (split is None and device is None and self._may_split),
        )
        if deadline is not None:
            task.deadline = checked_deadline(deadline)
        if split and self._verified is None:
            task.must_split, task.pipelined, task.eager, task.variants = True, False, False, {}
        if not binding.grid.items:
            return submitted(engine, HostTask(engine, self.info.name, [], lambda: None))
        if self.analysis.wanted and engine.thread.outer is None:
            self.analysis.consider(task, asked=False)
        future = submitted(engine, task)
        # Nothing tracks later uses of a PyOpenCL array, so it must be whole when we return.
        for array, copy, is_written in bound.foreign:
            if is_written:
                future.result()
                array.set(copy)
        return future

    def launch(
        self,
        global_size: Any,
        local_size: Any,
        offset: Any,
        args: tuple[Any, ...],
        device: Selection,
        key: object,
    ) -> Launch:
        """One that is not submitted."""
        return self._task(*self._bind(global_size, local_size, offset, args, device, key), 0, False)

    def _bind(
        self,
        global_size: Any,
        local_size: Any,
        offset: Any,
        args: tuple[Any, ...],
        device: Selection,
        key: object,
    ) -> tuple[Binding, Bound]:
        if self.engine.refusal:
            raise UsageError(self.engine.refusal)
        bound = self._signature.bind(args)
        label = "" if key is None else checked_key(key)
        how = global_size, local_size, offset, device, label, bound.nbytes, self._steering_of(args)
        try:
            # A function's answer may change, so it is asked at every launch.
            return (self._new_binding if callable(local_size) else self._binding)(*how), bound
        except TypeError:  # a list cannot be a key; a wrong size is refused again
            return self._new_binding(*how), bound

    def _is_forced(self, split: object, grid: Grid) -> bool:
        """Check a launch's `split=`."""
        if not isinstance(split, bool | np.bool_):
            raise ArgumentError(f"split must be True, False or None, not {split!r}.")
        why = self.info.why_whole
        if not why and common_local_size(grid, [1]) is None:
            why = "its local size differs between the devices"
        if split and why:
            raise UsageError(f"{self.info.name} cannot be split: {why}. Leave out split=True.")
        return bool(split)

    def _task(self, binding: Binding, bound: Bound, priority: int, split: bool) -> Launch:
        engine = self.engine
        grid = binding.grid
        task: Launch
        if split and self._verified is None:
            task = SplittableLaunch(engine, self.info, self.builds, grid, bound, binding.work)
            task.cutter = self._cutter
        elif self._verified is None:
            task = Launch(engine, self.info, self.builds, grid, bound, binding.work)
        else:
            task = VerifiedLaunch(engine, self.info, self.builds, grid, bound, binding.work)
            task.pipelined, task.eager, task.verified = False, False, self._verified
        task.priority = priority
        task.likeness = binding
        task.left_out = grid.left_out
        self._placement.restrict(task, binding.allowed)
        if bound.nbytes > self._smallest_buffer_limit or not bound.plain or bound.local_bytes:
            for target in engine.devices.values():
                if why := arguments_misfit(target, bound):
                    task.leave_out(target.id, why)
        if task.left_out and all(id in task.left_out for id in task.allowed):
            raise task.no_device()
        if self._may_spare and bound.nbytes >= LEAST_SAVED_BYTES and grid.items:
            self._addresses.spare_uploads(grid, bound)
        if self.tuned is not None and self._verified is None and grid.items:
            task.variants = forms = self.tuned.variants_for(task)
            task.likeness = binding.with_forms(tuple([(id, v.label) for id, v in forms.items()]))
        return task

    def _new_binding(
        self,
        global_size: Any,
        local_size: Any,
        offset: Any,
        device: Selection,
        label: str,
        nbytes: int,
        steering: Any,
    ) -> Binding:
        try:
            grid = None if callable(local_size) else self._grid(global_size, local_size, offset)
        except TypeError:
            grid = None
        grid = grid or self._new_grid(global_size, local_size, offset)
        values: Sequence[Any] = steering if len(self._steering) > 1 else [steering]
        found: dict[str, list[float]] = {"loop": [], "branch": []}
        for i, value in zip(self._steering, map(float, values), strict=False):
            # Infinities and NaNs are no sizes, and cannot be stored.
            found[self.info.params[i].steers].append(value if value - value == 0.0 else 0.0)
        sizes = tuple(found["loop"]), tuple(found["branch"]), grid.global_size, grid.shared_local
        work = Work(self.key, self.info.name, grid.items, nbytes, *sizes, label)
        return Binding(
            grid,
            work,
            self._placement.select(device),
            self.analysis,
            self._why_whole * self._has_partners,
        )

    def _new_grid(self, global_size: Any, local_size: Any, offset: Any) -> Grid:
        """Sizes that are spelled differently share one, with what is known of its builds."""
        grid = Grid(self.info, list(self.engine.devices.values()), global_size, local_size, offset)
        same = (grid.global_size, tuple(grid.local_sizes.items()), grid.shared_local, grid.offset)
        with self.engine.lock:
            return self._grids.setdefault(same, grid)
