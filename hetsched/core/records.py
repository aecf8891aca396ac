"""What is kept of a finished job: enough to predict the next one, and to replay this one."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hetsched.core.values import Needs, Work

MAX_NOTE_CHARACTERS = 200
"""Of a reason or an error. A full message of the daemon's protocol must hold a thousand runs."""
PROBED = "it was timed on copies of its data, while the program went on"
"""The whole reason of a run that is no part of its program's work."""
TUNED = "it ran as tuned; "
"""Begins the reason of such a launch on the platform."""


class Use(NamedTuple):
    """One array that a job touched."""

    array: int
    """Equal for the same managed array or slice within a process; 0 for a NumPy array."""
    nbytes: int
    written: bool


# The garbage collector would spend longer on these than a tiny launch takes.
class Run(msgspec.Struct, frozen=True, gc=False):
    """One job on one device. Times are seconds; moments count from the process's start."""

    job: int
    work: Work
    device: str
    """The device's key."""
    variant: str
    arrival: float
    start: float
    end: float
    kernel_seconds: float
    """0 if the device's timestamps were impossible."""
    transfer_seconds: float
    build_seconds: float
    moved_bytes: int
    predicted_seconds: float
    priority: int
    after: tuple[int, ...]
    uses: tuple[Use, ...]
    allowed: tuple[str, ...]
    """Ids of the devices that could have run it."""
    owner: str = ""
    repeats: int = 1
    """It stands for so many equal jobs in a row, with consecutive ids and these mean times.
    The build is the first one's alone."""
    why: str = ""
    """The scheduler's reason for the device."""
    title: str = ""
    """A command's program, and a digest of its text."""
    error: str = ""
    """Why it failed, if it did."""
    needs: Needs | None = None
    """What a program held, if that was not just its device."""

    def each(self) -> Iterator["Run"]:
        step = (self.end - self.start) / self.repeats
        yield replace(self, end=self.start + step, repeats=1) if self.repeats > 1 else self
        later = replace(self, build_seconds=0.0, repeats=1)
        for i in range(1, self.repeats):
            start, job = self.start + i * step, self.job + i
            yield replace(later, job=job, start=start, end=start + step, after=(job - 1,))
