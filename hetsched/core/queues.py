"""One device's queue of granted jobs, in predicted time."""

from collections import deque

from hetsched.core.jobs import Grant, Job
from hetsched.core.values import Cost, Device

DEPTH_SECONDS = 2e-3
"""Jobs are granted while less than this is queued. More would ride out longer pauses of the host,
and make a late job of high priority, or a better plan, wait longer."""
MAX_QUEUED = 128
"""However short they are predicted to be: it bounds the harm when they turn out long."""
_EARLY_SHARE, _MOST_EARLY_SECONDS = 0.25, 0.02
"""A job may end sooner than predicted, so its successor is granted this much earlier."""
_TICK_SECONDS = 1e-6
"""Puts a wake-up past the moment that it is for, whatever the rounding."""
_OVERDUE = 1.5
"""Nothing more is put behind work that has taken this many times its prediction."""


class DeviceQueue:
    def __init__(self, device: Device) -> None:
        self.device = device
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
        self.followers: dict[Job, None] = {}
        """Jobs whose predecessors are all enqueued here, in the order of their turns."""
        self._lead = 0.0

    def add(self, grant: Grant, cost: Cost) -> None:
        job, seconds = grant.job, cost.busy_seconds
        if not job.pipelined:
            self._lead = -1.0
        else:
            copies = cost.transfer_seconds
            if self.grants and copies:
                # Its uploads and downloads each overlap another job's kernel.
                seconds = max(seconds - copies, copies / 2)
            if not cost.samples:
                seconds += cost.prediction.high - cost.prediction.seconds
            early = _EARLY_SHARE * seconds
            self._lead = (
                DEPTH_SECONDS
                + copies
                + (early if early < _MOST_EARLY_SECONDS else _MOST_EARLY_SECONDS)
            )
        if not self.grants:
            self.since, self.seconds = grant.time, 0.0
        self.grants.append(grant)
        self.seconds += seconds
        self.total += seconds
        job.seconds, job.mark = seconds, self.total

    def remove(self, grant: Grant, now: float) -> None:
        if self.grants[0] is grant:
            self.grants.popleft()
            self.since = now
        else:
            self.grants.remove(grant)
        self.seconds -= grant.job.seconds

    def has_room(self, now: float) -> bool:
        if not (grants := self.grants):
            return True
        elapsed, first, lead = now - self.since, grants[0].job.seconds, self._lead
        left = self.seconds - (elapsed if elapsed < first else first)
        overdue = elapsed > _OVERDUE * self.seconds + lead
        return left < lead and lead > 0 and len(grants) < MAX_QUEUED and not overdue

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
