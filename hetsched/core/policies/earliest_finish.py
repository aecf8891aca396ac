"""`earliest-finish`: list scheduling in arrival order, in the style of Gregg et al. (2011)."""

from hetsched.core.jobs import Group
from hetsched.core.policy import QueuePolicy


class EarliestFinish(QueuePolicy):
    """Each job goes where it would end soonest. Untried work takes a free device, GPUs first."""

    def place(self, group: Group) -> tuple[str, str]:
        if not any(cost.samples for cost in group.costs.values()):
            idle = [id for id in group.seconds if not self.queued(id)]
            if idle:
                device = min(idle, key=lambda id: self.view.devices[id].kind != "gpu")
                return device, "it has no history and this device was free"
        return super().place(group)
