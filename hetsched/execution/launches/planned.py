"""A job of several generated launches, which run one after another on the device granted."""

from collections.abc import Callable, Sequence
from typing import Any

from hetsched.core.jobs import Grant
from hetsched.errors import DeviceError, DriverError
from hetsched.execution.launches.bound import EMPTY
from hetsched.execution.launches.grid import Grid
from hetsched.execution.launches.launch import Launch
from hetsched.memory.device import OpenDevice, Replica
from hetsched.opencl.alignment import aligned_bytes
from hetsched.opencl.driver import Event, Series
from hetsched.opencl.values import Memory
from hetsched.variants.plans import Plan


class Scratch:
    """One routine's working memory. It is kept between calls, since fresh pages are slow."""

    def __init__(self) -> None:
        self._replicas: dict[tuple[str, int], tuple[Replica, int]] = {}

    def on_device(self, target: OpenDevice, sizes: Sequence[int]) -> list[Memory]:
        memories = []
        for slot, nbytes in enumerate(sizes):
            key = (target.id, slot)
            replica, room = self._replicas.pop(key, (None, 0))
            evicted = replica is None or not hasattr(replica, "memory")
            if evicted or not nbytes <= room <= max(4 * nbytes, 1 << 20):
                del replica  # before its successor is booked
                replica = target.new_replica(aligned_bytes(room := max(nbytes, 1)), None)
            assert replica is not None
            replica.last_used = target.clock
            self._replicas[key] = replica, room
            memories.append(replica.memory)
        return memories


class PlannedLaunch(Launch):
    """Each device has its own plan, and a variant that names it and holds its builds."""

    plans: dict[str, Plan]
    scratch: Scratch
    outcome: Callable[[], Any] | None = None
    """Gives the Future's result."""

    def fits(self, id: str) -> bool:
        variant, target = self.variants[id], self.context.devices[id]
        kernels = variant.builds.results[id]
        why = "" if isinstance(kernels, dict) else f"the build failed there: {kernels}"
        shapes = {(step.kernel, step.shape) for step in self.plans[id].steps}
        for name, shape in shapes if isinstance(kernels, dict) else ():
            assert isinstance(kernels, dict)
            grid = Grid(self.info, [target], shape.global_size, shape.local_size or None, None)
            why = why or grid.left_out.get(id) or grid.kernel_misfit(target, kernels[name])
            variant.grid.fitting[id] = kernels[name]
        if why:
            variant.grid.fitting.clear()
            self.leave_out(id, why)
        return not why

    def start_kernel(
        self, target: OpenDevice, values: list[Any], after: list[Event] | None
    ) -> Event:
        plan, kernels = self.plans[target.id], self.variants[target.id].builds.results[target.id]
        assert isinstance(kernels, dict)
        slots = [target.placeholder() if value is EMPTY else value for value in values]
        slots += self.scratch.on_device(target, plan.scratch)
        self._series = Series(target.driver)
        try:
            for name, (global_size, local_size), args in plan.steps:
                own = [slots[arg] if isinstance(arg, int) else arg for arg in args]
                event = self._series.launch(
                    kernels[name], own, global_size, local_size or None, after
                )
        except DriverError as error:
            if not self._series.started:
                raise
            # The arrays are half done, so the job cannot move to another device.
            target.driver.finish()
            raise DeviceError(str(error)) from None
        return event

    def kernel_seconds(self, target: OpenDevice) -> float:
        return self._series.wait()

    def run(self, grant: Grant) -> None:
        super().run(grant)
        self.value = self.outcome and self.outcome()

    def drop_references(self) -> None:
        super().drop_references()
        self.outcome = None
