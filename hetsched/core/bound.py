"""A time that no schedule can beat."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hetsched.core.values import Device


def lp_bound(jobs: Iterable[Mapping[str, float]], devices: Sequence[Device]) -> float:
    """The makespan if jobs could be split at will between devices.

    Each job maps the ids of the devices that can run it to its seconds there. Devices
    that share hardware share its time.
    """
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    groups = Counter(tuple(sorted(job.items())) for job in jobs)
    if not groups:
        return 0.0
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


def lower_bound(jobs: Sequence[Mapping[str, float]], devices: Sequence[Device]) -> float:
    """The larger of `lp_bound` and the longest job on its best device."""
    return max(lp_bound(jobs, devices), max((min(job.values()) for job in jobs), default=0.0))
