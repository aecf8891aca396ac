"""`energy`: joules traded against time."""

from collections.abc import Sequence

from hetsched.core.deadlines import Plan
from hetsched.core.jobs import Group
from hetsched.core.policies.throughput import Throughput
from hetsched.core.policies.trials import expected_seconds

_WASTE = (float("inf"), 4.0, 2.8, 2.0, 1.6, 1.3, 1.15, 1.0)
"""A plan is made for each: no job may take more than so many times its least energy."""


class Energy(Throughput):
    """Minimises joules ** weight * seconds ** (1 - weight), which no choice of units changes.

    A weight of 0 is `throughput`, 0.5 the energy-delay product, and 1 counts only joules.
    """

    weight = 0.5
    needs_watts, splits = True, False
    off_fastest = when_alone = "it is the best trade of joules against time"

    def _watts(self, id: str) -> float:
        """Where none are given, all devices count alike."""
        return self.view.watts.get(id, 1.0)

    def _badness(self, joules: float, seconds: float) -> float:
        return float(joules**self.weight * seconds ** (1 - self.weight))

    def place_alone(self, group: Group) -> tuple[str, float]:
        seconds = {id: expected_seconds(cost) for id, cost in group.costs.items()}
        ends = {id: self.view.start(group.first, id) + own for id, own in seconds.items()}
        timely = [id for id, end in ends.items() if self.view.now + end <= group.demand.deadline]
        if not timely:
            return super().place_alone(group)
        best = min(timely, key=lambda id: self._badness(seconds[id] * self._watts(id), ends[id]))
        return best, ends[best]

    def plan(self, seconds: list[list[float]], counts: list[int], ready: list[float]) -> Plan:
        watts = [self._watts(lane.devices[0].id) for lane in self.lanes]
        joules = [[time * own for time, own in zip(row, watts, strict=True)] for row in seconds]

        def badness(plan: Plan) -> float:
            busy = [sum(n * seconds[g][i] for g, n in entries) for i, entries in enumerate(plan)]
            ends = (
                start + own / size for start, own, size in zip(ready, busy, self.sizes, strict=True)
            )
            used = sum((start + own) * w for start, own, w in zip(ready, busy, watts, strict=True))
            return self._badness(used, max(ends))

        tables = {
            tuple(_within(waste, *rows) for rows in zip(seconds, joules, strict=True)): None
            for waste in _WASTE
        }
        throughput = super().plan
        return min(
            (throughput(list(map(list, table)), counts, ready) for table in tables), key=badness
        )


def _within(waste: float, seconds: Sequence[float], joules: Sequence[float]) -> tuple[float, ...]:
    most = waste * min(joules)
    return tuple(
        time if own <= most else float("inf") for time, own in zip(seconds, joules, strict=True)
    )
