"""`round-robin`: placement with no knowledge at all."""

import itertools

from hetsched.core.jobs import Group
from hetsched.core.policy import QueuePolicy, View


class RoundRobin(QueuePolicy):
    """The devices take turns. One that cannot run a job is passed over."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._turns = itertools.cycle(view.devices)

    def place(self, group: Group) -> tuple[str, str]:
        return next(id for id in self._turns if id in group.seconds), "its turn"
