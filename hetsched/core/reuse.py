"""Decisions that stand for more than one job.

Planning a launch costs more than a short kernel takes. So a policy grants a budget of time with
its choice, and later launches of the kernel follow the choice until the budget is spent.
"""

from collections.abc import Callable

from hetsched.core.chains import SWITCH_SECONDS
from hetsched.core.jobs import Job
from hetsched.core.queues import DeviceQueue
from hetsched.core.values import Cost, Work

_KERNELS, _SIZES = 1024, 1024
"""Decisions are kept for so many kernels, and prices for so many sizes of each."""
_SETTLED_SAMPLES = 3
"""A price is kept once it rests on so many runs."""
_TOLERATED_LOSS = 1.25
"""Another size follows the decision unless it takes this much longer there than on its best."""

Costs = dict[str, Cost]


class Decision:
    """The last choice of one device for one kernel."""

    __slots__ = ("budget", "prices", "priority", "queue", "spent", "why")

    def __init__(self, queue: DeviceQueue) -> None:
        self.queue = queue
        self.why, self.priority = "", 0
        self.budget = self.spent = 0.0
        self.prices: dict[tuple[Work, object], Costs] = {}
        """By work and the devices allowed; empty for work that does not suit the device."""


class Decisions:
    def __init__(self, price: Callable[[Job], Costs]) -> None:
        self._price = price
        self._kernels: dict[str, dict[str, Decision]] = {}
        """By kernel, then by device. The latest is also filed under an empty id."""
        self.of_kernel = self._kernels.get

    def make(self, job: Job, queue: DeviceQueue, why: str, costs: Costs, budget: float) -> None:
        # Every launch reads this, so it is a plain dictionary, whose first entry is the stalest.
        own = self._kernels[job.work.kernel] = self._kernels.pop(job.work.kernel, {})
        if len(self._kernels) > _KERNELS:
            del self._kernels[next(iter(self._kernels))]
        decision = own[""] = own.setdefault(queue.device.id, Decision(queue))
        decision.why, decision.priority, decision.budget = why, job.priority, budget
        decision.prices.pop((job.work, job.allowed), None)
        if not costs[queue.device.id].option.move_bytes:
            self._keep(decision, job, costs)

    def costs(self, decision: Decision, job: Job) -> Costs:
        """Work out the prices of a size that the decision has not seen."""
        costs = self._price(job)
        if (here := costs.get(decision.queue.device.id)) is None or not here.kernel_samples:
            return {}
        least = min(cost.busy_seconds for cost in costs.values())
        if here.busy_seconds > _TOLERATED_LOSS * least + SWITCH_SECONDS:
            return {}
        self._keep(decision, job, costs)
        return costs

    def take_spent(self, kernel: str) -> list[tuple[str, float]]:
        """The seconds that have gone to each device unasked, since the last call."""
        spent = []
        for id, decision in (self._kernels.get(kernel) or {}).items():
            if id and decision.spent:
                spent.append((id, decision.spent))
                decision.spent = 0.0
        return spent

    def doubt(self, work: Work) -> None:
        """A run took much more or less time than its price."""
        for decision in (self._kernels.get(work.kernel) or {}).values():
            for key in [key for key in decision.prices if key[0] == work]:
                del decision.prices[key]

    def revoke(self, device: str | None = None) -> None:
        for own in self._kernels.values():
            for id, decision in own.items():
                if device in (None, id):
                    decision.budget = 0.0

    def _keep(self, decision: Decision, job: Job, costs: Costs) -> None:
        if (
            costs[decision.queue.device.id].samples >= _SETTLED_SAMPLES
            and len(decision.prices) < _SIZES
        ):
            decision.prices[job.work, job.allowed] = costs
