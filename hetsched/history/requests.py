"""What is asked for when a command is submitted, batched or run."""

import math
from typing import NamedTuple


class Request(NamedTuple):
    """The queue stores it as a JSON list, so fields may only be appended.

    Moments are seconds since the epoch.
    """

    argv: list[str]
    folder: str
    variables: dict[str, str] = {}  # noqa: RUF012 (it is never changed)
    """Its own, on top of the environment of the call."""
    name: str = ""
    line: int | None = None
    after: tuple[int, ...] = ()
    priority: int = 0
    deadline: float | None = None
    timeout: float | None = None
    size: float | None = None
    memory: int = 0
    devices: str = ""
    pretend: str | None = None
    per_launch: bool = False
    umask: int = 0o022
    fill: bool = True
    """Jobs that were stored without this field were submitted to be filled in."""
    names_devices: bool = False
    """`devices` is its owner's word on this job, and not just HETSCHED_DEVICES."""
    gpus: int | None = None
    cpus: int | None = None
    share: bool = False
    time: float | None = None
    after_any: tuple[int, ...] = ()
    at: float | None = None
    held: bool = False
    notify: str = ""
    array_index: int | None = None
    member: tuple[int, int] | None = None
    """Its position in its array, and that one's length."""
    slurm: bool = False
    sbatch: tuple[str, ...] = ()

    @property
    def awaited(self) -> tuple[int, ...]:
        return (*self.after, *self.after_any)

    @property
    def asks_for_hardware(self) -> bool:
        return bool(self.gpus is not None or self.cpus or self.memory or self.names_devices)

    def urgency(self, id: int) -> tuple[int, float, int]:
        """Of the job with that id. The least goes first."""
        return -self.priority, self.deadline or math.inf, id
