"""A launch that the scheduler may split, and the helpers that bring it further devices.

The launch itself is granted the first device. Each helper is a job for one other device.
"""

import math
from collections.abc import Sequence

from hetsched.core import chains
from hetsched.core.division import Terms
from hetsched.core.jobs import Grant, Job
from hetsched.core.values import PIECES, Demand, Option
from hetsched.errors import DriverError
from hetsched.execution.jobs.tasks import Retry, Task
from hetsched.execution.launches.launch import CACHED_BUILD_SECONDS, FIRST_BUILD_SECONDS, Launch
from hetsched.execution.splitting.cutting import Cut, Cutter, common_local_size
from hetsched.execution.splitting.pieces import Pieces
from hetsched.memory.device import OpenDevice
from hetsched.memory.operands import Managed
from hetsched.memory.pieces import MERGE_SECONDS_PER_BYTE

PIECE_SECONDS = 250e-6
"""About what a device stands idle between two pieces, while the host picks the next."""
_SETTING_UP_SECONDS = CACHED_BUILD_SECONDS / 5
"""A kernel's first split makes drivers compile, so it waits until this much has been forgone."""
_NO_MERGE = "its groups' writes may interleave, and they are not all of one known width"
_GROUPS_PER_GPU_UNIT = 4
"""Fewer would leave a GPU's compute unit nothing to hide its memory's latency with."""
_LARGEST_GROUP = {"cpu": 1024}
_USUAL_GROUP = 256
"""For a launch without a local size. Every GPU takes it; a CPU pays for each group."""


class SplittableLaunch(Launch):
    __slots__ = ("cutter",)
    cutter: Cutter
    piece_seconds = PIECE_SECONDS
    cut: Cut | None = None
    pieces: Pieces | None = None

    def piece_options(self) -> tuple[Option, ...]:
        if self.pin is not None or self.variants or self.inside:
            return ()
        able = [id for id in self.candidates() if id not in self.builds.results or self.fits(id)]
        return tuple(self.option(id) for id in able)

    def terms(self, devices: Sequence[str], at_stake: float) -> Terms | None:
        targets, cutter = [self.context.devices[id] for id in devices], self.cutter
        limits = [kernel.max_group for kernel in self.grid.fitting.values()]
        for target in targets:
            limits += target.driver.max_group, _LARGEST_GROUP.get(target.device.kind, _USUAL_GROUP)
        if (local_size := common_local_size(self.grid, limits)) is None:
            return None
        cutter.forgone_seconds += at_stake
        if cutter.forgone_seconds < _SETTING_UP_SECONDS:
            return None
        copying = [t for t in targets if not all(u.is_in_place(t) for _, u in self.bound.operands)]
        cut = cutter.cut(self.grid, self.bound, local_size, bool(copying))
        if copying and not all(reach.is_separate or reach.unit for *_, reach in cut.reaches):
            self.likeness.why_whole = _NO_MERGE  # type: ignore[attr-defined]
            return None
        least = {t.id: 1 if self.must_split else self._fewest_slabs(t, cut) for t in targets}
        least = {id: slabs for id, slabs in least.items() if 2 * slabs <= cut.slabs}
        if len(least) < 2:
            return None
        cut.builds.start(least)
        is_built = cut.builds is self.builds or least.keys() <= cut.builds.results.keys()
        if not is_built and at_stake < FIRST_BUILD_SECONDS / 2:
            return None
        self.cut = cut
        managed = [(use, reach) for _, use, reach in cut.reaches if isinstance(use, Managed)]
        outputs = [use for use, reach in managed if use.written and reach.is_separate]
        later = sum(1 for _ in chains.following(self))
        repeats = max([later, *(len(use.storage.recent_work) for use in outputs)])
        return Terms(
            cut.slabs,
            least,
            {t.id: self._start_seconds(t, cut) if t in copying else 0.0 for t in targets},
            1 + repeats if outputs and not self.borrowed else 1,
            bool(outputs and copying),
        )

    @staticmethod
    def _fewest_slabs(target: OpenDevice, cut: Cut) -> int:
        groups = len(target.device.cores) or target.driver.facts.compute_units
        groups *= 1 if target.device.kind == "cpu" else _GROUPS_PER_GPU_UNIT
        return math.ceil(groups / cut.groups_in_a_slab)

    def _start_seconds(self, target: OpenDevice, cut: Cut) -> float:
        moved = merged = 0
        for position, use, reach in ((at[0], use, reach) for at, use, reach in cut.reaches):
            nbytes = self.bound.array(position, use).nbytes
            if not reach.is_separate:
                merged += nbytes * (not use.is_in_place(target))
            elif self.borrowed:
                lo, hi = reach.touched(range(cut.slabs // 2, cut.slabs // 2 + 1), nbytes)
                moved += min(hi - lo, use.bytes_to_move(target))
        link = self.context.broker.predictor.links[target.device.key]
        return link.seconds(moved + 2 * merged) + merged * MERGE_SECONDS_PER_BYTE

    def helper(self, device: str, priority: int) -> Job:
        helper = Helper(self, device, priority)
        self.context.register(helper)
        return helper

    def needs(self) -> Demand | None:
        if self.split is None:
            return super().needs()
        pieces = self._pieces()
        if not pieces.is_joined:
            for id in set(self.allowed) - self.split.division.terms.least.keys():
                self.leave_out(id, "it cannot take the rest of the launch")
            return super().needs()
        return None

    def run(self, grant: Grant) -> None:
        if self.split is None:
            return super().run(grant)
        if grant.device is not None:
            refusal = self.work_on(grant.device.id, may_pause=False)
            if self.ended is None:
                raise Retry(refusal)  # the scheduler then keeps it until the other devices are done

    def work_on(self, device: str, may_pause: bool) -> DriverError | None:
        with self.context.lock:
            if self.ended is not None:
                return None
            pieces = self._pieces()
        return pieces.work(self.context.devices[device], may_pause)

    def _pieces(self) -> Pieces:
        assert self.cut is not None and self.split is not None
        self.pieces = self.pieces or Pieces(self, self.cutter, self.cut, self.split)
        return self.pieces

    def drop_references(self) -> None:
        super().drop_references()
        if self.cut is not None:
            self.cut = self.pieces = None


class Helper(Task):
    is_helper = True

    def __init__(self, launch: SplittableLaunch, device: str, priority: int) -> None:
        super().__init__(launch.context, f"pieces of {launch.name}", ())
        self.work, self.priority, self.allowed = launch.work, priority, (device,)
        self._launch = launch

    def needs(self) -> Demand | None:
        launch, (id,) = self._launch, self.allowed
        if launch.cut is None or not self.candidates():
            return None
        if id not in (builds := launch.cut.builds).results:
            builds.waiting[self] = None
            return Demand(self.work, ())
        return Demand(self.work, (Option(id, variant=PIECES),))

    def run(self, grant: Grant) -> None:
        if grant.device is None:
            return
        launch, id = self._launch, grant.device.id
        if (refusal := launch.work_on(id, may_pause=not launch.must_split)) is not None:
            launch.leave_out(id, str(refusal))
            raise Retry(refusal)
        if (pieces := launch.pieces) is not None and id in pieces.paused:
            raise Retry
