"""Frozen values shared by the scheduler, the predictor and their drivers.

Those made once per launch are named tuples, which build and hash several times faster
than frozen dataclasses. All times are in seconds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

Z90 = 1.645
"""Nine in ten of a normal distribution lie within so many sigmas of its mean."""
PIECES = "pieces"
"""As a variant: some pieces of a launch. Their time is scaled up to the whole launch's."""
PLAIN = "a plain program"
"""Begins the variant of a run that used only cores. Its time holds for every device."""
SLURM_KEY = "|slurm|"
"""In the key of a device that stands for a kind of node, and so runs many jobs at once."""
_UNITS = (
    *(("days", 86400.0, 2 * 86400.0), ("h", 3600.0, 2 * 3600.0), ("min", 60.0, 999.5)),
    *(("s", 1.0, 0.9995), ("ms", 1e-3, 0.9995e-3)),
)
"""With their seconds, and the least time that is given in each."""


@dataclass(frozen=True, slots=True)
class Device:
    """Something that runs jobs one after another."""

    id: str
    name: str
    kind: str
    """`cpu`, `gpu` or `accelerator`."""
    resources: frozenset[str]
    """The chip or cores it occupies. Devices whose resources overlap exclude each other."""
    key: str
    """What its timings are filed under: device, driver and cores granted."""
    model: str = ""
    """Equal for identical twins, whose timings vouch for each other."""
    vendor: str = ""
    driver: str = ""
    cores: tuple[int, ...] = ()
    # Limits, under PyOpenCL's names. Sizes are in bytes; 0 where they do not apply.
    max_work_group_size: int = 0
    local_mem_size: int = 0
    global_mem_size: int = 0
    chip: str = ""
    """A card's place on the bus, or else its UUID, where the driver tells."""

    def __hash__(self) -> int:
        return hash(self.id)  # a launch with `device=` takes it, and all fields would be slow


class Work(NamedTuple):
    """Everything known about a job that bears on its run time."""

    kernel: str
    """Digest of the source, its includes, the build options and the kernel's name."""
    name: str
    items: float
    """Work-items, or the `size=` of a function."""
    nbytes: int = 0
    trips: tuple[float, ...] = ()
    """Scalar arguments that reach a loop's condition."""
    scalars: tuple[float, ...] = ()
    """Scalar arguments that reach only other conditions."""
    global_size: tuple[int, ...] = ()
    local_size: tuple[int, ...] = ()
    label: str = ""
    """The caller's name for the input, where equal sizes do not mean equal work."""

    @property
    def size_is_guessed(self) -> bool:
        """`items` only repeats the largest number on a command line, which may be a seed."""
        whole = not self.global_size and not self.nbytes
        return whole and bool(self.scalars) and self.items == max(map(abs, self.scalars))


class Needs(NamedTuple):
    """What a whole program holds while it runs. By default that is all of one device."""

    cards: int = 1
    """On a card: so many, that one included."""
    cores: int = 0
    """So many for itself. On a CPU device they take the place of the whole device."""
    among: tuple[int, ...] = ()
    """The cores that it may have, the preferred ones first."""
    busy_cores: int = 0
    """So many are booked for it if they are free. It does not wait for them."""
    shares: bool = False
    memory: int = 0
    """Bytes of a card that it shares."""
    estimate: float = 0.0
    """Its owner's, which stands until it has been timed."""

    @property
    def is_one_device(self) -> bool:
        return self.cards == 1 and not self.cores and not self.shares


class Option(NamedTuple):
    """One way to run a job."""

    device: str
    move_bytes: int = 0
    """What must be copied, there and back, to run it on that device."""
    variant: str = ""
    later_seconds: float = 0.0
    """What the work that follows would lose by finding its data there."""
    more_seconds: float = 0.0
    """For a queue of launches: the time there of those that come after the first."""
    account: int = 0
    """Whose timings price it, where a pricer serves several users."""
    needs: Needs | None = None
    """For a whole program."""


class Demand(NamedTuple):
    """What a ready job asks for. Jobs with equal demands are interchangeable."""

    work: Work
    options: tuple[Option, ...]
    deadline: float = math.inf
    """The scheduler fills this in from the job."""


class Prediction(NamedTuple):
    """A time, an interval meant to hold nine runs in ten, and where both came from."""

    seconds: float
    low: float
    high: float
    basis: str


class Cost(NamedTuple):
    """The price of one option."""

    option: Option
    seconds: float
    """What the choice costs: the prediction, the launch overhead and the option's own seconds."""
    prediction: Prediction
    samples: int
    """Runs of this very work on this device."""
    kernel_samples: int = 0
    """Runs of its kernel there, at any size."""
    transfer_seconds: float = 0.0
    """The part of the prediction that is copies."""
    slowdown: float = 1.0
    """How much of the time is put down to other people's load on the device, as a factor."""

    @property
    def busy_seconds(self) -> float:
        """How long the device would be held."""
        return self[1] - self[0][3]


class Pricer(Protocol):
    """What the scheduler needs from a predictor."""

    @property
    def revision(self) -> int:
        """Goes up whenever some price has changed enough to matter."""

    def price(self, work: Work, device: Device, option: Option) -> Cost: ...


def format_seconds(seconds: float) -> str:
    """Three significant digits, in a unit that suits the size."""
    for unit, scale, least in _UNITS:
        if seconds >= least:
            return f"{seconds / scale:{'.0f' if seconds >= 999.5 * scale else '.3g'}} {unit}"
    return f"{seconds * 1e6:.3g} us"
