"""The site's rules, as far as Slurm's refusals have shown them.

They depend on accounts, QOSes, plugins and their order of precedence, so only Slurm can apply them.
"""

import math
import re
from collections.abc import Callable, Collection, Hashable

from hetsched.commands.queue.slurm.kinds import Kind
from hetsched.history.jobs import Entry

_MEMORY_SECONDS = 600.0
"""A refusal is believed for so long, since rules and others' use change."""
_FULL_SECONDS = 60.0
"""After this, one more job is offered to a queue that was full of jobs that are not ours."""
TOO_LONG = re.compile(r"MaxWall")
_TOO_MANY = re.compile(r"(Max|Grp)Submit")


class Rules:
    def __init__(self, wall_limits: Callable[[], Collection[float]]) -> None:
        self._wall_limits = wall_limits
        self._refusals: dict[Hashable, tuple[float, str]] = {}
        self._ceilings: dict[Hashable, float] = {}
        self._caps: dict[str, tuple[float, int]] = {}
        """By partition: until when it takes no job while so many of ours are with Slurm."""

    def limit(self, entry: Entry, kind: Kind) -> float:
        return min(kind.limit, self._ceilings.get(_account(entry, kind), math.inf))

    def refusal(self, entry: Entry, kind: Kind, now: float) -> str:
        """A job that was submitted since then is asked about anew."""
        when, message = self._refusals.get(_likeness(entry, kind), (0.0, ""))
        return message if entry.submitted <= when and now < when + _MEMORY_SECONDS else ""

    def is_full(self, kind: Kind, handed: int, now: float) -> bool:
        until, most = self._caps.get(kind.partition, (0.0, 0))
        return now < until and handed >= most

    def learn(
        self,
        entry: Entry,
        kind: Kind,
        limit: float,
        message: str,
        jobs: tuple[int, int],
        now: float,
    ) -> None:
        """`jobs` are how many are with Slurm: of this queue's, and of all the user's."""
        ours, every = jobs
        if (full := _TOO_MANY.search(message)) and (every or full[1] == "Grp"):
            self._caps[kind.partition] = now + (_MEMORY_SECONDS if ours else _FULL_SECONDS), ours
        elif TOO_LONG.search(message) and (less := [s for s in self._wall_limits() if s < limit]):
            self._ceilings[_account(entry, kind)] = min(max(less), self.limit(entry, kind))
        else:
            self._refusals[_likeness(entry, kind)] = now, message


def _account(entry: Entry, kind: Kind) -> Hashable:
    """Variables such as SBATCH_QOS count as well."""
    return kind.partition, entry.request.sbatch, entry.environment


def _likeness(entry: Entry, kind: Kind) -> Hashable:
    return kind.id, _account(entry, kind), entry.request.gpus, entry.request.cpus, entry.attempt
