"""`throughput`: the least makespan for all that waits, and with that the shortest waits."""

import math

from hetsched.core.balance import balance
from hetsched.core.deadlines import Plan
from hetsched.core.jobs import Group
from hetsched.core.policies.planned import PlannedPolicy
from hetsched.core.pooling import share_out
from hetsched.core.splitting import can_be_split

_PARTS = 32
"""More would balance a little better, and make the search longer."""
_SURE = 0.1
"""A plan whose interval is within this share of its length ends about as soon in any order."""


class Throughput(PlannedPolicy):
    """Sorts by speed ratio, cuts where the loads balance, and improves by single moves."""

    off_fastest = "the waiting jobs end sooner with this one off its fastest device"

    def plan(self, seconds: list[list[float]], counts: list[int], ready: list[float]) -> Plan:
        groups, go_on = list(self.groups), self.view.arrivals.go_on(self.view.now)
        if self.view.sizes:
            shares = share_out(seconds, counts, ready, self.sizes)
            # Longest first, so that a pool's members end together.
            return [
                sorted(
                    ((g, own[i]) for g, own in enumerate(shares) if own[i]),
                    key=lambda e: self.turn_of(groups[e[0]]) if go_on else -seconds[e[0]][i],
                )
                for i in range(len(ready))
            ]
        # A job that can be split is planned in parts, of which all but a few stay together.
        # So is a queue, unless it is so long that any time off its best device would make it last.
        mean = (sum(map(min, seconds)) + sum(ready)) / len(ready)
        parts = [
            _PARTS
            if (
                g.first.divides or min(row) <= mean
                if g.first.preemptible
                else can_be_split(g.first, g.costs[g.best])
            )
            else 1
            for g, row in zip(groups, seconds, strict=True)
        ]
        shares, _ = balance(
            [
                [time / n for time in row] if n > 1 else row
                for row, n in zip(seconds, parts, strict=True)
            ],
            [count * n for count, n in zip(counts, parts, strict=True)],
            ready,
        )
        last: Plan = [[] for _ in ready]
        for g in (g for g, n in enumerate(parts) if n > 1):
            shares[g], rests = map(list, zip(*(divmod(n, _PARTS) for n in shares[g]), strict=True))
            # Such a job is led by the lane that has most of it, when the others have run dry.
            most = sorted(
                range(len(ready)),
                key=lambda lane: -rests[lane] * seconds[g][lane] if rests[lane] else 0,
            )
            for lane in most[: counts[g] - sum(shares[g])]:
                last[lane].append((g, 1))
        plan: Plan = []
        is_sure = go_on or math.hypot(*map(self._error, groups, shares)) <= _SURE * mean
        for lane in range(len(ready)):
            # First the jobs that would take longest anywhere else. That keeps the short and
            # the indifferent for last, where a later plan can use them to absorb errors.
            elsewhere = {
                g: min(seconds[g][:lane] + seconds[g][lane + 1 :], default=math.inf)
                for g, share in enumerate(shares)
                if share[lane]
            }
            order = sorted(elsewhere, key=elsewhere.__getitem__, reverse=True)
            if is_sure:
                order.sort(key=lambda g: self.turn_of(groups[g]))
            # A queue runs on one device at a time, so the longest must not be left for last.
            last[lane].sort(key=lambda e: -min(seconds[e[0]]) * groups[e[0]].first.preemptible)
            plan.append([(g, shares[g][lane]) for g in order] + last[lane])
        return plan

    def _error(self, group: Group, shares: list[int]) -> float:
        """By how much the group's planned time may be off."""
        lanes = (lane for lane, count in zip(self.lanes, shares, strict=True) if count)
        times = [group.costs[lane.offer(group)[1].id].prediction for lane in lanes]
        return sum(shares) * max((own.high - own.low for own in times), default=0.0)
