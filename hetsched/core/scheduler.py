"""The state machine: events go in with their time, grants come out with their reason."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterable

from hetsched.core.backlog import Backlog
from hetsched.core.jobs import Grant, Group, Job
from hetsched.core.policy import Choice, Policy, View
from hetsched.core.values import Cost, Demand, Device, Pricer
from hetsched.errors import UsageError

PATIENCE = 64
"""A job is starved once this many grants, plus twice the backlog, have passed it by."""
MAX_COUNTED_BACKLOG = 1024
AGED_SHARE = 8
"""At most one grant in so many goes to a starved job."""
LEVELS_ASKED = 16
"""Priority levels, from the top, that are offered a free device."""


class Scheduler:
    """Grants devices to jobs.

    Report events with `submit`, `finish`, `hand_back`, `cancel`, `refresh`, `add_device`
    and `remove_device`, then call `decide`. Call it also when `wake_at` comes.

    Every job is granted and finished exactly once, after all those it follows. That
    includes cancelled jobs, which get a grant without a device, so that what follows
    them still waits for what came before them.
    """

    def __init__(
        self, devices: Iterable[Device], policy: Callable[[View], Policy], pricer: Pricer
    ) -> None:
        self.view = View()
        self.wake_at: float | None = None
        """When to call `decide` if nothing else happens first."""
        self.running: dict[str, Grant] = {}
        self.favoured: Job | None = None
        """A job that is owed its turn. It goes next, unless one of higher priority waits."""
        self.changes: dict[Job, Demand | None] = {}
        """While diverted: each ready job's new demand, or None where the old one is void."""
        self._diverted = False
        self._make_policy = policy
        self._pricer = pricer
        self._priced_revision = pricer.revision
        self._rivals: dict[str, list[str]] = {}
        """For each device: those it shares hardware with, itself included."""
        self._free: dict[str, Device] = {}
        """Longest idle first."""
        self._levels: dict[int, Backlog] = {}
        self._priorities: list[int] = []
        self._waiting: OrderedDict[Job, Demand] = OrderedDict()
        self._parked: dict[Job, None] = {}
        self._deviceless: list[Job] = []
        self._turn = 0
        self._last_aged_turn = 0
        self._peak_backlog = 0
        self.view.devices.update((device.id, device) for device in devices)
        self._rebuild()

    # Events

    def submit(self, job: Job, after: Iterable[Job], now: float) -> None:
        """A job has arrived. It may start once every job in `after` has finished."""
        self.view.now = now
        for earlier in after:
            if not earlier.done:
                earlier.followers.append(job)
                job.blockers += 1
        if not job.blockers:
            job.turn = self._turn
            self._admit(job)

    def finish(self, job: Job, now: float) -> None:
        """A granted job has ended, well or badly."""
        self.view.now = now
        self._release(job)
        job.done = True
        if job.followers:
            followers, job.followers = job.followers, []
            for follower in followers:
                follower.blockers -= 1
                if not follower.blockers:
                    follower.turn = self._turn
                    self._admit(follower)

    def hand_back(self, job: Job, now: float) -> None:
        """A granted job gives up its device and waits again, with a fresh demand."""
        self.view.now = now
        self._release(job)
        self._admit(job)

    def cancel(self, job: Job, now: float) -> None:
        """The job no longer wants a device. This does not stop one that is running."""
        job.cancelled = True
        self.refresh(job, now)

    def refresh(self, job: Job, now: float) -> None:
        """The job's demand has changed."""
        self.view.now = now
        if job.group is not None:
            self._withdraw(job, job.group, chosen=False)
        elif job in self._parked:
            del self._parked[job]
            if self._diverted:
                self.changes[job] = None
        else:
            return
        self._admit(job)

    def add_device(self, device: Device, now: float) -> None:
        self.view.now = now
        self.view.devices[device.id] = device
        self._rebuild()

    def remove_device(self, id: str, now: float) -> None:
        """The device takes no more jobs. One that is running there must still be finished."""
        self.view.now = now
        del self.view.devices[id]
        self._rebuild()

    def divert(self, diverted: bool) -> None:
        """Leave the choice of devices to another scheduler, or take it back.

        Meanwhile ready jobs appear in `changes`, and start by `assign`.
        """
        self._diverted, self.changes = diverted, {}
        self._rebuild()

    def is_free(self, device: str) -> bool:
        return device in self._free

    def assign(self, job: Job, device: str, why: str, costs: dict[str, Cost]) -> Grant:
        """Start a diverted job on a free device."""
        del self._parked[job]
        return self._occupy(job, self._free[device], why, costs)

    # Decisions

    def decide(self, now: float) -> list[Grant]:
        """Return the jobs that start now."""
        view = self.view
        view.now = now
        grants: list[Grant] = []
        if self._deviceless:
            for job in self._deviceless:
                job.grant = Grant(job, None, now, "needs no device", {})
                grants.append(job.grant)
            self._deviceless = []
        if self.wake_at is not None:
            if now >= self.wake_at:
                view.revision += 1
            self.wake_at = None
        while self._waiting and self._free:
            if self._priced_revision != self._pricer.revision:
                self._reprice()
            grant = self._next_grant()
            if grant is None:
                self.wake_at = self._next_overrun()
                break
            grants.append(grant)
        return grants

    def _next_grant(self) -> Grant | None:
        free = list(self._free.values())
        oldest = next(iter(self._waiting))
        owed, why = self.favoured, "its client had had less than its share"
        if self._turn - oldest.turn > PATIENCE and self._starved(oldest):
            owed, why = oldest, "it had waited too long"
        elif owed is not None and (owed.group is None or self._outranked(owed)):
            owed = None
        if owed is not None:
            device = self._best_device(owed)
            if device.id in self._free:
                if owed is oldest:
                    self._last_aged_turn = self._turn
                return self._start(Choice(owed, device, why), chosen=False)
            # Keep its hardware from being taken piece by piece.
            free = [d for d in free if d.id not in self._rivals[device.id]]
            if not free:
                return None
        for priority in self._priorities[: -LEVELS_ASKED - 1 : -1]:
            level = self._levels[priority]
            if level.size and (choice := level.policy.choose(free)) is not None:
                return self._start(choice, chosen=True)
        if self.running:
            return None
        choice = Choice(oldest, self._best_device(oldest), "nothing else was running")
        return self._start(choice, chosen=False)

    def _outranked(self, job: Job) -> bool:
        return any(p > job.priority and self._levels[p].size for p in self._priorities[-2:])

    def _starved(self, job: Job) -> bool:
        patience = PATIENCE + 2 * min(self._peak_backlog, MAX_COUNTED_BACKLOG)
        return (
            self._turn - job.turn > patience
            and self._turn - self._last_aged_turn >= AGED_SHARE - 1
            and self._levels[job.priority].policy.ages
        )

    def _best_device(self, job: Job) -> Device:
        assert job.group is not None
        self._price(job.group)
        return self.view.devices[job.group.best]

    def _start(self, choice: Choice, chosen: bool) -> Grant:
        job, device, why = choice
        group = job.group
        if group is None or device.id not in self._free or device.id not in group.costs:
            raise UsageError(
                f"The policy chose job {job.id} for {device.id}. It must choose a waiting job "
                "and a free device that is in that job's group.seconds."
            )
        grant = self._occupy(job, device, why, group.costs)
        self._withdraw(job, group, chosen)
        return grant

    def _occupy(self, job: Job, device: Device, why: str, costs: dict[str, Cost]) -> Grant:
        now = self.view.now
        job.grant = self.running[device.id] = Grant(job, device, now, why, costs)
        span = (now, now + costs[device.id].seconds)
        held = self.view.held
        for id in self._rivals[device.id]:
            if self._free.pop(id, None) is not None or held[id][1] < span[1]:
                held[id] = span
        self._turn += 1
        return job.grant

    def _next_overrun(self) -> float | None:
        """When the first running job will be half again as old as expected."""
        now = self.view.now
        times = [start + 1.5 * (max(end, now) - start) for start, end in self.view.held.values()]
        return max(min(times), now + 1e-3) if times else None

    # Bookkeeping

    def _admit(self, job: Job) -> None:
        demand = None if job.cancelled else job.demand()
        if demand is None:
            self._deviceless.append(job)
            return
        for option in demand.options:
            if option.device in self.view.devices:
                break
        else:
            self._parked[job] = None
            return
        if self._diverted:
            self._parked[job], self.changes[job] = None, demand
            return
        level = self._levels.get(job.priority)
        if level is None:
            level = self._levels[job.priority] = Backlog(self._make_policy(self.view), self._price)
            bisect.insort(self._priorities, job.priority)
        self._waiting[job] = demand
        if len(self._waiting) > self._peak_backlog:
            self._peak_backlog = len(self._waiting)
        level.add(job, demand)

    def _withdraw(self, job: Job, group: Group, chosen: bool) -> None:
        del self._waiting[job]
        if not self._waiting:
            self._peak_backlog = 0
        level = self._levels[job.priority]
        level.remove(job, group, chosen)
        if not level.size and job.priority:
            del self._levels[job.priority]
            del self._priorities[bisect.bisect_left(self._priorities, job.priority)]

    def _release(self, job: Job) -> None:
        grant, job.grant = job.grant, None
        if grant is None or grant.device is None:
            return
        own = grant.device.id
        del self.running[own]
        if own not in self._rivals:
            self._mark_free_devices()
            return
        for id in self._rivals[own]:
            if not self.running or not self._shut_out(self.view.devices[id]):
                self._free[id] = self.view.devices[id]
                del self.view.held[id]

    def _shut_out(self, device: Device) -> Grant | None:
        """The grant, if any, that holds some of the device's hardware."""
        if len(self._rivals[device.id]) == 1 and self.running.keys() <= self._rivals.keys():
            return self.running.get(device.id)
        for grant in self.running.values():
            if grant.device is not None and grant.device.resources & device.resources:
                return grant
        return None

    def _mark_free_devices(self) -> None:
        self._free.clear()
        self.view.held.clear()
        for id, device in self.view.devices.items():
            grant = self._shut_out(device)
            if grant is None or grant.device is None:
                self._free[id] = device
            else:
                self.view.held[id] = (grant.time, grant.time + grant.costs[grant.device.id].seconds)

    def _rebuild(self) -> None:
        """Start the policies afresh for a changed set of devices."""
        devices = self.view.devices
        self._rivals = {
            id: [other for other, d in devices.items() if d.resources & device.resources]
            for id, device in devices.items()
        }
        # A device comes last among its rivals, so that they take turns at being offered.
        for id, rivals in self._rivals.items():
            rivals.sort(key=id.__eq__)
        self._mark_free_devices()
        jobs = [*self._waiting, *self._parked]
        if self._diverted:
            self.changes = dict.fromkeys(jobs)
        self._waiting.clear()
        self._parked.clear()
        self._levels.clear()
        self._priorities.clear()
        for job in jobs:
            job.group = None
            self._admit(job)

    def _price(self, group: Group) -> None:
        if group.revision == self._pricer.revision:
            return
        costs: dict[str, Cost] = {}
        for option in group.demand.options:
            if (device := self.view.devices.get(option.device)) is not None:
                cost = self._pricer.price(group.demand.work, device, option)
                if device.id not in costs or cost.seconds < costs[device.id].seconds:
                    costs[device.id] = cost
        group.costs = costs
        group.seconds = {id: cost.seconds for id, cost in costs.items()}
        group.best = min(group.seconds, key=group.seconds.__getitem__)
        group.revision = self._pricer.revision

    def _reprice(self) -> None:
        self._priced_revision = self._pricer.revision
        self.view.revision += 1
        for priority in self._priorities[-LEVELS_ASKED:]:
            for group in self._levels[priority].policy.groups:
                self._price(group)
