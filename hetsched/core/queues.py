"""One device's queue of granted jobs, in predicted time."""

from collections import OrderedDict, deque

from hetsched.core.division import LONGEST_SECONDS
from hetsched.core.jobs import Grant, Job
from hetsched.core.values import PIECES, Cost, Device

DEPTH_SECONDS = 2e-3
"""Jobs are granted while less than this is queued. More would ride out longer pauses of the host,
and make a late job of high priority, or a better plan, wait longer."""
GRAIN_SECONDS = DEPTH_SECONDS / 2
"""Short launches share a job up to this, and ends are looked for about so often. Less would cost
the host more for each launch; much more would let the device run dry."""
MAX_QUEUED = 128
"""However short they are predicted to be: it bounds the harm when they turn out long."""
_EARLY_SHARE, _MOST_EARLY_SECONDS = 0.25, 0.02
"""A job may end sooner than predicted, so its successor is granted this much earlier."""
_GAP_SECONDS = 20e-6
"""The most of a launch's overhead that is left behind another launch. Counting all of it would make
a queue look full while the device runs dry."""
_TICK_SECONDS = 1e-6
"""Puts a wake-up past the moment that it is for, whatever the rounding."""
_OVERDUE = 1.5
"""Nothing more is put behind work that has taken this many times its prediction."""


def queued_seconds(cost: Cost) -> float:
    """What a pipelined job counts for. One that has never been timed may be long."""
    seconds, _, high, _ = cost.prediction
    return (seconds if cost.samples else high) + min(cost.busy_seconds - seconds, _GAP_SECONDS)


class DeviceQueue:
    def __init__(self, device: Device) -> None:
        self.device, self.id = device, device.id
        self.rivals: list[DeviceQueue] = []
        """The queues of the other devices on the same hardware."""
        self.grants: deque[Grant] = deque()
        """Oldest first. They end in this order."""
        self.seconds = 0.0
        self.since = 0.0
        """When the oldest began."""
        self.total = 0.0
        """All seconds ever added, so that a job's distance from the tail can be told."""
        self.promised = 0.0
        """Seconds of the jobs that are chosen for it, and cannot be put in it yet."""
        self.followers: OrderedDict[Job, None] = OrderedDict()
        """Jobs whose predecessors are all enqueued here, in the order of their turns."""
        self._lead = 0.0
        """How much may be left to do when the next job is let in."""

    def add(self, grant: Grant, cost: Cost) -> None:
        job, seconds, copies = grant.job, cost.busy_seconds, cost.transfer_seconds
        if job.pipelined:
            seconds = queued_seconds(cost)
        elif cost.option.variant == PIECES:  # a helper, which makes way for others
            seconds = min(seconds, LONGEST_SECONDS)
        if job.pipelined and self.grants and copies:
            # Its uploads and downloads each overlap another job's kernel.
            seconds = max(seconds - copies, copies / 2)
        self.append(job, grant, seconds, grant.time)
        self._lead = self._lead + copies if job.pipelined else -1.0

    def append(self, job: Job, grant: Grant, seconds: float, now: float) -> None:
        """Add a job of known time that has nothing to copy."""
        early = _EARLY_SHARE * seconds
        self._lead = DEPTH_SECONDS + (early if early < _MOST_EARLY_SECONDS else _MOST_EARLY_SECONDS)
        if self.grants:
            self.seconds += seconds
        else:
            self.since, self.seconds = now, seconds
        self.grants.append(grant)
        job.mark = self.total = self.total + seconds
        job.seconds = seconds

    def remove(self, job: Job, grant: Grant, now: float) -> None:
        if self.grants[0] is grant:
            self.grants.popleft()
            self.since = now
        else:
            self.grants.remove(grant)
        self.seconds -= job.seconds

    def has_room(self, now: float) -> bool:
        if not 0 < len(self.grants) < MAX_QUEUED:
            return not self.grants
        seconds, lead, elapsed = self.seconds, self._lead, now - self.since
        if seconds >= lead and seconds - min(elapsed, self.grants[0].job.seconds) >= lead:
            return False
        return lead > 0.0 and elapsed < _OVERDUE * seconds + lead

    def is_open(self, now: float) -> bool:
        """To the policy. What follows the last job gets its turn first, once that is enqueued."""
        last = self.grants[-1].job
        return self.has_room(now) and bool(last.enqueued_on or not last.followers)

    def room_at(self, now: float) -> float | None:
        """When it will have room, if that comes before its oldest job ends."""
        if not self.grants or not 0 < self._lead < self.grants[0].job.seconds:
            return None
        at = self.since + self.seconds - self._lead + _TICK_SECONDS
        return at if now < at < self.since + self.grants[0].job.seconds else None
