"""`dmda`: StarPU's "deque model data aware" policy."""

from hetsched.core.jobs import Group
from hetsched.core.policy import QueuePolicy

CALIBRATION_SAMPLES = 10


class Dmda(QueuePolicy):
    """Commits each job on arrival, to the device with the least end time plus transfer time.

    A device with too few samples of the work is preferred until it has enough, and among
    such devices the one with the fewest jobs. The estimates are hetsched's, not StarPU's.
    """

    eager = True

    def place(self, group: Group) -> tuple[str, str]:
        costs = group.costs
        if untried := [id for id in costs if costs[id].samples < CALIBRATION_SAMPLES]:
            return min(untried, key=self.queued), "it is being calibrated here"

        def fitness(id: str) -> float:
            return self.finish_time(group, id) + costs[id].transfer_seconds

        return min(costs, key=fitness), "the least end time plus transfer time"
