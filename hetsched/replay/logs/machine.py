"""The machine that a log ran on, or that its owner asks about, and each job's ways on it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hetsched.core.programs.scheduler import Way
from hetsched.core.values import Device
from hetsched.errors import UsageError
from hetsched.replay.logs.log import CARD, CORE, JobLog, LoggedJob
from hetsched.replay.workload import MAX_POOLS, Wanted

_USUAL_LOAD = 0.8
"""Of a machine whose log has no start times. Busy clusters run at 60% to 95%."""
_ROUNDING = 1.0
"""Jobs that overlap by so many seconds, and by under 1%, have followed each other."""


class Pool(NamedTuple):
    device: Device
    type: str
    size: int
    speed: float = 1.0


def inferred(log: JobLog) -> tuple[dict[str, int], list[str]]:
    """The size of each pool, and what was assumed."""
    held: defaultdict[str, list[tuple[LoggedJob, int]]] = defaultdict(list)
    for job in log.jobs:
        for pool, count in job.needs:
            held[pool].append((job, count))
    has_starts, sizes = any(job.start is not None for job in log.jobs), dict(log.sizes)
    span = max(job.arrival + job.seconds for job in log.jobs) - min(j.arrival for j in log.jobs)
    for pool, own in held.items():
        work = sum(job.seconds * count for job, count in own)
        guess = log.sizes.get(pool) or (
            _peak(own) if has_starts else math.ceil(work / (span or 1) / _USUAL_LOAD)
        )
        sizes[pool] = max(guess, *(count for _, count in own))
    how = "the most that was ever in use at once"
    if not has_starts:
        how = f"big enough for a load of {_USUAL_LOAD:.0%}, since the log has no start times"
    note = f"The log's machine is taken to be {how}. Change it with --devices."
    return sizes, [note] * bool(held.keys() - log.sizes.keys())


def _peak(held: Sequence[tuple[LoggedJob, int]]) -> int:
    events = []
    for job, count in held:
        if job.start is not None:
            end = min(job.start + job.seconds, math.inf if job.end is None else job.end)
            events += [(job.start, count), (end - min(_ROUNDING, job.seconds / 100), -count)]
    peak = used = 0
    for _, change in sorted(events):
        peak = max(peak, used := used + change)
    return peak


def choose_pools(
    source: str, sizes: dict[str, int], names: Sequence[str]
) -> tuple[list[Pool], list[str]]:
    """A name is one card or core. Cores that are not named grow with the cards."""
    counts = Counter[tuple[str, float]]()
    for name, count, speed in map(Wanted.of, names):
        if (word := name.casefold()) in sizes:
            counts[word, speed] += count
        elif word == CARD and sizes.keys() - {CORE}:
            counts.update({(own, speed): n * count for own, n in sizes.items() if own != CORE})
        else:
            has = ",".join(f"{own}*{size}" for own, size in list(sizes.items())[:MAX_POOLS])
            raise UsageError(f"{source} has no device {name!r}. Its machine is '{has}'.")
    notes, counts = [], counts or Counter({(own, 1.0): size for own, size in sizes.items()})
    if CORE in sizes and all(own != CORE for own, _ in counts):
        growth = counts.total() / (sum(sizes.values()) - sizes[CORE])
        counts[CORE, 1.0] = math.ceil(sizes[CORE] * max(growth, 1.0))
        notes = ["The cores are taken to grow with the cards."] * (growth > 1)
    if len(counts) > MAX_POOLS:
        raise UsageError(
            f"{source}: {len(counts):,} types of card are over the limit of {MAX_POOLS}."
        )
    pools = []
    for (own, speed), size in sorted(counts.items(), key=lambda item: item[0][0] == CORE):
        id, kind = Wanted(own, size, speed).id, CORE if own == CORE else CARD
        pools.append(Pool(Device(id, id, kind, frozenset([id]), id), own, size, speed))
    return pools, notes


def ways_of(job: LoggedJob, pools: Sequence[Pool], source: str) -> tuple[Way, ...]:
    """On each pool that is large enough, or else on several at the pace of the slowest."""

    def places(type: str, count: int) -> list[list[tuple[int, int]]]:
        own = sorted(
            (at for at, p in enumerate(pools) if p.type == type), key=lambda at: -pools[at].speed
        )
        if whole := [[(at, count)] for at in own if pools[at].size >= count]:
            return whole
        parts, left = [], count
        for at in own:
            parts += [(at, min(left, pools[at].size))] * (left > 0)
            left -= pools[at].size
        return [parts[::-1]] * (left <= 0)

    (main, count), *rest = job.needs
    found = [place for type in (main, *(job.elsewhere or ())) for place in places(type, count)]
    beside = [places(*own) for own in rest]
    if not found or not all(beside):
        type, count = rest[0] if found else (main, count)
        raise UsageError(
            f"Job {job.id} of {source} needs {count:,} of {type}. Give --devices at least "
            f"'{type}*{count}'."
        )
    cores = [part for own in beside for part in own[-1]]
    return tuple(Way(pools[place[0][0]].device, (*place, *cores)) for place in found)
