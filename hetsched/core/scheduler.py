"""The state machine: events go in with their time, grants come out with their reason."""

import bisect
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from hetsched.core import helpers
from hetsched.core.backlog import Backlog
from hetsched.core.bookings import Place
from hetsched.core.chains import SWITCH_SECONDS
from hetsched.core.jobs import SEVERAL, Grant, Group, Job
from hetsched.core.packing import Packer
from hetsched.core.policy import Choice, Policy, Trial, View
from hetsched.core.queues import GRAIN_SECONDS, DeviceQueue
from hetsched.core.reuse import Costs, Decisions
from hetsched.core.splitting import HELPING, Splitter
from hetsched.core.values import Demand, Device, Option, Pricer, Work
from hetsched.errors import UsageError

PATIENCE = 64
"""A job is starved once this many grants, plus twice the backlog, have passed it by."""
MAX_COUNTED_BACKLOG = 1024
AGED_SHARE = 8
"""At most one grant in so many goes to a starved job."""
LEVELS_ASKED = 16
"""Priority levels, from the top, that are offered a free device."""

_new = tuple.__new__  # skips a named tuple's argument parsing


class Scheduler:
    """Grants jobs their places in the devices' queues.

    Report events with `submit`, `enqueued`, `finish`, `hand_back`, `cancel`, `refresh`,
    `add_device` and `remove_device`, then call `decide`. Call it also when `wake_at` comes.

    Every job is granted and finished exactly once. It is granted after all those that it follows
    have ended, or behind them on their device. That includes cancelled jobs, which get a grant
    without a device, so that what follows them still waits for what came before them.
    """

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
        self._make_policy = policy
        self.pricer = pricer
        self._priced_revision = pricer.revision
        self._splitter = Splitter(self.view.devices, self.prices)
        self.packer = Packer(self.view, self.queues, policy, lambda: self.pricer, self._price)
        self._packed_at = -1
        """The `view.revision` of the last packing, if nothing has come or gone since."""
        self._free: dict[str, Device] = {}
        """Those whose queues have room, longest idle first."""
        self._changed: dict[DeviceQueue, None] = {}
        """Queues that `_free` and the view may be wrong about."""
        self._followed: dict[DeviceQueue, None] = {}
        self._levels: dict[int, Backlog] = {}
        self._priorities: list[int] = []
        self._rank: Callable[[int], int] = int
        self._waiting: OrderedDict[Job, Demand] = OrderedDict()
        self._promised: dict[Job, tuple[Choice, Costs, float]] = {}
        """Chosen, but waiting for a predecessor elsewhere, or for the hardware to drain."""
        self._parked: dict[Job, None] = {}
        self._granted: list[Grant] = []
        self._turn = 0
        self._last_aged_turn = 0
        self._peak_backlog = 0
        self.view.devices.update((device.id, device) for device in devices)
        self._rebuild()

    @property
    def running(self) -> dict[str, Grant]:
        """The oldest grant of each device that has any."""
        found = {id: queue.grants[0] for id, queue in self.queues.items() if queue.grants}
        for job, booking in self.packer.bookings.of.items():
            for id in booking.place.cards or [booking.device.id]:
                assert job.grant is not None
                found.setdefault(id, job.grant)
        return found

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
        decision = self.decisions.of((work.kernel, job.enqueued_on))
        if decision is None or self._waiting or self._parked or self._promised or self._followed:
            return None
        if (price := decision.prices.get(likeness)) is None or decision.priority != job.priority:
            return None
        costs, seconds, _ = price
        queue = decision.queue
        if seconds > decision.budget or job.seconds + seconds > GRAIN_SECONDS:
            return None
        if job.mark != queue.total:
            return None  # another job has been put behind it
        decision.budget -= seconds
        decision.spent += seconds
        job.seconds += seconds
        queue.seconds += seconds
        job.mark = queue.total = queue.total + seconds
        return costs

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
            self._withdraw(job, job.group, chosen=False)
        elif job in self._promised:
            self._take_promise(job)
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
        self._rank = rank
        self._priorities.sort(key=rank)

    def divert(self, diverted: bool) -> None:
        """Leave the choice of devices to another scheduler, or take it back.

        Meanwhile ready jobs appear in `changes`, and start by `assign`.
        """
        self._diverted, self.changes = diverted, {}
        self._rebuild()

    def can_start(self, job: Job, device: str, now: float) -> bool:
        queue = self.queues[device]
        if (job.blockers and job.behind != device) or any(q.grants for q in queue.rivals):
            return False
        if self.packer.bookings.on(queue.device):
            return False
        return queue.has_room(now) if job.pipelined else not queue.grants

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
        self._update_free()
        self.wake_at = min(filter(None, [self.wake_at, self._next_overrun()]), default=None)

    def _pack(self, policies_follow: bool) -> None:
        others = [group for level in self._levels.values() for group in level.policy.groups]
        starts = self.packer.starts(others, self._rank, self.favoured, policies_follow)
        for job, device, why, costs, place in starts:
            if job.group is None:
                self.packer.remove(job)
            else:
                self._withdraw(job, job.group, chosen=False)
            self._granted.append(self._occupy(job, device, why, costs, place))

    def _place(self, now: float) -> None:
        self.view.now = now
        for job, (choice, *_) in list(self._promised.items()) if self._promised else ():
            if self.can_start(job, choice.device.id, now):
                self._granted.append(self._begin(*self._take_promise(job)))
        for queue in list(self._followed):
            followers = queue.followers
            while followers and queue.has_room(now):
                self._release(followers.popitem(last=False)[0], now)
            if not followers:
                del self._followed[queue]
        while self._waiting and self._update_free():
            if self._priced_revision != self.pricer.revision:
                self._reprice()
            if not self._choose():
                self.wake_at = self._next_overrun()
                break
        for queue in self._changed if self._waiting or self._promised else self._followed:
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
            job.turn = self._turn
            self._admit(job)

    def _reuse(self, job: Job, now: float) -> bool:
        """Grant the job its place by an earlier decision, if that one's premises hold."""
        behind = job.behind if job.blockers else ""
        if (self._waiting or self._parked) and (not behind or self._outranked(job)):
            return False
        decision = self.decisions.of((job.work.kernel, behind))
        if decision is None or decision.budget <= 0.0 or decision.priority != job.priority:
            return False
        queue = decision.queue
        if job.cancelled or not job.is_at_home(queue.id):
            return False
        price = decision.prices.get(job.likeness) or self.decisions.price(decision, job)
        if price is None or (self._promised and self._is_draining(queue)):
            return False
        costs, seconds, _ = price
        if seconds > decision.budget:
            return False
        if not behind:
            # A job that is worth a switch should not queue up while another device may be idle.
            if queue.grants and (seconds > SWITCH_SECONDS or not queue.has_room(now)):
                return False
            for rival in queue.rivals:
                if rival.grants:
                    return False
        decision.budget -= seconds
        decision.spent += seconds
        job.grant = grant = _new(Grant, (job, queue.device, now, decision.why, costs))
        queue.append(job, grant, seconds, now)
        self._changed[queue] = None
        self._granted.append(grant)
        return True

    def _choose(self) -> bool:
        """Ask the policies for one choice, and say whether there was any."""
        free = list(self._free.values())
        if (closed := self.packer.closed) and not (
            free := [device for device in free if closed.keys().isdisjoint(device.resources)]
        ):
            return False
        oldest = next(iter(self._waiting))
        owed, why = self.favoured, "its client had had less than its share"
        if self._turn - oldest.turn > PATIENCE and self._starved(oldest):
            owed, why = oldest, "it had waited too long"
        elif owed is not None and (owed.group is None or self._outranked(owed)):
            owed = None
        if owed is not None:
            device = self._best_device(owed)
            if any(device is other for other in free):
                if owed is oldest:
                    self._last_aged_turn = self._turn
                return self._start(Choice(owed, device, why), chosen=False)
            # Keep its hardware from being taken piece by piece.
            free = [d for d in free if not d.resources & device.resources]
            if not free:
                return False
        for priority in self._priorities[: -LEVELS_ASKED - 1 : -1]:
            level = self._levels[priority]
            if level.size and (choice := level.policy.choose(free)) is not None:
                return self._start(choice, chosen=True)
        if self._promised or closed or self.running:
            return False
        choice = Choice(oldest, self._best_device(oldest), "nothing else was running")
        return self._start(choice, chosen=False)

    def _outranked(self, job: Job) -> bool:
        own = self._rank(job.priority)
        return any(self._rank(p) > own and self._levels[p].size for p in self._priorities[-2:])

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

    def _start(self, choice: Choice, chosen: bool) -> bool:
        job, device, _ = choice
        group = job.group
        if group is None or device.id not in self._free or device.id not in group.costs:
            raise UsageError(
                f"The policy chose job {job.id} for {device.id}. It must choose a waiting job "
                "and a free device that is in that job's group.seconds."
            )
        policy = self._levels[job.priority].policy
        budget = policy.budget_seconds if chosen and not isinstance(choice, Trial) else 0.0
        self._withdraw(job, group, chosen)
        if self._splitter.is_long_enough(job, group.costs[device.id]):
            self._consider_splitting(job, device.id, policy)
        if self.can_start(job, device.id, self.view.now):
            self._granted.append(self._begin(choice, group.costs, budget))
        else:
            self._promised[job] = choice, group.costs, budget
            queue = self.queues[device.id]
            queue.promised += group.costs[device.id].busy_seconds
            self._changed[queue] = None
        return True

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
            levels = (level for at, level in self._levels.items() if at != HELPING and level.size)
            return wait + sum(level.policy.planned_seconds(id) for level in levels)

        if (
            split := self._splitter.plan(job, device, self.view.start(job, device), idle_in)
        ) is not None:
            job.split, job.pipelined, job.eager = split, False, False
            self.decisions.revoke()

    def _take_promise(self, job: Job) -> tuple[Choice, Costs, float]:
        choice, costs, _ = promise = self._promised.pop(job)
        queue = self.queues[choice.device.id]
        left = queue.promised - costs[choice.device.id].busy_seconds
        queue.promised, self._changed[queue] = left if left > 1e-12 else 0.0, None
        return promise

    def _is_draining(self, queue: DeviceQueue) -> bool:
        """Whether a chosen job waits for nothing but this queue's hardware."""
        return any(
            not job.blockers and choice.device.resources & queue.device.resources
            for job, (choice, *_) in self._promised.items()
        )

    def _begin(self, choice: Choice, costs: Costs, budget: float) -> Grant:
        job, device, why = choice
        self._turn += 1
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
            self._changed = dict.fromkeys(self.queues.values())
            return job.grant
        queue = self.queues[device.id]
        queue.add(job.grant, cost)
        self._changed[queue] = None
        if job.split is not None:
            helpers.enter(self, job, job.split, device.id, self.view.now)
        return job.grant

    def _next_overrun(self) -> float | None:
        """When the first running job will be half again as old as expected."""
        now = self.view.now
        times = [start + 1.5 * (max(end, now) - start) for start, end in self.view.held.values()]
        return max(min(times), now + 1e-3) if times else None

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
        level = self._levels.get(job.priority)
        if level is None:
            level = self._levels[job.priority] = Backlog(self._make_policy(self.view), self._price)
            bisect.insort(self._priorities, job.priority, key=self._rank)
        self._waiting[job] = demand
        if len(self._waiting) > self._peak_backlog:
            self._peak_backlog = len(self._waiting)
        level.add(job, demand)
        for id, seconds in (
            self.decisions.take_spent(demand.work, self.queues) if job.pipelined else ()
        ):
            if job.group is not None and job.group.active:
                level.policy.reused(job.group, id, seconds)

    def _withdraw(self, job: Job, group: Group, chosen: bool) -> None:
        del self._waiting[job]
        if not self._waiting:
            self._peak_backlog = 0
        level = self._levels[job.priority]
        level.remove(job, group, chosen)
        if not level.size and job.priority:
            del self._levels[job.priority]
            del self._priorities[
                bisect.bisect_left(self._priorities, self._rank(job.priority), key=self._rank)
            ]

    def _vacate(self, job: Job, now: float) -> None:
        grant, job.grant, self._packed_at = job.grant, None, -1
        if self.packer.bookings.of and (booking := self.packer.bookings.of.get(job)):
            self.packer.bookings.remove(job, now)
            if booking.held:
                self._changed = dict.fromkeys(self.queues.values())
                return
        if grant is not None and (device := grant.device) is not None:
            queue = self.queues[device.id]
            queue.remove(job, grant, now)
            self._changed[queue] = None
        if grant is not None and job.split is not None:
            helpers.leave(self, job, job.split, grant.device, now)

    def update_view(self, now: float) -> View:
        """For readers other than the policy."""
        self.view.now = now
        self._update_free()
        return self.view

    def _update_free(self) -> bool:
        """Say whether any device is free."""
        changed, view = self._changed, self.view
        # A pipelined job's queue gains room as time passes, so it stays among the changed.
        self._changed = {q: None for q in changed if q.grants and q.grants[-1].job.pipelined}
        # A device comes last among its rivals, so that they take turns at being offered.
        for queue in {each: None for q in changed for each in (*q.rivals, q)}:
            if (id := queue.device.id) not in view.devices:
                continue
            busy = [q for q in (queue, *queue.rivals) if q.grants]
            spans = [(own.end, own.start) for own in self.packer.bookings.on(queue.device)]
            if not (spans or self._is_draining(queue)) and all(q.is_open(view.now) for q in busy):
                self._free[id] = queue.device
            else:
                self._free.pop(id, None)
            spans += [(q.since + q.seconds, q.since) for q in busy]
            if spans or queue.promised:
                end, start = max(spans, default=(view.now, view.now))
                view.held[id] = start, end + queue.promised
            else:
                view.held.pop(id, None)
        return bool(self._free)

    def _reset_devices(self) -> None:
        for id, device in self.view.devices.items():
            self.queues.setdefault(id, DeviceQueue(device)).device = device
        for queue in (queues := self.queues.values()):
            own = queue.device.resources
            queue.rivals = [q for q in queues if q is not queue and q.device.resources & own]
        self._free = dict(self.view.devices)
        self.view.held.clear()
        self._changed = dict.fromkeys(queues)

    def _rebuild(self) -> None:
        """Start the policies afresh for a changed set of devices."""
        self._reset_devices()
        self.decisions.revoke()
        promised = [self._take_promise(job)[0].job for job in list(self._promised)]
        jobs = [*promised, *self._waiting, *self._parked, *self.packer.waiting]
        for job in list(self.packer.waiting):
            self.packer.remove(job)
        if self._diverted:
            self.changes = dict.fromkeys(jobs)
        self._waiting.clear()
        self._parked.clear()
        self._levels.clear()
        self._priorities.clear()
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
        for priority in self._priorities[-LEVELS_ASKED:]:
            for group in self._levels[priority].policy.groups:
                self._price(group)


def _put_behind(job: Job, earlier: Job) -> None:
    job.behind = earlier.enqueued_on if job.behind in ("", earlier.enqueued_on) else SEVERAL
    if earlier.mark > job.mark:
        job.mark = earlier.mark


def _leaving(option: Option, device: str) -> Option:
    if option.device == device:
        return option
    return option._replace(later_seconds=option.later_seconds + SWITCH_SECONDS)
