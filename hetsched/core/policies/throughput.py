"""`throughput`: the least makespan for all that waits."""

import math

from hetsched.core.balance import balance
from hetsched.core.policies.planned import Plan, PlannedPolicy
from hetsched.core.pooling import share_out


class Throughput(PlannedPolicy):
    """Sorts by speed ratio, cuts where the loads balance, and improves by single moves."""

    off_fastest = "the waiting jobs end sooner with this one off its fastest device"

    def plan(self, seconds: list[list[float]], counts: list[int], ready: list[float]) -> Plan:
        if self.view.sizes:
            shares = share_out(seconds, counts, ready, self.sizes)
            # Longest first, so that a pool's members end together.
            return [
                sorted(
                    ((g, own[i]) for g, own in enumerate(shares) if own[i]),
                    key=lambda e: -seconds[e[0]][i],
                )
                for i in range(len(ready))
            ]
        shares, _ = balance(seconds, counts, ready)
        plan: Plan = []
        for lane in range(len(ready)):
            # First the jobs that would take longest anywhere else. That keeps the short and
            # the indifferent for last, where a later plan can use them to absorb errors.
            elsewhere = {
                g: min(seconds[g][:lane] + seconds[g][lane + 1 :], default=math.inf)
                for g, share in enumerate(shares)
                if share[lane]
            }
            order = sorted(elsewhere, key=elsewhere.__getitem__, reverse=True)
            plan.append([(g, shares[g][lane]) for g in order])
        return plan
