"""`gpu-only`, `cpu-only` and `fastest-only`: baselines that leave the other devices idle.

A job that cannot run on the favoured devices still runs, on its own best one.
"""

from hetsched.core.jobs import Group, Job
from hetsched.core.policy import BUDGET_SECONDS, QueuePolicy, View

_ELSEWHERE = "the policy's device cannot run it"


class _KindOnly(QueuePolicy):
    budget_seconds = BUDGET_SECONDS

    def place(self, group: Group) -> tuple[str, str]:
        ids = [id for id in group.seconds if self.view.devices[id].kind == self.needs_kind]
        if not ids:
            return group.best, _ELSEWHERE
        device = min(ids, key=lambda id: self.finish_time(group, id))
        return device, f"the policy uses only {self.needs_kind.upper()}s"


class GpuOnly(_KindOnly):
    """Everything runs on the GPUs."""

    needs_kind = "gpu"


class CpuOnly(_KindOnly):
    """Everything runs on the CPUs."""

    needs_kind = "cpu"


class FastestOnly(QueuePolicy):
    """Everything runs on the device with the least predicted total for the jobs seen so far."""

    budget_seconds = BUDGET_SECONDS

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._totals = dict.fromkeys(view.devices, 0.0)

    def arrive(self, job: Job, group: Group) -> None:
        if len(group.seconds) == len(self._totals):
            for id, seconds in group.seconds.items():
                self._totals[id] += seconds
        super().arrive(job, group)

    def place(self, group: Group) -> tuple[str, str]:
        fastest = min(self._totals, key=self._totals.__getitem__)
        if fastest not in group.seconds:
            return group.best, _ELSEWHERE
        return fastest, "the fastest device overall"
