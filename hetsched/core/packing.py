"""Places for programs that do not fit one device's queue: on some cores, on several cards, or
on a shared card.

They go in order of priority, deadline and arrival. The first that must wait for some hardware
reserves it, and later jobs may use that only if they should have ended by then (EASY backfilling).
The jobs that wait for a policy have their turns in the same order.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from hetsched.core import sharing, turns
from hetsched.core.bookings import Booking, Bookings, Place, core_unit
from hetsched.core.jobs import Group, Job
from hetsched.core.policy import Policy, View, remaining
from hetsched.core.queues import DeviceQueue
from hetsched.core.values import Cost, Demand, Device, Needs, Pricer

_WHOLE = Needs()


class Start(NamedTuple):
    job: Job
    device: Device
    why: str
    costs: dict[str, Cost]
    place: Place | None
    """None for a policy's job, which goes into its device's queue."""


class _Slot(NamedTuple):
    end: float
    wait: float
    device: str
    place: Place
    units: list[str]


class Packer:
    def __init__(
        self,
        view: View,
        queues: Mapping[str, DeviceQueue],
        policy: type[Policy],
        pricer: Callable[[], Pricer],
        price: Callable[[Group], None],
    ) -> None:
        self.view, self.queues, self.pricer, self.price = view, queues, pricer, price
        self.policy, self.bookings = policy, Bookings()
        self.waiting: dict[Job, Group] = {}
        self.closed: dict[str, Job] = {}
        """By unit: the job that has reserved it, and so keeps the policies from it."""
        self._groups: dict[tuple[int, Demand], Group] = {}

    def add(self, job: Job, demand: Demand) -> None:
        group = self.waiting[job] = self._groups.setdefault((job.priority, demand), Group(demand))
        group.jobs[job] = None

    def remove(self, job: Job) -> None:
        del (group := self.waiting.pop(job)).jobs[job]
        if not group.jobs:
            del self._groups[job.priority, group.demand]
        if not self.waiting:
            self.closed = {}

    def book(self, job: Job, device: Device, cost: Cost, place: Place | None) -> None:
        """Without a `place` the job has its device through that one's queue."""
        needs, now = cost.option.needs or _WHOLE, self.view.now
        held = place.units(self.view.devices) if place else []
        busy: list[str] = []
        if needs.busy_cores:
            taken = self.busy()
            busy = [unit for unit in map(core_unit, needs.among) if unit not in taken]
        tenants = self.bookings.on(device) if needs.shares else []
        slower = sharing.slowdown(self.pricer(), (job.work, device, cost.option), tenants)
        end = now + cost.busy_seconds * (slower if slower < math.inf else 1.0)
        place = place or whole(device)
        busy = busy[: needs.busy_cores]
        self.bookings.add(Booking(job, device, cost, needs, place, held, busy, now, end))

    def busy(self) -> dict[str, float]:
        """The seconds until each unit that is in use should be free."""
        spans: list[tuple[Iterable[str], float, float]] = [
            (queue.device.resources, queue.since, queue.since + queue.seconds + queue.promised)
            for queue in self.queues.values()
            if queue.grants or queue.promised
        ]
        spans += [([*own.held, *own.busy], own.start, own.end) for own in self.bookings.of.values()]
        found: dict[str, float] = {}
        for units, start, end in spans:
            left = remaining(start, end, self.view.now)
            found |= {unit: max(found.get(unit, 0.0), left) for unit in units}
        return found

    def starts(
        self,
        others: Iterable[Group],
        rank: Callable[[int], int],
        favoured: Job | None,
        policies_follow: bool,
    ) -> Iterator[Start]:
        """Each must be started before the next is asked for. `others` wait for the policies.

        If those follow, a free device is left for an earlier job of theirs.
        """
        turn = _Turn(self, policies_follow)
        if favoured is not None and favoured in self.waiting:
            self.waiting[favoured].jobs.move_to_end(favoured, last=False)

        groups = dict.fromkeys(self._groups.values(), True) | dict.fromkeys(others, False)
        for group in groups:
            self.price(group)
        urgent = self._would_end_last(groups, turn.busy)
        # A wide job keeps its reservation, or its hardware would be drained for nothing.
        held = Counter(self.closed.values())

        def entry(group: Group, is_ours: bool) -> tuple[tuple[float, ...], bool, Group]:
            first, is_owed = group.first, favoured in group.jobs
            place = -1 if held[first] > 1 else urgent.get(group, len(urgent))
            due = place, self.policy.turn_of(group), first.id
            return (
                (-rank(first.priority), -is_owed, first.deadline, *due, id(group)),
                is_ours,
                group,
            )

        heap = [entry(*pair) for pair in groups.items()]
        heapq.heapify(heap)
        while heap and self.waiting:
            _, is_ours, group = heapq.heappop(heap)
            if start := turn.pack(group) if is_ours else turn.let_in(group):
                yield start
                turn.busy = self.busy()
                if group.jobs:
                    heapq.heappush(heap, entry(group, is_ours))
            elif not self.policy.fills_in:
                break
        self.closed = turn.closed if self.waiting else {}

    def _would_end_last(
        self, groups: Iterable[Group], busy: Mapping[str, float]
    ) -> dict[Group, int]:
        """Their ranks, once no more jobs come. Those for cards are ranked apart from the others."""
        ranks: dict[Group, int] = {}
        if not self.policy.end_weight or self.view.arrivals.go_on(self.view.now):
            return ranks
        devices, in_turn = self.view.devices, sorted(groups, key=self.policy.turn_of)
        for is_cpu in (False, True):
            own = [group for group in in_turn if (devices[group.best].kind == "cpu") == is_cpu]
            units = {
                u for d in devices.values() if (d.kind == "cpu") == is_cpu for u in d.resources
            }
            jobs = []
            for group in own:
                needs = group.costs[group.best].option.needs or _WHOLE
                width = (needs.cores or len(units)) if is_cpu else needs.cards
                jobs.append((group.seconds[group.best], width * len(group.jobs) / len(units)))
            left = [busy.get(unit, 0.0) for unit in units] or [0.0]
            ranks |= {
                own[i]: at for at, i in enumerate(turns.for_early_end(jobs, fmean(left), max(left)))
            }
        return ranks


def whole(device: Device) -> Place:
    return Place(cores=device.cores) if device.kind == "cpu" else Place((device.id,))


class _Turn:
    """One pass over the waiting jobs."""

    def __init__(self, packer: Packer, policies_follow: bool) -> None:
        self._packer, self._devices, self._is_polite = packer, packer.view.devices, policies_follow
        self.busy, self._waits = packer.busy(), packer.policy.waits_for_faster
        self.closed: dict[str, Job] = {}
        self._reserved: dict[str, float] = {}
        """By unit: in how many seconds an earlier job wants it."""
        self._hopeless: set[object] = set()
        """Options that hardware in use rules out, however short the job."""

    def pack(self, group: Group) -> Start | None:
        if (options := group.demand.options) in self._hopeless:
            return None
        now = min(self._slots(group, self._usable_now), default=None)
        later = min(self._slots(group, self._usable_later), default=None)
        if now and not (later and later.wait and later.end < now.end and self._waits):
            why = "it ends soonest here"
            if any(unit in self._reserved for unit in now.units):
                why = "it should end before an earlier job can start here"
            return Start(group.first, self._devices[now.device], why, group.costs, now.place)
        if later:
            self._reserved |= dict.fromkeys(later.units, later.wait)
            self.closed |= dict.fromkeys(later.units, group.first)
        elif not any(option.needs and option.needs.shares for option in options) and not any(
            self._slots(group, lambda unit, _: math.inf if unit in self.busy else 0.0)
        ):
            self._hopeless.add(options)
        return None

    def let_in(self, group: Group) -> Start | None:
        """A policy's job fills in before a reservation, or else wants its best device."""
        for id in sorted(group.seconds, key=group.seconds.__getitem__):
            device, high = self._devices[id], group.costs[id].prediction.high
            if not self.closed.keys().isdisjoint(device.resources) and not any(
                self._usable_now(unit, high) for unit in device.resources
            ):
                why = "it should end before an earlier job can start here"
                return Start(group.first, device, why, group.costs, None)
        units = self._devices[group.best].resources
        wait = max(self._usable_later(unit, 0.0) for unit in units)
        if wait < math.inf and (self._is_polite or not self.busy.keys().isdisjoint(units)):
            self._reserved |= dict.fromkeys(units, wait)
        return None

    def _usable_now(self, unit: str, high: float) -> float:
        is_taken = unit in self.busy or high > self._reserved.get(unit, math.inf)
        return math.inf if is_taken else 0.0

    def _usable_later(self, unit: str, _: float) -> float:
        return math.inf if unit in self._reserved else self.busy.get(unit, 0.0)

    def _slots(self, group: Group, wait_for: Callable[[str, float], float]) -> Iterator[_Slot]:
        """`wait_for` is given a unit, and the longest that the job may hold it."""
        for id, cost in group.costs.items():
            device, needs, seconds = self._devices[id], cost.option.needs or _WHOLE, cost.seconds
            high, joined = cost.prediction.high, self._joining(group, device, cost)
            if joined < math.inf:
                seconds, high = seconds * joined, high * joined
            cards: list[tuple[float, str]] = []
            if joined < math.inf:
                cards = [(0.0, id)]
            elif device.kind != "cpu":
                cards = self._cards(group, device, needs.cards, wait_for, high)
            cores = needs.among if needs.cores else whole(device).cores
            waits = [(wait_for(core_unit(core), high), core) for core in cores]
            waits = sorted(waits, key=lambda pair: pair[0])[: needs.cores or None]
            wait = max((pair[0] for pair in (*cards, *waits)), default=math.inf)
            if wait < math.inf and len(waits) >= needs.cores:
                place = Place(tuple(id for _, id in cards), tuple(core for _, core in waits))
                yield _Slot(wait + seconds, wait, id, place, place.units(self._devices))

    def _joining(self, group: Group, device: Device, cost: Cost) -> float:
        """Its slowdown on a card that is in use. Infinite if it cannot join that now."""
        packer, needs = self._packer, cost.option.needs
        if not (needs and needs.shares and (tenants := packer.bookings.on(device))):
            return math.inf
        factor = sharing.slowdown(
            packer.pricer(), (group.demand.work, device, cost.option), tenants
        )
        wanted = min(self._reserved.get(unit, math.inf) for unit in device.resources)
        return factor if factor * cost.prediction.high <= wanted else math.inf

    def _cards(
        self,
        group: Group,
        lead: Device,
        count: int,
        wait_for: Callable[[str, float], float],
        high: float,
    ) -> list[tuple[float, str]]:
        """With their waits. The slowest card sets a job's pace, so none is slower than `lead`."""

        def wait(device: Device) -> float:
            return max(wait_for(unit, high) for unit in device.resources)

        others = {
            device.resources: device
            for id, seconds in (group.seconds.items() if count > 1 else ())
            if (device := self._devices[id]).kind != "cpu"
            and device.vendor == lead.vendor
            and device.resources != lead.resources
            and seconds <= group.seconds[lead.id]
        }
        best = sorted(others.values(), key=lambda other: (wait(other), other.model != lead.model))
        chosen = [(wait(device), device.id) for device in (lead, *best[: count - 1])]
        return chosen if len(chosen) == count else [(math.inf, lead.id)]
