"""`fifo` and `easy`: what batch systems do. Neither waits for a faster device."""

from collections.abc import Sequence

from hetsched.core.policy import Choice, Policy
from hetsched.core.values import Device


class Easy(Policy):
    """In order of arrival, with EASY backfilling (Lifka, 1995)."""

    waits_for_faster = False

    def choose(self, free: Sequence[Device]) -> Choice | None:
        in_line = sorted(self.groups, key=lambda group: group.first.id)
        for group in in_line if self.fills_in else in_line[:1]:
            if able := [device for device in free if device.id in group.seconds]:
                device = min(able, key=lambda device: group.seconds[device.id])
                return Choice(group.first, device, "it was first in line")
        return None


class Fifo(Easy):
    """Nothing starts before an earlier job."""

    fills_in = False
