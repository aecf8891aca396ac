"""Rearranging a plan so that as few jobs as possible end after their deadlines.

On one lane Moore and Hodgson's rule is exact: take the jobs by deadline, and whenever one would be
late, give up the longest so far. Jobs that are given up then try the other lanes.
"""

import bisect
import math
from collections.abc import Sequence

Plan = list[list[tuple[int, int]]]
"""For each lane, in running order: a group's position and how many of its jobs."""

_STRETCH = 1.04
"""A job changes lanes for its deadline only if the plan grows no longer than this."""


def meet_deadlines(
    plan: Plan,
    seconds: Sequence[Sequence[float]],
    deadlines: Sequence[float],
    ready: Sequence[float],
) -> Plan:
    """Deadlines are seconds from now, by group. Jobs that can meet theirs go first."""
    lanes = range(len(plan))
    ends = [ready[i] + sum(n * seconds[g][i] for g, n in plan[i]) for i in lanes]
    longest = _STRETCH * max(ends)
    timely: list[list[int]] = [[] for _ in lanes]
    late: list[tuple[int, int]] = []

    def fits(lane: int, order: Sequence[int]) -> bool:
        end = ready[lane]
        return all((end := end + seconds[g][lane]) <= deadlines[g] for g in order)

    for lane, own in enumerate(timely):
        end = ready[lane]
        for g, count in sorted(plan[lane], key=lambda entry: deadlines[entry[0]]):
            for _ in range(count if deadlines[g] < math.inf else 0):
                own.append(g)
                if (end := end + seconds[g][lane]) > deadlines[g]:
                    own.remove(dropped := max(own, key=lambda other: seconds[other][lane]))
                    end -= seconds[dropped][lane]
                    late.append((dropped, lane))
    rest: Plan = [[] for _ in lanes]
    for g, home in sorted(late, key=lambda entry: min(seconds[entry[0]])):
        for lane in sorted(lanes, key=seconds[g].__getitem__):
            order, time = list(timely[lane]), seconds[g][lane]
            bisect.insort(order, g, key=deadlines.__getitem__)
            # A job that is quicker there displaces less work than it leaves room for.
            if (ends[lane] + time <= longest or time <= seconds[g][home]) and fits(lane, order):
                timely[lane] = order
                ends[lane] += time
                ends[home] -= seconds[g][home]
                break
        else:
            rest[home].append((g, 1))
    return [
        [(g, 1) for g in timely[i]] + rest[i] + [e for e in plan[i] if deadlines[e[0]] == math.inf]
        for i in lanes
    ]
