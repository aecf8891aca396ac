"""The entries of a simulated schedule."""

from typing import NamedTuple

from hetsched.core.values import Work


class Placed(NamedTuple):
    """One job in a simulated schedule. Moments are seconds since the first batch began."""

    work: Work
    batch: int
    device: str
    arrival: float
    start: float
    end: float
    seconds: float
    """Kernel and copies."""
    predicted_seconds: float
    measured: bool
    """False if the job never ran on this device, so that its time is itself a prediction."""

    @property
    def share(self) -> float:
        """How much of its job it is."""
        return 1.0

    @property
    def is_last(self) -> bool:
        """Whether its job ends with it."""
        return True


class PlacedPieces(Placed):
    """The pieces of a job that one device ran in a row. The times are theirs alone."""

    share = 0.0
    is_last = False
