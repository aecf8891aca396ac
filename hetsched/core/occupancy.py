"""Which jobs hold or are promised each device, and so which devices are free."""

from hetsched.core.bookings import Bookings
from hetsched.core.jobs import Grant, Job
from hetsched.core.policy import Choice, View
from hetsched.core.queues import DeviceQueue
from hetsched.core.reuse import Costs
from hetsched.core.values import Device

Promise = tuple[Choice, Costs, float]
"""With the seconds of like work that may follow on the same decision."""


class Occupancy:
    """Launches stand in the devices' queues, and programs have bookings."""

    def __init__(self, view: View, queues: dict[str, DeviceQueue], bookings: Bookings) -> None:
        self._view, self._queues, self._bookings = view, queues, bookings
        self.free: dict[str, Device] = {}
        """Those whose queues have room, longest idle first."""
        self.changed: dict[DeviceQueue, None] = {}
        """Queues that `free` and the view may be wrong about."""
        self.promised: dict[Job, Promise] = {}
        """Chosen, but waiting for a predecessor elsewhere, or for the hardware to drain."""

    @property
    def running(self) -> dict[str, Grant]:
        """The oldest grant of each device that has any."""
        found = {id: queue.grants[0] for id, queue in self._queues.items() if queue.grants}
        for job, booking in self._bookings.of.items():
            for id in booking.place.cards or [booking.device.id]:
                assert job.grant is not None
                found.setdefault(id, job.grant)
        return found

    def can_start(self, job: Job, device: str, now: float) -> bool:
        queue = self._queues[device]
        if (job.blockers and job.behind != device) or any(q.grants for q in queue.rivals):
            return False
        if self._bookings.on(queue.device):
            return False
        return queue.has_room(now) if job.pipelined else not queue.grants

    def promise(self, choice: Choice, costs: Costs, budget: float) -> None:
        self.promised[choice.job] = choice, costs, budget
        queue = self._queues[choice.device.id]
        queue.promised += costs[choice.device.id].busy_seconds
        self.changed[queue] = None

    def take_promise(self, job: Job) -> Promise:
        choice, costs, _ = promise = self.promised.pop(job)
        queue = self._queues[choice.device.id]
        left = queue.promised - costs[choice.device.id].busy_seconds
        queue.promised, self.changed[queue] = left if left > 1e-12 else 0.0, None
        return promise

    def is_draining(self, queue: DeviceQueue) -> bool:
        """Whether a chosen job waits for nothing but this queue's hardware."""
        return any(
            not job.blockers and choice.device.resources & queue.device.resources
            for job, (choice, *_) in self.promised.items()
        )

    def change_all(self) -> None:
        self.changed = dict.fromkeys(self._queues.values())

    def update(self) -> bool:
        """Brings `free` and the view up to date, and says whether any device is free."""
        changed, view = self.changed, self._view
        # A pipelined job's queue gains room as time passes, so it stays among the changed.
        self.changed = {q: None for q in changed if q.grants and q.grants[-1].job.pipelined}
        # A device comes last among its rivals, so that they take turns at being offered.
        for queue in {each: None for q in changed for each in (*q.rivals, q)}:
            if (id := queue.device.id) not in view.devices:
                continue
            busy = [q for q in (queue, *queue.rivals) if q.grants]
            spans = [(own.end, own.start) for own in self._bookings.on(queue.device)]
            if not (spans or self.is_draining(queue)) and all(q.is_open(view.now) for q in busy):
                self.free[id] = queue.device
            else:
                self.free.pop(id, None)
            spans += [(q.since + q.seconds, q.since) for q in busy]
            if spans or queue.promised:
                end, start = max(spans, default=(view.now, view.now))
                view.held[id] = start, end + queue.promised
            else:
                view.held.pop(id, None)
        return bool(self.free)

    def reset(self) -> None:
        """For a changed set of devices."""
        for id, device in self._view.devices.items():
            self._queues.setdefault(id, DeviceQueue(device)).device = device
        for queue in (queues := self._queues.values()):
            own = queue.device.resources
            queue.rivals = [q for q in queues if q is not queue and q.device.resources & own]
        self.free = dict(self._view.devices)
        self._view.held.clear()
        self.change_all()

    def next_overrun(self) -> float | None:
        """When the first running job will be half again as old as expected."""
        now = self._view.now
        times = [start + 1.5 * (max(end, now) - start) for start, end in self._view.held.values()]
        return max(min(times), now + 1e-3) if times else None
