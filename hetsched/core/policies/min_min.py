"""`min-min` (Ibarra and Kim, 1977)."""

from hetsched.core.jobs import Group
from hetsched.core.policy import QueuePolicy


class MinMin(QueuePolicy):
    """Of all waiting jobs, the one that can end soonest is placed next, where it ends soonest."""

    def next_group(self) -> Group:
        backlog = {id: self.backlog(id) for id in self.view.devices}
        return min(self.unplaced, key=lambda g: min(backlog[id] + s for id, s in g.seconds.items()))
