"""Running the pieces of one launch, each device on its own thread, and joining them."""

import contextlib
import threading
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from hetsched.core.jobs import Split
from hetsched.core.policy import BUDGET_SECONDS
from hetsched.core.records import Run
from hetsched.core.values import PIECES
from hetsched.errors import DriverError
from hetsched.execution.jobs.tasks import Part
from hetsched.execution.launches.grid import Grid
from hetsched.execution.launches.launch import COMPILE_SPIKE_SECONDS, Launch
from hetsched.execution.launches.sizes import Sizes
from hetsched.execution.splitting.cutting import Cut, Cutter
from hetsched.memory.device import OpenDevice
from hetsched.memory.pieces import SharedArray
from hetsched.memory.transfers import Transfers
from hetsched.opencl.driver import Kernel


@dataclass(slots=True)
class _Turn:
    """The pieces that a device ran under one grant."""

    target: OpenDevice
    start: float
    local_size: Sizes
    parts: list[Part] = field(default_factory=list)
    slabs: int = 0
    kernel: float = 0.0
    transfer: float = 0.0
    build: float = 0.0
    moved: int = 0
    unassigned: tuple[float, int] = (0.0, 0)
    """The seconds and bytes of the copies made before its first piece."""
    end: float = 0.0


class Pieces:
    """The division is read and changed under the engine's lock, and no driver is called there."""

    def __init__(self, launch: Launch, cutter: Cutter, cut: Cut, split: Split) -> None:
        self._launch, self._cut, self._division = launch, cut, split.division
        self._cutter, self._split, self._costs = cutter, split, split.costs
        self._context = launch.context
        self._preparing = threading.Lock()
        self._arrays: list[tuple[list[int], SharedArray]] | None = None
        self._turns: list[_Turn] = []
        self._present = 0
        self._error: BaseException | None = None
        self.is_joined = self._is_told = False
        self.paused: set[str] = set()
        """Devices that have made way for other jobs, and would go on."""

    def work(self, target: OpenDevice, may_pause: bool) -> DriverError | None:
        """Run pieces for as long as the device is given any. Return the error if it refused one."""
        context, division, id = self._context, self._division, target.id
        with context.lock:
            if self.is_joined:
                return None
            self._present += 1
            self.paused.discard(id)
        local_size = self._cutter.local_size_on(id, self._launch.grid, self._cut)
        turn, refusal = _Turn(target, perf_counter(), local_size), None
        try:
            refusal = self._take_turn(turn, may_pause)
        except BaseException as error:
            with contextlib.suppress(DriverError):  # copies may be at work on what will be freed
                target.driver.finish()
            with context.lock:
                self._error = self._error or error
                division.abandon()
        with context.lock:
            turn.end = perf_counter()
            self._turns.append(turn)
            self._present -= 1
            division.give_up(id)
            is_last = not (self._present or division.left or division.reserved)
            self.is_joined |= is_last
            # The last turn to have run a piece stands for the launch in the history.
            if turn.parts:
                ends_it = not (
                    division.left or division.reserved or division.taking or self._is_told
                )
                self._is_told |= ends_it
                self._report(turn, self._launch.id if ends_it else context.new_id())
        if is_last:
            self._join()
        return refusal

    def _take_turn(self, turn: _Turn, may_pause: bool) -> DriverError | None:
        context, division, target = self._context, self._division, turn.target
        kernel = self._kernel(target, turn.local_size)
        if isinstance(kernel, DriverError):
            return kernel
        turn.start, refusal = perf_counter(), None
        turn.build = self._cut.builds.unreported_seconds.pop(target.id, 0.0)
        target.clock += 1
        arrays = self._prepare(turn)
        may_pause = may_pause and not any(array.is_merged(target) for _, array in arrays)
        with context.lock:
            piece = division.take(target.id, perf_counter())
        while piece is not None:
            outcome = self._run(turn, kernel, arrays, piece)
            with context.lock:
                if isinstance(outcome, DriverError):
                    division.give_up(target.id, piece)
                    refusal = outcome
                    break
                division.done(target.id, piece, outcome)
                now = perf_counter()
                is_due = may_pause and now - turn.start > BUDGET_SECONDS
                if (
                    is_due
                    and context.broker.scheduler.is_contended
                    and division.may_pause(target.id)
                ):
                    self.paused.add(target.id)
                    break
                piece = division.take(target.id, now)
        transfers = Transfers(target)
        for _, array in arrays:
            array.leave(transfers, bool(turn.parts))
        self._charge(turn, transfers)
        target.finished = target.clock
        return refusal

    def _kernel(self, target: OpenDevice, local_size: Sizes) -> Kernel | DriverError:
        launch, cut = self._launch, self._cut
        built = cut.builds.wait(target.id)
        kernel = built.get(launch.name) if isinstance(built, dict) else None
        if kernel is None:
            why = f"the build failed there: {built}"
        elif kernel.arity != len(launch.info.params):
            why = f"the kernel takes {kernel.arity} arguments there"
        else:
            grid = Grid(launch.info, [target], launch.grid.global_size, local_size, None)
            if not (why := grid.left_out.get(target.id) or grid.kernel_misfit(target, kernel)):
                return kernel
        return DriverError(why, target.id, job_specific=True)

    def _prepare(self, turn: _Turn) -> list[tuple[list[int], SharedArray]]:
        """The first device to come does it for all, while no piece runs."""
        with self._preparing:
            if self._arrays is None:
                devices, transfers = self._context.devices, Transfers(turn.target)
                targets = [devices[id] for id in self._division.terms.least]
                arrays = [
                    (positions, SharedArray(use, reach, targets))
                    for positions, use, reach in self._cut.reaches
                ]
                for id, groups in self._division.first_segments.items():
                    for _, array in arrays:
                        array.prefetch(devices[id], groups, transfers)
                self._charge(turn, transfers)
                self._arrays = arrays
            return self._arrays

    def _run(
        self, turn: _Turn, kernel: Kernel, arrays: list[tuple[list[int], SharedArray]], piece: range
    ) -> float | DriverError:
        """Its seconds; or the error, if it was refused before it had touched anything."""
        launch, cut, target = self._launch, self._cut, turn.target
        driver, transfers, began = target.driver, Transfers(target), perf_counter()
        values: list[Any] = launch.driver_values(target, launch.values)
        sizes, width = [*launch.grid.global_size], cut.local_size[cut.dimension]
        offset = [*(launch.grid.offset or [0] * len(sizes))]
        sizes[cut.dimension] = len(piece) * width
        offset[cut.dimension] += piece.start * width
        try:
            replicas = [array.on_device(transfers, piece) for _, array in arrays]
            for (positions, _), replica in zip(arrays, replicas, strict=True):
                for position in positions:
                    values[position] = replica.memory
            enqueued = perf_counter()
            event = driver.launch(
                kernel, values, tuple(sizes), turn.local_size, tuple(offset), transfers.uploads
            )
        except DriverError as error:
            driver.finish()
            transfers.check()
            return DriverError(str(error), error.device, error.job_specific)
        try:
            driver.wait(event)
        finally:
            if transfers.events:
                driver.finish()
                transfers.check()
        now = perf_counter()
        if not 0.0 < (seconds := driver.duration(event)) < 1.1 * (now - began):
            seconds = now - enqueued
        for (_, array), replica in zip(arrays, replicas, strict=True):
            array.ran(replica, piece, event)
        turn.parts.append(Part(target.device, len(piece) * cut.groups_in_a_slab, seconds, 0))
        copies = self._charge(turn, transfers)
        turn.slabs, turn.kernel = turn.slabs + len(piece), turn.kernel + seconds
        # PoCL compiles again for its first offset, before the kernel's clock starts.
        if (unexplained := now - began - seconds - copies) > COMPILE_SPIKE_SECONDS:
            turn.build += unexplained
        return seconds + (copies if len(turn.parts) > 1 else 0.0)

    @staticmethod
    def _charge(turn: _Turn, transfers: Transfers) -> float:
        """Add the copies to the turn, and to its last piece all that no piece has yet."""
        seconds = transfers.seconds()
        turn.transfer, turn.moved = turn.transfer + seconds, turn.moved + transfers.nbytes
        turn.unassigned = turn.unassigned[0] + seconds, turn.unassigned[1] + transfers.nbytes
        if turn.parts and turn.unassigned[1]:
            device, groups, own, moved = turn.parts[-1]
            more, nbytes = turn.unassigned
            turn.parts[-1] = Part(device, groups, own + more, (moved or 0) + nbytes)
            turn.unassigned = 0.0, 0
        return seconds

    def _join(self) -> None:
        """Put the results together, and give the launch its outcome."""
        launch = self._launch
        try:
            for _, array in self._arrays or () if self._error is None else ():
                array.join(launch.work)
        except BaseException as error:
            self._error = error
        self._arrays = None
        turns = [turn for turn in self._turns if turn.parts]
        with self._context.lock:
            launch.failure, launch.ended = launch.failure or self._error, perf_counter()
            if launch.failure is not None or launch.placed is None:
                return
            launch.parts = [part for turn in turns for part in turn.parts]
            by_device = {
                turn.target: [t for t in turns if t.target is turn.target] for turn in turns
            }
            target, own = max(by_device.items(), key=lambda item: sum(t.slabs for t in item[1]))
            launch.placed = launch.placed._replace(
                device=target.device, costs=self._costs | launch.placed.costs
            )
            self._split.began += max(
                turn.build for turn in turns
            )  # it is not to be held against it
            launch.started = min(turn.start for turn in turns)
            launch.times = (
                sum(turn.kernel for turn in own),
                sum(turn.transfer for turn in own),
                sum(turn.build for turn in turns),
            )

    def _report(self, turn: _Turn, id: int) -> None:
        """Teach the time that the whole launch would take at this turn's pace."""
        launch, broker, target = self._launch, self._context.broker, turn.target
        is_last = id == launch.id
        cost = self._costs[target.id]
        moments = [at - broker.epoch for at in (launch.arrival, turn.start, turn.end)]
        run = Run(
            id, launch.work, target.device.key, PIECES, moments[0], moments[1], moments[2],
            turn.kernel * self._cut.slabs / turn.slabs, turn.transfer, turn.build, turn.moved,
            cost.prediction.seconds, launch.priority, launch.after if is_last else (),
            launch.uses() if is_last else (), tuple(launch.allowed),
            why=f"{turn.slabs / self._cut.slabs:.0%} of a split launch",
        )  # fmt: skip
        if cost.samples:
            loss = run.kernel_seconds / (cost.prediction.seconds - cost.transfer_seconds)
            self._cutter.losses[target.id, launch.grid.global_size, turn.local_size] = loss
        broker.learn(run, target.id)
        broker.record([run], target.id)
