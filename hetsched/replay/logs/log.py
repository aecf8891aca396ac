"""A job log, whatever it was read from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hetsched.errors import FormatError

CARD, CORE = "gpu", "cpu"
"""The pool of cards that have no type, and that of the cores."""
NEVER_RAN, UNFINISHED = "never started", "had not ended"


@dataclass(slots=True, eq=False)
class LoggedJob:
    """Moments are seconds on any one clock."""

    id: str
    name: str
    user: str
    arrival: float
    seconds: float
    start: float | None = None
    cards: int = 0
    card: str = CARD
    """Their type."""
    cores: int = 0
    limit: float = 0.0
    """Its owner's estimate; 0 for none."""
    worked: bool = True
    end: float | None = None
    """If it was logged. A job that was suspended has run for less than it took."""
    size: float = 1.0
    """What its time grows with."""
    elsewhere: Mapping[str, float] | None = None
    """Its seconds on other types of card, where those are known."""

    @property
    def needs(self) -> list[tuple[str, int]]:
        """By pool, its cards first."""
        return [own for own in ((self.card, self.cards), (CORE, self.cores)) if own[1]]


@dataclass(slots=True)
class JobLog:
    source: str
    jobs: list[LoggedJob] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the pools, as far as the log states them."""
    skipped: Counter[str] = field(default_factory=Counter)
    """By what completes "jobs that ..."."""
    assumed: list[str] = field(default_factory=list)
    """Sentences."""

    def notes(self) -> Sequence[str]:
        """Raises if there is nothing to replay."""
        reasons = (f"{count:,} that {why}" for why, count in self.skipped.items() if count)
        skipped = [f"Skipped: {text}." for text in ["; ".join(reasons)] if text]
        if not self.jobs:
            raise FormatError(" ".join([f"{self.source} has no job that ran and ended.", *skipped]))
        failed = sum(not job.worked for job in self.jobs)
        kept = f"{failed:,} failed or were cancelled as they ran, and keep the time they took."
        return [*skipped, *[kept] * bool(failed), *self.assumed]
