"""`sufferage` (Maheswaran et al., 1999)."""

import math

from hetsched.core.jobs import Group
from hetsched.core.policy import QueuePolicy


class Sufferage(QueuePolicy):
    """The job that would lose most by missing its best device is placed next, on that device."""

    def next_group(self) -> Group:
        backlog = {id: self.backlog(id) for id in self.view.devices}

        def loss(group: Group) -> float:
            ends = sorted(backlog[id] + seconds for id, seconds in group.seconds.items())
            return ends[1] - ends[0] if len(ends) > 1 else math.inf

        return max(self.unplaced, key=loss)
