"""The jobs that bring further devices to a split job: submitting them, and letting them go."""

from collections.abc import Iterable
from typing import Protocol

from hetsched.core.jobs import Job, Split
from hetsched.core.splitting import HELPING
from hetsched.core.values import Device


class Events(Protocol):
    def submit(self, job: Job, after: Iterable[Job], now: float) -> None: ...

    def cancel(self, job: Job, now: float) -> None: ...

    def refresh(self, job: Job, now: float) -> None: ...


def enter(scheduler: Events, job: Job, split: Split, device: str, now: float) -> None:
    """The job, or one of its helpers, has been granted a device."""
    split.division.holders.add(device)
    if not split.jobs and not job.is_helper:
        split.jobs, split.began = [job], now
    wanted, split.wanted = split.wanted, []
    for id in wanted:
        helper = job.helper(id, job.priority if job.must_split else HELPING)
        helper.split = split
        split.jobs.append(helper)
        scheduler.submit(helper, (), now)


def leave(scheduler: Events, job: Job, split: Split, device: Device | None, now: float) -> None:
    """When no device is at work on it, its helpers are let go, and the job goes on."""
    if device is not None:
        split.division.holders.discard(device.id)
    elif job.is_helper and not job.cancelled:
        split.division.give_up(job.allowed[0])
    if not split.division.is_busy and split.jobs:
        dismiss(scheduler, split, now)
        scheduler.refresh(split.jobs[0], now)


def dismiss(scheduler: Events, split: Split, now: float) -> None:
    while len(split.jobs) > 1:
        scheduler.cancel(split.jobs.pop(), now)
