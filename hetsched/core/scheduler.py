"""The state machine: events go in with their time, grants come out with their reason."""

import math
from collections.abc import Callable, Hashable, Iterable

from hetsched.core import helpers
from hetsched.core.bookings import Place
from hetsched.core.chains import SWITCH_SECONDS
from hetsched.core.jobs import SEVERAL, Grant, Group, Job
from hetsched.core.levels import Levels
from hetsched.core.occupancy import Occupancy
from hetsched.core.packing import Packer
from hetsched.core.policy import Choice, Policy, Trial, View
from hetsched.core.queues import DeviceQueue
from hetsched.core.reuse import Costs, Decisions
from hetsched.core.splitting import HELPING, Splitter
from hetsched.core.values import Demand, Device, Option, Pricer, Work
from hetsched.errors import UsageError

_new = tuple.__new__  # skips a named tuple's argument parsing


class Scheduler:
    """Grants jobs their places in the devices' queues.

    Report events with `submit`, `enqueued`, `finish`, `hand_back`, `cancel`, `refresh`,
    `add_device` and `remove_device`, then call `decide`. Call it also when `wake_at` comes.

    Every job is granted and finished exactly once. It is granted after all those that it follows
    have ended, or behind them on their device. That includes cancelled jobs, which get a grant
    without a device, so that what follows them still waits for what came before them.
    """

    _occupancy_type = Occupancy

    def __init__(self, devices: Iterable[Device], policy: type[Policy], pricer: Pricer) -> None:
        self.view = View()
        self.wake_at: float | None = None
        """When to call `decide` if nothing else happens first."""
        self.queues: dict[str, DeviceQueue] = {}
        """Those of removed devices stay, for the jobs that are still in them."""
        self.decisions = Decisions(self._prices_of)
        self.favoured: Job | None = None
        """A job that is owed its turn. It goes next, unless one of higher priority waits."""
        self.changes: dict[Job, Demand | None] = {}
        """While diverted: each ready job's new demand, or None where the old one is void."""
        self._diverted = False
        self.pricer = pricer
        self._priced_revision = pricer.revision
        self._splitter = Splitter(self.view.devices, self.prices)
        self.packer = Packer(self.view, self.queues, policy, lambda: self.pricer, self._price)
        self._packed_at = -1
        """The `view.revision` of the last packing, if nothing has come or gone since."""
        self._occupancy = self._occupancy_type(self.view, self.queues, self.packer.bookings)
        self._levels = Levels(self.view, policy, self._price)
        self._waiting, self._promised = self._levels.waiting, self._occupancy.promised
        self._followed: dict[DeviceQueue, None] = {}
        self._parked: dict[Job, None] = {}
        self._granted: list[Grant] = []
        self.view.devices.update((device.id, device) for device in devices)
        self._rebuild()

    @property
    def running(self) -> dict[str, Grant]:
        """The oldest grant of each device that has any."""
        return self._occupancy.running

    @property
    def is_contended(self) -> bool:
        """Whether a job may be waiting for a device, here or at another scheduler."""
        return self._diverted or bool(self._waiting or self._promised or self.packer.waiting)

    # Events

    def submit(self, job: Job, after: Iterable[Job], now: float) -> None:
        """A job has arrived. It comes after every job in `after`."""
        self.view.now = now
        for earlier in after:
            if not earlier.done:
                earlier.followers.append(job)
                job.blockers += 1
                if earlier.enqueued_on:
                    _put_behind(job, earlier)
                else:
                    job.unqueued += 1
        if not job.blockers:
            self._release(job, now)
        elif not job.unqueued:
            self._line_up(job, now)

    def enqueued(self, job: Job, now: float) -> None:
        """A pipelined job is with its driver. It can no longer be handed back."""
        assert job.grant is not None and job.grant.device is not None
        job.enqueued_on = job.grant.device.id
        for follower in job.followers:
            _put_behind(follower, job)
            follower.unqueued -= 1
            if not follower.unqueued:
                self._line_up(follower, now)

    def extend(self, job: Job, work: Work, likeness: Hashable) -> Costs | None:
        """Add work to an enqueued job, if a decision covers it and nothing else wants a turn."""
        if self._waiting or self._parked or self._promised or self._followed:
            return None
        return self.decisions.extend(job, work, likeness)

    def finish(self, job: Job, now: float) -> None:
        """A granted job has ended, well or badly."""
        self.view.now = now
        self._vacate(job, now)
        job.done = True
        if (split := job.split) is not None and split.jobs and not job.is_helper:
            self._splitter.learn(job, split, now)
            helpers.dismiss(self, split, now)
            split.jobs = []
        for follower in job.followers:
            follower.blockers -= 1
            if not job.enqueued_on:
                follower.unqueued -= 1
            if follower.released:
                continue
            if not follower.blockers:
                if (queue := self.queues.get(follower.behind)) is not None:
                    queue.followers.pop(follower, None)
                self._release(follower, now)
            elif not follower.unqueued and not job.enqueued_on:
                self._line_up(follower, now)
        job.followers.clear()

    def hand_back(self, job: Job, now: float) -> None:
        """A granted job gives up its place and waits again, with a fresh demand."""
        self.view.now = now
        self._vacate(job, now)
        job.released = not job.blockers
        if job.released:
            self._admit(job)

    def cancel(self, job: Job, now: float) -> None:
        """The job no longer wants a device. This does not stop one that is granted."""
        job.cancelled = True
        self.refresh(job, now)

    def refresh(self, job: Job, now: float) -> None:
        """The job's demand has changed."""
        self.view.now = now
        if job.done:  # its group may be that of a scheduler that was dropped
            return
        if job.group is not None:
            self._levels.withdraw(job, job.group, chosen=False)
        elif job in self._promised:
            self._occupancy.take_promise(job)
        elif job in self.packer.waiting:
            self.packer.remove(job)
        elif job in self._parked:
            del self._parked[job]
            if self._diverted:
                self.changes[job] = None
        else:
            return
        self._packed_at = -1
        self._admit(job)

    def add_device(self, device: Device, now: float) -> None:
        self.view.now = now
        self.view.devices[device.id] = device
        self._rebuild()

    def remove_device(self, id: str, now: float) -> None:
        """The device takes no more jobs. Those in its queue must still be finished."""
        self.view.now = now
        del self.view.devices[id]
        self._rebuild()

    def rank_priorities(self, rank: Callable[[int], int]) -> None:
        """Serve priorities in this order, the highest first. No two may have the same rank."""
        self._levels.rank_by(rank)

    def divert(self, diverted: bool) -> None:
        """Leave the choice of devices to another scheduler, or take it back.

        Meanwhile ready jobs appear in `changes`, and start by `assign`.
        """
        self._diverted, self.changes = diverted, {}
        self._rebuild()

    def can_start(self, job: Job, device: str, now: float) -> bool:
        return self._occupancy.can_start(job, device, now)

    def assign(
        self, job: Job, device: str, why: str, costs: Costs, budget: float, now: float
    ) -> Grant:
        """Start a diverted job on a device where it can."""
        del self._parked[job]
        if not self.queues[device].grants and self._splitter.is_long_enough(job, costs[device]):
            self.update_view(now)
            self._consider_splitting(job, device, None)
        return self._begin(Choice(job, self.view.devices[device], why), costs, budget)

    def seat(self, job: Job, why: str, now: float, place: Place | None = None) -> Grant:
        """Start a job that has one option, without asking the policy.

        Its device is idle, unless it has a `place` already.
        """
        self.view.now, demand = now, job.demand()
        assert demand is not None
        device = self.view.devices[demand.options[0].device]
        return self._occupy(job, device, why, self.prices(demand), place)

    # Decisions

    def decide(self, now: float) -> list[Grant]:
        """Return the jobs that have been given a place."""
        if self.wake_at is not None:
            if now >= self.wake_at:
                self.view.revision += 1
            self.wake_at = None
        if self.packer.waiting:
            self._pack_and_place(now)
        elif self._followed or self._waiting or self._promised:
            self._place(now)
        grants, self._granted = self._granted, []
        return grants

    def _pack_and_place(self, now: float) -> None:
        self.view.now = now
        if is_news := self._packed_at != self.view.revision + self.pricer.revision:
            self._pack(policies_follow=True)
        self._place(now)
        if is_news and self._waiting:
            self._pack(policies_follow=False)
        self._packed_at = self.view.revision + self.pricer.revision
        self._occupancy.update()
        self.wake_at = min(
            filter(None, [self.wake_at, self._occupancy.next_overrun()]), default=None
        )

    def _pack(self, policies_follow: bool) -> None:
        others = [group for level in self._levels.of.values() for group in level.policy.groups]
        starts = self.packer.starts(others, self._levels.rank, self.favoured, policies_follow)
        for job, device, why, costs, place in starts:
            if job.group is None:
                self.packer.remove(job)
            else:
                self._levels.withdraw(job, job.group, chosen=False)
            self._granted.append(self._occupy(job, device, why, costs, place))

    def _place(self, now: float) -> None:
        self.view.now = now
        for job, (choice, *_) in list(self._promised.items()) if self._promised else ():
            if self.can_start(job, choice.device.id, now):
                self._granted.append(self._begin(*self._occupancy.take_promise(job)))
        for queue in list(self._followed):
            followers = queue.followers
            while followers and queue.has_room(now):
                self._release(followers.popitem(last=False)[0], now)
            if not followers:
                del self._followed[queue]
        while self._waiting and self._occupancy.update():
            if self._priced_revision != self.pricer.revision:
                self._reprice()
            if not self._choose():
                self.wake_at = self._occupancy.next_overrun()
                break
        for queue in self._occupancy.changed if self._waiting or self._promised else self._followed:
            if (at := queue.room_at(now)) and at < (self.wake_at or math.inf):
                self.wake_at = at

    def _line_up(self, job: Job, now: float) -> None:
        """All that the job follows is enqueued, so it may go behind them once there is room."""
        if job.eager and job.behind != SEVERAL:
            queue = self.queues[job.behind]
            if not queue.followers and queue.has_room(now):
                self._release(job, now)
            else:
                queue.followers[job] = self._followed[queue] = None

    def _release(self, job: Job, now: float) -> None:
        job.released = True
        if not (job.pipelined and self._reuse(job, now)):
            job.turn = self._levels.turn
            self._admit(job)

    def _reuse(self, job: Job, now: float) -> bool:
        """Grant the job its place by an earlier decision, if that one's premises hold."""
        behind = job.behind if job.blockers else ""
        if (self._waiting or self._parked) and (not behind or self._levels.outranks(job)):
            return False
        decision = self.decisions.of((job.work.kernel, behind))
        if decision is None or (self._promised and self._occupancy.is_draining(decision.queue)):
            return False
        if (grant := self.decisions.grant(decision, job, bool(behind), now)) is None:
            return False
        self._occupancy.changed[decision.queue] = None
        self._granted.append(grant)
        return True

    def _choose(self) -> bool:
        """Ask the policies for one choice, and say whether there was any."""
        free, closed = list(self._occupancy.free.values()), self.packer.closed
        if closed and not (free := [d for d in free if closed.keys().isdisjoint(d.resources)]):
            return False
        if found := self._levels.choose(free, self.favoured, self._is_idle):
            self._start(*found)
        return found is not None

    def _is_idle(self) -> bool:
        return not (self._promised or self.packer.closed or self.running)

    def _start(self, choice: Choice, chosen: bool) -> None:
        job, device, _ = choice
        group = job.group
        if group is None or device.id not in self._occupancy.free or device.id not in group.costs:
            raise UsageError(
                f"The policy chose job {job.id} for {device.id}. It must choose a waiting job "
                "and a free device that is in that job's group.seconds."
            )
        policy = self._levels.of[job.priority].policy
        budget = policy.budget_seconds if chosen and not isinstance(choice, Trial) else 0.0
        self._levels.withdraw(job, group, chosen)
        if self._splitter.is_long_enough(job, group.costs[device.id]):
            self._consider_splitting(job, device.id, policy)
        if self.can_start(job, device.id, self.view.now):
            self._granted.append(self._begin(choice, group.costs, budget))
        else:
            self._occupancy.promise(choice, group.costs, budget)

    def _consider_splitting(self, job: Job, device: str, policy: Policy | None) -> None:
        """A job that is split has its devices to itself."""
        if policy is not None and not (policy.splits or job.must_split):
            return

        def idle_in(id: str) -> float:
            grants = self.queues[id].grants
            if grants and any(later is not job for later in grants[-1].job.followers):
                return math.inf  # a chain is under way there
            split = grants[-1].job.split if grants else None
            wait = 0.0 if split and not split.jobs else self.view.wait(id)  # its job has ended
            if policy is None:
                return math.inf if self._parked else wait
            levels = (
                level for at, level in self._levels.of.items() if at != HELPING and level.size
            )
            return wait + sum(level.policy.planned_seconds(id) for level in levels)

        if (
            split := self._splitter.plan(job, device, self.view.start(job, device), idle_in)
        ) is not None:
            job.split, job.pipelined, job.eager = split, False, False
            self.decisions.revoke()

    def _begin(self, choice: Choice, costs: Costs, budget: float) -> Grant:
        job, device, why = choice
        self._levels.turn += 1
        if job.pipelined:
            self.decisions.make(job, self.queues[device.id], why, costs, budget)
        return self._occupy(job, device, why, costs)

    def _occupy(
        self, job: Job, device: Device, why: str, costs: Costs, place: Place | None = None
    ) -> Grant:
        job.grant, cost = Grant(job, device, self.view.now, why, costs), costs[device.id]
        if cost.option.needs or place:
            self.packer.book(job, device, cost, place)
        if place:
            self._occupancy.change_all()
            return job.grant
        queue = self.queues[device.id]
        queue.add(job.grant, cost)
        self._occupancy.changed[queue] = None
        if job.split is not None:
            helpers.enter(self, job, job.split, device.id, self.view.now)
        return job.grant

    # Bookkeeping

    def _admit(self, job: Job) -> None:
        if (
            job.split is not None
            and job.split.jobs
            and job.split.division.is_busy
            and not job.is_helper
        ):
            self._parked[job] = None
            return
        demand = None if job.cancelled or (job.blockers and self._diverted) else job.demand()
        if demand is None:
            if job.blockers:
                job.released = False
            else:
                job.grant = _new(Grant, (job, None, self.view.now, "needs no device", {}))
                self._granted.append(job.grant)
            return
        if job.blockers:
            job.slack = self.queues[job.behind].total - job.mark
            demand = Demand(demand.work, tuple(_leaving(o, job.behind) for o in demand.options))
        if job.deadline < math.inf:
            demand = demand._replace(deadline=job.deadline)
        for option in demand.options:
            if option.device in self.view.devices:
                break
        else:
            self._parked[job] = None
            return
        if self._diverted:
            self._parked[job], self.changes[job] = None, demand
            return
        self._packed_at = -1
        if job.ready_at is None:
            job.ready_at = self.view.now
            # A batch's first launches may have gone by an earlier decision, and not come here.
            is_busy = self.is_contended or (not job.pipelined and self.running)
            self.view.arrivals.add(job.ready_at, not is_busy)
        if any(o.needs and not o.needs.is_one_device for o in demand.options):
            return self.packer.add(job, demand)
        policy = self._levels.add(job, demand)
        for id, seconds in (
            self.decisions.take_spent(demand.work, self.queues) if job.pipelined else ()
        ):
            if job.group is not None and job.group.active:
                policy.reused(job.group, id, seconds)

    def _vacate(self, job: Job, now: float) -> None:
        grant, job.grant, self._packed_at = job.grant, None, -1
        if self.packer.bookings.of and (booking := self.packer.bookings.of.get(job)):
            self.packer.bookings.remove(job, now)
            if booking.held:
                self._occupancy.change_all()
                return
        if grant is not None and (device := grant.device) is not None:
            queue = self.queues[device.id]
            queue.remove(job, grant, now)
            self._occupancy.changed[queue] = None
        if grant is not None and job.split is not None:
            helpers.leave(self, job, job.split, grant.device, now)

    def update_view(self, now: float) -> View:
        """For readers other than the policy."""
        self.view.now = now
        self._occupancy.update()
        return self.view

    def _rebuild(self) -> None:
        """Start the policies afresh for a changed set of devices."""
        self._occupancy.reset()
        self.decisions.revoke()
        promised = [self._occupancy.take_promise(job)[0].job for job in list(self._promised)]
        jobs = [*promised, *self._waiting, *self._parked, *self.packer.waiting]
        for job in list(self.packer.waiting):
            self.packer.remove(job)
        if self._diverted:
            self.changes = dict.fromkeys(jobs)
        self._parked.clear()
        self._levels.clear()
        for job in jobs:
            job.group = None
            self._admit(job)

    def prices(self, demand: Demand) -> Costs:
        """The cheapest option on each device."""
        costs: Costs = {}
        for option in demand.options:
            if (device := self.view.devices.get(option.device)) is not None:
                cost = self.pricer.price(demand.work, device, option)
                if device.id not in costs or cost.seconds < costs[device.id].seconds:
                    costs[device.id] = cost
        return costs

    def _prices_of(self, job: Job) -> Costs:
        return self.prices(Demand(job.work, job.present_options()))

    def _price(self, group: Group) -> None:
        if group.revision == self.pricer.revision:
            return
        costs = group.costs = self.prices(group.demand)
        group.seconds = {id: cost.seconds for id, cost in costs.items()}
        group.best = min(group.seconds, key=group.seconds.__getitem__)
        group.revision = self.pricer.revision

    def _reprice(self) -> None:
        self._priced_revision = self.pricer.revision
        self.view.revision += 1
        self._levels.reprice()


def _put_behind(job: Job, earlier: Job) -> None:
    job.behind = earlier.enqueued_on if job.behind in ("", earlier.enqueued_on) else SEVERAL
    if earlier.mark > job.mark:
        job.mark = earlier.mark


def _leaving(option: Option, device: str) -> Option:
    if option.device == device:
        return option
    return option._replace(later_seconds=option.later_seconds + SWITCH_SECONDS)
