"""The jobs that wait for one device each, with a policy for each priority, and whose turn it is."""

import bisect
from collections import OrderedDict
from collections.abc import Callable

from hetsched.core.backlog import Backlog
from hetsched.core.jobs import Group, Job
from hetsched.core.policy import Choice, Policy, View
from hetsched.core.values import Demand, Device

PATIENCE = 64
"""A job is starved once this many grants, plus twice the backlog, have passed it by."""
MAX_COUNTED_BACKLOG = 1024
AGED_SHARE = 8
"""At most one grant in so many goes to a starved job."""
LEVELS_ASKED = 16
"""Priority levels, from the top, that are offered a free device."""


class Levels:
    def __init__(self, view: View, policy: type[Policy], price: Callable[[Group], None]) -> None:
        self._view, self._make_policy, self._price = view, policy, price
        self.of: dict[int, Backlog] = {}
        """By priority."""
        self.waiting: OrderedDict[Job, Demand] = OrderedDict()
        self.rank: Callable[[int], int] = int
        self.turn = 0
        """How many jobs have been started by a decision of their own."""
        self._priorities: list[int] = []
        self._last_aged_turn = 0
        self._peak_backlog = 0

    def add(self, job: Job, demand: Demand) -> Policy:
        level = self.of.get(job.priority)
        if level is None:
            level = self.of[job.priority] = Backlog(self._make_policy(self._view), self._price)
            bisect.insort(self._priorities, job.priority, key=self.rank)
        self.waiting[job] = demand
        if len(self.waiting) > self._peak_backlog:
            self._peak_backlog = len(self.waiting)
        level.add(job, demand)
        return level.policy

    def withdraw(self, job: Job, group: Group, chosen: bool) -> None:
        del self.waiting[job]
        if not self.waiting:
            self._peak_backlog = 0
        level = self.of[job.priority]
        level.remove(job, group, chosen)
        if not level.size and job.priority:
            del self.of[job.priority]
            at = bisect.bisect_left(self._priorities, self.rank(job.priority), key=self.rank)
            del self._priorities[at]

    def clear(self) -> None:
        self.waiting.clear()
        self.of.clear()
        self._priorities.clear()

    def rank_by(self, rank: Callable[[int], int]) -> None:
        self.rank = rank
        self._priorities.sort(key=rank)

    def reprice(self) -> None:
        for priority in self._priorities[-LEVELS_ASKED:]:
            for group in self.of[priority].policy.groups:
                self._price(group)

    def outranks(self, job: Job) -> bool:
        """Whether one of higher priority waits."""
        own = self.rank(job.priority)
        return any(self.rank(p) > own and self.of[p].size for p in self._priorities[-2:])

    def choose(
        self, free: list[Device], favoured: Job | None, is_idle: Callable[[], bool]
    ) -> tuple[Choice, bool] | None:
        """Also whether a policy made the choice. An idle machine always gets a job."""
        oldest = next(iter(self.waiting))
        owed, why = favoured, "its client had had less than its share"
        if self.turn - oldest.turn > PATIENCE and self._is_starved(oldest):
            owed, why = oldest, "it had waited too long"
        elif owed is not None and (owed.group is None or self.outranks(owed)):
            owed = None
        if owed is not None:
            device = self._best_device(owed)
            if any(device is other for other in free):
                if owed is oldest:
                    self._last_aged_turn = self.turn
                return Choice(owed, device, why), False
            # Keep its hardware from being taken piece by piece.
            free = [d for d in free if not d.resources & device.resources]
            if not free:
                return None
        for priority in self._priorities[: -LEVELS_ASKED - 1 : -1]:
            level = self.of[priority]
            if level.size and (choice := level.policy.choose(free)) is not None:
                return choice, True
        if not is_idle():
            return None
        return Choice(oldest, self._best_device(oldest), "nothing else was running"), False

    def _is_starved(self, job: Job) -> bool:
        patience = PATIENCE + 2 * min(self._peak_backlog, MAX_COUNTED_BACKLOG)
        return (
            self.turn - job.turn > patience
            and self.turn - self._last_aged_turn >= AGED_SHARE - 1
            and self.of[job.priority].policy.ages
        )

    def _best_device(self, job: Job) -> Device:
        assert job.group is not None
        self._price(job.group)
        return self._view.devices[job.group.best]
