"""`heteroprio` (Beaumont, Eyraud-Dubois and Kumar, 2017), with a guard in place of restarts."""

import math
from collections.abc import Sequence

from hetsched.core.jobs import Group
from hetsched.core.policy import Choice, Policy
from hetsched.core.values import Device


class HeteroPrio(Policy):
    """A free device takes the job that it accelerates most.

    The original lets a fast device restart a slow one's job, but a kernel cannot be aborted.
    So a device declines a job that it would end after another could have ended them all.
    """

    def choose(self, free: Sequence[Device]) -> Choice | None:
        all_done = {id: self.view.wait(id) for id in self.view.devices}
        for group in self.groups:
            for id, seconds in group.seconds.items():
                all_done[id] += seconds * len(group.jobs)
        offers = [
            (_acceleration(group, device.id), group, device)
            for device in free
            for group in self.groups
            if device.id in group.seconds
            and group.seconds[device.id] <= min(all_done[id] for id in group.seconds)
        ]
        if not offers:
            return None
        _, group, device = max(offers, key=lambda offer: offer[0])
        return Choice(group.first, device, "the waiting job that this device accelerates most")


def _acceleration(group: Group, device: str) -> float:
    elsewhere = min((s for id, s in group.seconds.items() if id != device), default=math.inf)
    return elsewhere / group.seconds[device]
