"""The scheduler for many devices: equal ones form a pool, which a policy sees as one device."""

import heapq
from collections.abc import Iterable, Sequence

from hetsched.core.bookings import Place
from hetsched.core.jobs import Grant, Job
from hetsched.core.occupancy import Occupancy
from hetsched.core.policy import Policy
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Cost, Device, Pricer

FEW_DEVICES = 16
"""Up to so many, each device stays a pool of its own, and is priced with its own data."""


def are_separate(devices: Sequence[Device]) -> bool:
    units = [unit for device in devices for unit in device.resources]
    return len(units) == len(set(units))


def pools_of(devices: Sequence[Device]) -> dict[str, list[Device]]:
    """A pool has its first member's id."""
    pools: dict[str, list[Device]] = {}
    for device in devices:
        pools.setdefault(device.key if len(devices) > FEW_DEVICES else device.id, []).append(device)
    return {members[0].id: members for members in pools.values()}


class _Pool:
    def __init__(self, members: Sequence[Device]) -> None:
        self.idle = {device.id: device for device in members}
        self.ends: list[tuple[float, float, str]] = []
        """A heap of predicted ends, with starts and members. Those of ended jobs linger."""
        self.busy: dict[str, tuple[float, float, str]] = {}
        self.total = 0.0
        """The sum of the busy members' predicted ends."""

    def take(self, member: str, start: float, end: float) -> None:
        del self.idle[member]
        self.busy[member] = (end, start, member)
        self.total += end
        heapq.heappush(self.ends, self.busy[member])

    def give_back(self, member: Device) -> None:
        self.total -= self.busy.pop(member.id)[0]
        self.idle[member.id] = member
        if len(self.ends) > 2 * len(self.busy) + 8:
            self.ends = sorted(self.busy.values())

    def next_free(self) -> tuple[float, float]:
        while self.busy.get(self.ends[0][2]) is not self.ends[0]:
            heapq.heappop(self.ends)
        return self.ends[0][1], self.ends[0][0]


class _Shown(Occupancy):
    """A fleet says itself which pools are free, as their members are taken and given back."""

    def update(self) -> bool:
        return bool(self.free)

    def reset(self) -> None:
        pass


class Fleet(Scheduler):
    """For devices that share no hardware. Demands name `pools`, and grants name members.

    A decision costs in proportion to the pools, however many members they have.
    """

    _occupancy_type = _Shown

    def __init__(self, devices: Iterable[Device], policy: type[Policy], pricer: Pricer) -> None:
        self._members = {device.id: device for device in devices}
        self.pools: dict[str, list[Device]] = {}
        self._pools: dict[str, _Pool] = {}
        self._pool_of: dict[str, str] = {}
        self._running: dict[str, Grant] = {}
        super().__init__([], policy, pricer)

    @property
    def running(self) -> dict[str, Grant]:
        return self._running

    def can_start(self, job: Job, device: str, now: float) -> bool:
        return True  # no job is pipelined, so a pool that is free has an idle member

    def add_device(self, device: Device, now: float) -> None:
        self.change_devices([device], [], now)

    def remove_device(self, id: str, now: float) -> None:
        self.change_devices([], [id], now)

    def change_devices(self, added: Iterable[Device], removed: Iterable[str], now: float) -> None:
        self.view.now = now
        self._members.update((device.id, device) for device in added)
        for id in removed:
            del self._members[id]
        self._rebuild()

    def expect_end(self, member: str, end: float) -> None:
        """Correct when a busy member is thought to be free again."""
        pool = self._pools[id := self._pool_of[member]]
        start = pool.busy[member][1]
        pool.give_back(self._members[member])
        pool.take(member, start, end)
        self._show(id)

    def _rebuild(self) -> None:
        self.pools = pools_of(list(self._members.values()))
        self._pool_of = {d.id: id for id, members in self.pools.items() for d in members}
        self.view.devices = {id: members[0] for id, members in self.pools.items()}
        self.view.sizes = {id: len(own) for id, own in self.pools.items() if len(own) > 1}
        self._reset_devices()
        super()._rebuild()

    def _reset_devices(self) -> None:
        self._pools = {id: _Pool(members) for id, members in self.pools.items()}
        for member, grant in self.running.items():
            if member in self._pool_of:
                end = grant.time + grant.costs[member].busy_seconds
                self._pools[self._pool_of[member]].take(member, grant.time, end)
        self._occupancy.free.clear()
        self.view.held.clear()
        self.view.committed.clear()
        for id in self.pools:
            self._show(id)

    def _show(self, id: str) -> None:
        pool, view = self._pools[id], self.view
        view.committed[id] = (len(pool.busy), pool.total)
        if pool.idle:
            self._occupancy.free[id] = view.devices[id]
            view.held.pop(id, None)
        else:
            self._occupancy.free.pop(id, None)
            view.held[id] = pool.next_free()

    def _occupy(
        self, job: Job, device: Device, why: str, costs: dict[str, Cost], place: Place | None = None
    ) -> Grant:
        pool, now, cost = self._pools[device.id], self.view.now, costs[device.id]
        # The one that was idle last is found at once; a dictionary's oldest entry may not be.
        member = pool.idle[
            next((id for id in job.near if id in pool.idle), None) or next(reversed(pool.idle))
        ]
        if member is not device:
            costs = {**costs, member.id: cost}
            del costs[device.id]
        job.grant = self.running[member.id] = Grant(job, member, now, why, costs)
        pool.take(member.id, now, now + cost.busy_seconds)
        self._show(device.id)
        return job.grant

    def _vacate(self, job: Job, now: float) -> None:
        grant, job.grant = job.grant, None
        if grant is not None and grant.device is not None:
            del self.running[grant.device.id]
            if (id := self._pool_of.get(grant.device.id)) is not None:
                self._pools[id].give_back(self._members[grant.device.id])
                self._show(id)
