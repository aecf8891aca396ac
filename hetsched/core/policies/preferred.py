"""`preferred`: what programs do when each picks its own best device."""

from hetsched.core.jobs import Group
from hetsched.core.policy import BUDGET_SECONDS, QueuePolicy


class Preferred(QueuePolicy):
    """Each job goes to its fastest device, however long the queue there."""

    budget_seconds = BUDGET_SECONDS

    def place(self, group: Group) -> tuple[str, str]:
        return group.best, "its fastest device"
