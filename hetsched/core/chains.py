"""Weighing where the work that follows a job will run, so that a chain's data stays put."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from hetsched.core.jobs import Job
from hetsched.core.values import Option, Work

LOOKAHEAD = 32
_NEGLIGIBLE_SECONDS = 30e-6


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


def with_sequel(
    options: Sequence[Option],
    sequel: Iterable[Work],
    seconds: Callable[[Work, str], float],
    moving: Callable[[str, str], float],
) -> tuple[Option, ...]:
    """Charge each option what the sequel loses by starting with the data on that device.

    The sequel either stays and runs slower, or moves on; `moving` is that move's time.
    """
    ids = [option.device for option in options]
    if max(moving(a, b) for a in ids for b in ids) < _NEGLIGIBLE_SECONDS:
        return tuple(options)
    works = Counter(sequel)
    totals = {id: sum(n * seconds(work, id) for work, n in works.items()) for id in ids}
    least = min(totals.values())
    losses = (min(totals[to] + moving(id, to) for to in ids) - least for id in ids)
    # Rounded, so that equal jobs still form a group.
    return tuple(
        o._replace(later_seconds=float(f"{loss:.1e}"))
        for o, loss in zip(options, losses, strict=True)
    )
