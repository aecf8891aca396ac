"""The contract between the scheduler and a policy."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from hetsched.core import turns
from hetsched.core.jobs import Group, Job
from hetsched.core.values import Device

BUDGET_SECONDS = 0.02
"""What the built-in policies grant with a choice. More saves planning, and lets a chain of launches
keep others waiting for longer."""
OVERRUN_SHARE = 0.5
"""A job past its predicted end is expected to need this share of its elapsed time again."""


def remaining(start: float, end: float, now: float) -> float:
    """Seconds that are left of a job with this start and predicted end."""
    return end - now if now < end else OVERRUN_SHARE * (now - start)


class Choice(NamedTuple):
    """Put `job` in the queue of `device`."""

    job: Job
    device: Device
    why: str = "chosen by the policy"


class Trial(Choice):
    """A choice that is made in order to learn, and so stands for no later job."""


class View:
    """What a policy may read about the devices. The scheduler keeps it current."""

    def __init__(self) -> None:
        self.now = 0.0
        self.devices: dict[str, Device] = {}
        self.arrivals = turns.Arrivals()
        self.revision = 0
        """Goes up when prices have changed or a running job has overrun."""
        self.held: dict[str, tuple[float, float]] = {}
        """For each device that is busy or shut out: the start and predicted end of the cause."""
        self.watts: dict[str, float] = {}
        """What each device draws while it is busy. Kept only for a policy that `needs_watts`."""
        self.sizes: dict[str, int] = {}
        """For a device that stands for a pool of equal ones: their number. It is free if any is."""
        self.committed: dict[str, tuple[int, float]] = {}
        """For such a pool: its busy members, and the sum of their predicted ends."""

    def load(self, device: str) -> float:
        """Like `wait`, but for a pool the mean over its members."""
        if device not in self.sizes:
            return self.wait(device)
        busy, ends = self.committed[device]
        return max((ends - busy * self.now) / self.sizes[device], self.wait(device))

    def start(self, job: Job, device: str) -> float:
        """Seconds until the job could start there: its predecessors may still be in a queue."""
        wait = self.wait(device)
        return max(wait, self.wait(job.behind) - job.slack) if job.blockers else wait

    def wait(self, device: str) -> float:
        """Seconds until the device is expected to be free."""
        return remaining(*self.held[device], self.now) if device in self.held else 0.0


class Policy:
    """Decides which waiting job starts on which free device.

    The scheduler makes one instance per priority level, and takes care of dependencies,
    priorities and shared hardware. Only `choose` must be written.
    """

    ages = False
    """Whether the scheduler may overrule the policy for a job that is being starved."""
    needs_kind = ""
    """A kind of device without which the policy makes no sense."""
    needs_watts = False
    budget_seconds = 0.0
    """A choice also stands for this much time of later launches of its kernel: those that follow it
    on its device, and those that come while nothing waits."""
    splits = False
    """Whether a chosen job may be split with the devices that `planned_seconds` leaves idle."""

    # How whole programs are served, also those that need several cards or only some cores.
    passing = 0.0
    """A job's turn comes so many times its own size after its arrival; see `turns`."""
    fills_in = True
    """Whether a later job may start where that should not delay an earlier one."""
    waits_for_faster = True
    end_weight: float | None = None
    """Once no more jobs come: what their last end counts for, beside their mean end. With None they
    are not planned, and keep their turns."""

    @classmethod
    def turn_of(cls, group: Group) -> float:
        """Of its first job."""
        needs = group.costs[group.best].option.needs
        width = max(needs.cards, needs.cores * (needs.cards == 1)) if needs else 1
        delay = turns.delay(cls.passing, group.seconds[group.best], width)
        return (group.first.ready_at or 0.0) + delay

    def __init__(self, view: View) -> None:
        self.view = view
        self.groups: dict[Group, None] = {}
        """The waiting jobs, in order of each group's arrival. None is empty."""

    def arrive(self, job: Job, group: Group) -> None:
        """`job` has joined `group`, which is in `groups`."""

    def leave(self, job: Job, group: Group) -> None:
        """`job` has left `group` for another reason than this policy's own choice."""

    def reused(self, group: Group, device: str, seconds: float) -> None:
        """So much of the group's kernel has gone to `device` under the budget of a choice."""

    def planned_seconds(self, device: str) -> float:
        """How much of the waiting work is meant for the device."""
        return sum(len(group.jobs) * group.seconds.get(device, 0.0) for group in self.groups)

    def choose(self, free: Sequence[Device]) -> Choice | None:
        """Pick a job for one of the `free` devices, whose queues have room, or None to wait.

        Called again after each choice. If nothing is running and the policy declines,
        the scheduler starts the oldest job itself.
        """
        raise NotImplementedError


class QueuePolicy(Policy):
    """Base of policies that commit each job, for good, to one device's queue.

    Override `next_group` for the order in which jobs are committed, and `place` for where.
    """

    eager = False
    """Commit on arrival. Otherwise jobs stay uncommitted until some device needs work."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.unplaced: dict[Group, OrderedDict[Job, None]] = {}
        self._arrivals: OrderedDict[Job, Group] = OrderedDict()
        self._queues: dict[str, OrderedDict[Job, tuple[float, str]]] = {
            id: OrderedDict() for id in view.devices
        }
        self._queued_seconds = dict.fromkeys(view.devices, 0.0)
        self._rivals = {
            id: [other for other, d in view.devices.items() if d.resources & device.resources]
            for id, device in view.devices.items()
        }

    def next_group(self) -> Group:
        """The one of `unplaced` whose oldest job is committed next. By default, arrival order."""
        return next(iter(self._arrivals.values()))

    def place(self, group: Group) -> tuple[str, str]:
        """Return the device, one of `group.seconds`, for the group's next job, and why."""
        return min(
            group.seconds, key=lambda id: self.finish_time(group, id)
        ), "it ends soonest here"

    def backlog(self, device: str) -> float:
        """Seconds until the device's hardware has done all that is committed to it."""
        queued = sum(self._queued_seconds[id] for id in self._rivals[device])
        return self.view.wait(device) + queued / self.view.sizes.get(device, 1)

    def finish_time(self, group: Group, device: str) -> float:
        """Seconds until one more job of `group` would end at the back of that queue."""
        return (
            max(self.backlog(device), self.view.start(group.first, device)) + group.seconds[device]
        )

    def queued(self, device: str) -> int:
        """Jobs that are running on the device or committed to it."""
        return len(self._queues[device]) + (device in self.view.held)

    def arrive(self, job: Job, group: Group) -> None:
        if self.eager:
            self._commit(job, group)
        else:
            self._arrivals[job] = group
            self.unplaced.setdefault(group, OrderedDict())[job] = None

    def leave(self, job: Job, group: Group) -> None:
        if job in self._arrivals:
            self._take(job, group)
        else:
            self._dequeue(job, next(id for id, queue in self._queues.items() if job in queue))

    def choose(self, free: Sequence[Device]) -> Choice | None:
        while True:
            for device in free:
                if queue := self._queues[device.id]:
                    job = next(iter(queue))
                    return Choice(job, device, self._dequeue(job, device.id))
            if not self._arrivals:
                return None
            group = self.next_group()
            job = next(iter(self.unplaced[group]))
            self._take(job, group)
            self._commit(job, group)

    def _take(self, job: Job, group: Group) -> None:
        del self._arrivals[job], self.unplaced[group][job]
        if not self.unplaced[group]:
            del self.unplaced[group]

    def _commit(self, job: Job, group: Group) -> None:
        device, why = self.place(group)
        seconds = group.costs[device].busy_seconds
        self._queues[device][job] = (seconds, why)
        self._queued_seconds[device] += seconds

    def _dequeue(self, job: Job, device: str) -> str:
        seconds, why = self._queues[device].pop(job)
        left = self._queued_seconds[device] - seconds
        self._queued_seconds[device] = left if self._queues[device] else 0.0
        return why
