"""What is kept of a finished job: enough to predict the next one, and to replay this one."""

from typing import NamedTuple

import msgspec

from hetsched.core.values import Work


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
