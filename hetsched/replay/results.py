"""What a replay found. Times are in seconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean, geometric_mean, median
from typing import Any

from hetsched.replay.placed import Placed


@dataclass(frozen=True)
class PolicyResult:
    """Ratios and savings are geometric means over the batches."""

    policy: str
    makespan: float
    """Summed over the batches."""
    ratio_to_bound: float
    saving_vs_gpu_only: float | None
    """The share of that policy's time that this one saves. None without a GPU."""
    saving_vs_fastest_only: float
    saving_vs_preferred: float
    mean_turnaround: float
    p95_turnaround: float
    utilisation: dict[str, float]
    prediction_error: float
    """The median of |predicted / actual - 1|."""
    predicted_share: float
    """Of its jobs, those placed where they never ran, whose times are predictions."""
    batch_makespans: list[float]
    schedule: list[Placed] = field(repr=False)
    missed_deadlines: int = 0
    joules: float = 0.0
    """An estimate: each device's busy time by its watts."""


@dataclass(frozen=True)
class ReplayResult:
    source: str
    devices: list[str]
    jobs: int
    oracle: bool
    seed: int
    bound: float
    """Summed over the batches."""
    batch_bounds: list[float]
    predicted_share: float
    """Of the times that a policy could have used, those that are predictions."""
    recorded_makespan: float | None
    """What the runs really took, when they are replayed as they were."""
    recorded_policies: list[str]
    policies: list[PolicyResult]
    deadlines: int = 0
    """How many of the jobs have one."""

    def __getitem__(self, policy: str) -> PolicyResult:
        return {result.policy: result for result in self.policies}[policy]

    def to_json(self) -> dict[str, Any]:
        """Everything but the schedules."""
        return figures_of(self) | {"policies": list(map(figures_of, self.policies))}


def figures_of(result: Any) -> dict[str, Any]:
    return {f.name: getattr(result, f.name) for f in fields(result) if f.name != "schedule"}


def summarise(
    policy: str,
    schedule: list[Placed],
    makespans: dict[str, list[float]],
    bounds: Sequence[float],
    watts: Mapping[str, float],
    missed_deadlines: int,
) -> PolicyResult:
    """`makespans` holds each batch's, for this policy and for the baselines."""
    own = makespans[policy]

    def ratio_to(others: Sequence[float]) -> float:
        return geometric_mean(a / b for a, b in zip(own, others, strict=True))

    busy = dict.fromkeys(watts, 0.0)
    for job in schedule:
        busy[job.device] += job.end - job.start
    turnarounds = sorted(job.end - job.arrival for job in schedule if job.is_last)
    return PolicyResult(
        policy,
        makespan=sum(own),
        ratio_to_bound=ratio_to(bounds),
        saving_vs_gpu_only=1 - ratio_to(makespans["gpu-only"]) if "gpu-only" in makespans else None,
        saving_vs_fastest_only=1 - ratio_to(makespans["fastest-only"]),
        saving_vs_preferred=1 - ratio_to(makespans["preferred"]),
        mean_turnaround=fmean(turnarounds),
        p95_turnaround=turnarounds[math.ceil(0.95 * len(turnarounds)) - 1],
        utilisation={device: seconds / sum(own) for device, seconds in busy.items()},
        prediction_error=median(abs(job.predicted_seconds / job.seconds - 1) for job in schedule),
        predicted_share=fmean(not job.measured for job in schedule),
        batch_makespans=own,
        schedule=schedule,
        missed_deadlines=missed_deadlines,
        joules=sum(seconds * watts[device] for device, seconds in busy.items()),
    )
