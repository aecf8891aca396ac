"""Weighing where the work that follows a job will run, so that a chain's data stays put."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from hetsched.core.jobs import Job
from hetsched.core.values import Option, Work

LOOKAHEAD = 32
"""Later jobs that are weighed. More would move data for smaller gains, and cost more to find."""
SWITCH_SECONDS = 100e-6
"""What a chain loses by changing device, copies aside: the host must first see its last job end."""
_SIZES_PRICED = 8
"""So many of their sizes stand for all, since each takes a prediction for each device."""


def following(job: Job) -> Iterator[Work]:
    """The work of the nearest jobs that wait for this one."""
    queue = dict.fromkeys(job.followers[:LOOKAHEAD])
    ahead = list(queue)
    for follower in itertools.islice(ahead, LOOKAHEAD):
        if (work := getattr(follower, "work", None)) is not None:
            yield work
        for later in follower.followers[:LOOKAHEAD]:
            if later not in queue:
                queue[later] = None
                ahead.append(later)


def with_lookahead(
    options: Sequence[Option],
    later: Iterable[Work],
    seconds: Callable[[Work, str], float],
    copying: Mapping[str, float],
) -> tuple[Option, ...]:
    """Charge each option what the later work loses by starting with the data on that device.

    That work either stays and runs slower, or moves on. `copying` is each device's time to take
    or give the data.
    """
    ids = [option.device for option in options]

    def moving(source: str, target: str) -> float:
        return (copying[source] + copying[target] + SWITCH_SECONDS) * (source != target)

    counts = Counter(later)
    works = list(counts.items())[:: len(counts) // _SIZES_PRICED + 1]
    scale = counts.total() / max(sum(n for _, n in works), 1)
    totals = {id: scale * sum(n * seconds(work, id) for work, n in works) for id in ids}
    least = min(totals.values())
    losses = (min(totals[to] + moving(id, to) for to in ids) - least for id in ids)
    # Rounded, so that equal jobs still form a group.
    return tuple(
        o._replace(later_seconds=float(f"{loss:.1e}"))
        for o, loss in zip(options, losses, strict=True)
    )
