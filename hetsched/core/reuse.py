"""Decisions that stand for more than one job.

Planning a launch costs more than a short kernel takes. So a policy grants a budget of time with
its choice, and later launches of the kernel follow the choice until the budget is spent.
"""

from collections.abc import Callable, Hashable, Iterable

from hetsched.core.chains import SWITCH_SECONDS
from hetsched.core.jobs import Grant, Job
from hetsched.core.queues import GRAIN_SECONDS, DeviceQueue, queued_seconds
from hetsched.core.values import Cost, Work

_DECISIONS, _SIZES = 2048, 1024
"""So many are kept, with prices for so many sizes each. More would only take memory."""
_SETTLED_SAMPLES = 3
"""A price is kept once it rests on so many runs."""
_TOLERATED_LOSS = 1.25
"""Another size follows the decision unless it takes this much longer there than on its best."""

_new = tuple.__new__  # skips a named tuple's argument parsing
Costs = dict[str, Cost]
Price = tuple[Costs, float, Work]
"""Some work's costs, and the seconds that it counts for on the decision's device."""


class Decision:
    """The last choice of one device for one kernel."""

    __slots__ = ("budget", "prices", "priority", "queue", "spent", "why")

    def __init__(self, queue: DeviceQueue) -> None:
        self.queue = queue
        self.why, self.priority = "", 0
        self.budget = self.spent = 0.0
        self.prices: dict[Hashable, Price] = {}
        """By the jobs' likeness."""


class Decisions:
    def __init__(self, price: Callable[[Job], Costs]) -> None:
        self._price = price
        # Every launch reads this, so it is a plain dictionary, whose first entry is the stalest.
        self._made: dict[tuple[str, str], Decision] = {}
        self.of = self._made.get
        """By kernel and device. A kernel's latest is also filed under an empty id."""

    def make(self, job: Job, queue: DeviceQueue, why: str, costs: Costs, budget: float) -> None:
        made, kernel = self._made, job.work.kernel
        decision = made.pop((kernel, queue.id), None) or Decision(queue)
        made.pop((kernel, ""), None)
        made[kernel, ""] = made[kernel, queue.id] = decision
        while len(made) > _DECISIONS:
            del made[next(iter(made))]
        decision.why, decision.priority, decision.budget = why, job.priority, budget
        decision.prices.pop(job.likeness, None)
        if not costs[queue.id].option.move_bytes:
            self._keep(decision, job, costs)

    def price(self, decision: Decision, job: Job) -> Price | None:
        """Of a size that the decision has not seen; None if it does not suit the device."""
        costs = self._price(job)
        if (here := costs.get(decision.queue.id)) is None or not here.kernel_samples:
            return None
        least = min(cost.busy_seconds for cost in costs.values())
        if here.busy_seconds > _TOLERATED_LOSS * least + SWITCH_SECONDS:
            return None
        return self._keep(decision, job, costs)

    def take_spent(self, work: Work, devices: Iterable[str]) -> list[tuple[str, float]]:
        """The seconds of a kernel that have gone to each device unasked, since the last call."""
        spent = []
        for id in devices:
            if (decision := self.of((work.kernel, id))) is not None and decision.spent:
                spent.append((id, decision.spent))
                decision.spent = 0.0
        return spent

    def doubt(self, work: Work, device: str) -> None:
        """A run took much more or less time than its price."""
        if (decision := self.of((work.kernel, device))) is not None:
            decision.prices = {k: price for k, price in decision.prices.items() if price[2] != work}

    def revoke(self, device: str | None = None) -> None:
        for decision in self._made.values():
            if device in (None, decision.queue.id):
                decision.budget = 0.0

    def _keep(self, decision: Decision, job: Job, costs: Costs) -> Price:
        here = costs[decision.queue.id]
        price = costs, queued_seconds(here), job.work
        if here.samples >= _SETTLED_SAMPLES:
            if len(decision.prices) >= _SIZES:
                decision.prices.clear()
            decision.prices[job.likeness] = price
        return price

    def grant(self, decision: Decision, job: Job, is_behind: bool, now: float) -> Grant | None:
        """Puts the job into the decision's queue, if the decision covers it."""
        if decision.budget <= 0.0 or decision.priority != job.priority:
            return None
        queue = decision.queue
        if job.cancelled or not job.is_at_home(queue.id):
            return None
        if (price := decision.prices.get(job.likeness) or self.price(decision, job)) is None:
            return None
        costs, seconds, _ = price
        if seconds > decision.budget:
            return None
        if not is_behind:
            # A job that is worth a switch should not queue up while another device may be idle.
            if queue.grants and (seconds > SWITCH_SECONDS or not queue.has_room(now)):
                return None
            for rival in queue.rivals:
                if rival.grants:
                    return None
        decision.budget -= seconds
        decision.spent += seconds
        job.grant = grant = _new(Grant, (job, queue.device, now, decision.why, costs))
        queue.append(job, grant, seconds, now)
        return grant

    def extend(self, job: Job, work: Work, likeness: Hashable) -> Costs | None:
        """Adds work to an enqueued job, if a decision covers it."""
        decision = self.of((work.kernel, job.enqueued_on))
        if decision is None or decision.priority != job.priority:
            return None
        if (price := decision.prices.get(likeness)) is None:
            return None
        costs, seconds, _ = price
        queue = decision.queue
        if seconds > decision.budget or job.seconds + seconds > GRAIN_SECONDS:
            return None
        if job.mark != queue.total:
            return None  # another job has been put behind it
        decision.budget -= seconds
        decision.spent += seconds
        job.seconds += seconds
        queue.seconds += seconds
        job.mark = queue.total = queue.total + seconds
        return costs
