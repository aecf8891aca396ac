"""`turnaround`: the least mean time from submission to completion."""

from hetsched.core.deadlines import Plan
from hetsched.core.policies.planned import PASSING, PlannedPolicy


class Turnaround(PlannedPolicy):
    """Short jobs first, each where it delays the others least. The scheduler ages long ones.

    A job that runs k-th from last in a lane adds k times its own time to the sum of all
    completion times. So lanes are filled from the back, with the longest job first.
    """

    off_fastest = "the waiting jobs end sooner on average with this one off its fastest device"
    arrivals_are_news = True
    passing, end_weight = 10 * PASSING, 0.0

    def plan(self, seconds: list[list[float]], counts: list[int], ready: list[float]) -> Plan:
        lanes = range(len(ready))
        behind = [1] * len(ready)
        shares: list[dict[int, int]] = [{} for _ in lanes]
        for g in sorted(range(len(counts)), key=lambda g: -min(seconds[g])):
            left = counts[g]
            while left:
                costs = [
                    ready[i] + (1 + (behind[i] - 1) / self.sizes[i]) * seconds[g][i] for i in lanes
                ]
                lane = costs.index(min(costs))
                jobs = min(left, 1 + counts[g] // 16)
                shares[lane][g] = shares[lane].get(g, 0) + jobs
                behind[lane] += jobs
                left -= jobs
        return [
            [(g, shares[i][g]) for _, g in sorted((seconds[g][i], g) for g in shares[i])]
            for i in lanes
        ]
