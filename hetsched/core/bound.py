"""A time that no schedule can beat."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hetsched.core.values import Device


def lp_bound(jobs: Iterable[Mapping[str, float]], devices: Sequence[Device]) -> float:
    """The makespan if jobs could be split at will between devices.

    Each job maps the ids of the devices that can run it to its seconds there. Devices
    that share hardware share its time.
    """
    groups = Counter(tuple(job.items()) for job in jobs)
    lanes = list({device.resources: None for device in devices})
    if not groups:
        return 0.0
    if len(lanes) > 2 or (len(lanes) == 2 and lanes[0] & lanes[1]):
        return _solve(groups, devices)
    lane_of = {device.id: lanes.index(device.resources) for device in devices}
    loads = []
    for times, count in groups.items():
        a, b = (min((s for id, s in times if lane_of[id] == i), default=math.inf) for i in (0, 1))
        loads.append((count * a, count * b))
    return _sort_and_cut(loads)


def _sort_and_cut(loads: list[tuple[float, float]]) -> float:
    """Two lanes need no solver: each takes what suits it best, and one group is split."""
    shared = sorted((load for load in loads if max(load) < math.inf), key=lambda t: t[0] / t[1])
    end_a = sum(a for a, b in loads if b == math.inf)
    fixed_b = sum(b for a, b in loads if a == math.inf)
    # Summed from the far end, since subtracting huge loads would swamp the small ones.
    ends_b = list(itertools.accumulate((b for _, b in reversed(shared)), initial=fixed_b))[::-1]
    for (a, b), end_b, rest_b in zip(shared, ends_b, ends_b[1:], strict=False):
        if end_a + a >= rest_b:
            return end_a + a * max(end_b - end_a, 0.0) / (a + b)
        end_a += a
    return max(end_a, fixed_b)


def _solve(groups: Counter[tuple[tuple[str, float], ...]], devices: Sequence[Device]) -> float:
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    units = {unit: i for i, unit in enumerate(sorted({u for d in devices for u in d.resources}))}
    units_of = {device.id: [units[unit] for unit in device.resources] for device in devices}
    # The solver's tolerances are absolute, so work in units of the ideal total time.
    scale = sum(count * min(s for _, s in times) for times, count in groups.items()) or 1.0

    # Variable 0 is the makespan; the others are a group's share on a device.
    loads = [(-1.0, row, 0) for row in range(len(units))]
    group_of: list[int] = []
    for g, (times, count) in enumerate(groups.items()):
        for id, seconds in times:
            group_of.append(g)
            loads += [(count * seconds / scale, row, len(group_of)) for row in units_of[id]]
    values, rows, columns = zip(*loads, strict=True)
    width = len(group_of) + 1
    result = linprog(
        [1.0] + [0.0] * len(group_of),
        A_ub=coo_array((values, (rows, columns)), shape=(len(units), width)),
        b_ub=[0.0] * len(units),
        A_eq=coo_array(([1.0] * len(group_of), (group_of, range(1, width)))),
        b_eq=[1.0] * len(groups),
    )
    if not result.success:
        raise ArithmeticError(f"The lower bound's linear programme failed: {result.message}")
    return float(result.fun) * scale


def lower_bound(
    jobs: Sequence[Mapping[str, float]],
    devices: Sequence[Device],
    sizes: Mapping[str, int] | None = None,
) -> float:
    """The larger of `lp_bound` and the longest job on its best device. `sizes` are of pools."""
    longest = max((min(job.values()) for job in jobs), default=0.0)
    if sizes:
        jobs = [{id: seconds / sizes[id] for id, seconds in job.items()} for job in jobs]
    return longest if len(jobs) < 2 else max(longest, lp_bound(jobs, devices))
