"""A job of several generated launches, which run one after another on the device granted."""

from collections.abc import Callable, Sequence
from typing import Any

from hetsched.core.jobs import Grant
from hetsched.errors import DeviceError, DriverError
from hetsched.opencl.alignment import aligned_bytes
from hetsched.opencl.driver import Event, Series
from hetsched.opencl.values import Memory
from hetsched.runtime.arguments import EMPTY
from hetsched.runtime.grid import Grid
from hetsched.runtime.launch import Launch
from hetsched.runtime.operands import Operand
from hetsched.runtime.station import Replica, Station
from hetsched.variants.plans import Plan


class Scratch:
    """One routine's working memory. It is kept between calls, since fresh pages are slow."""

    def __init__(self) -> None:
        self._replicas: dict[tuple[str, int], tuple[Replica, int]] = {}

    def on_device(self, station: Station, sizes: Sequence[int]) -> list[Memory]:
        memories = []
        for slot, nbytes in enumerate(sizes):
            key = (station.id, slot)
            replica, room = self._replicas.pop(key, (None, 0))
            evicted = replica is None or not hasattr(replica, "memory")
            if evicted or not nbytes <= room <= max(4 * nbytes, 1 << 20):
                del replica  # before its successor is booked
                replica = station.new_replica(aligned_bytes(room := max(nbytes, 1)), None)
            assert replica is not None
            replica.last_used = station.clock
            self._replicas[key] = replica, room
            memories.append(replica.memory)
        return memories


class PlannedLaunch(Launch):
    """Each device has its own plan, and a way that names it and holds its builds."""

    plans: dict[str, Plan]
    scratch: Scratch
    outcome: Callable[[], Any] | None = None
    """Gives the Future's result."""

    def fits(self, id: str) -> bool:
        way, station = self.ways[id], self.engine.stations[id]
        kernels = way.builds.results[id]
        why = "" if isinstance(kernels, dict) else f"the build failed there: {kernels}"
        shapes = {(step.kernel, step.shape) for step in self.plans[id].steps}
        for name, shape in shapes if isinstance(kernels, dict) else ():
            assert isinstance(kernels, dict)
            grid = Grid(self.info, [station], shape.global_size, shape.local_size or None, None)
            why = why or grid.left_out.get(id) or grid.kernel_misfit(station, kernels[name])
            way.grid.fitting[id] = kernels[name]
        if why:
            way.grid.fitting.clear()
            self.leave_out(id, why)
        return not why

    def start_in_caller(self, grant: Grant) -> bool:
        return False

    def start_kernel(self, station: Station, replicas: dict[Operand, Replica]) -> Event:
        plan, kernels = self.plans[station.id], self.ways[station.id].builds.results[station.id]
        assert isinstance(kernels, dict)
        slots = [station.placeholder() if v is EMPTY else v for v in self.bound.values]
        for position, use in self.bound.operands:
            slots[position] = replicas[use].memory
        slots += self.scratch.on_device(station, plan.scratch)
        self._series = Series(station.driver)
        try:
            for name, (global_size, local_size), args in plan.steps:
                values = [slots[arg] if isinstance(arg, int) else arg for arg in args]
                event = self._series.launch(kernels[name], values, global_size, local_size or None)
        except DriverError as error:
            if not self._series.started:
                raise
            # The arrays are half done, so the job cannot move to another device.
            station.driver.finish()
            raise DeviceError(str(error)) from None
        return event

    def kernel_seconds(self, station: Station, event: Event) -> float:
        return self._series.wait()

    def run(self, grant: Grant) -> None:
        super().run(grant)
        self.value = self.outcome and self.outcome()

    def drop_references(self) -> None:
        super().drop_references()
        self.outcome = None
