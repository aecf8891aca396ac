"""Where a launch's time goes on one device."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from hetsched.errors import DeviceError, UsageError
from hetsched.kernel.counts import SECTOR, Counts
from hetsched.kernel.footprint import footprint, whole_launch
from hetsched.predict import models
from hetsched.predict.advice import Advice, advise, is_uncoalesced, without_serialisation
from hetsched.predict.correction import spread
from hetsched.predict.models import cumapz, gpuperf, hong_kim
from hetsched.predict.occupancy import Occupancy, occupancy_of
from hetsched.predict.profiles import GpuProfile, Profile

_MEMORY = ("memory bandwidth", "cache bandwidth", "memory requests", "local memory", "atomics")


@dataclass(frozen=True)
class AccessReport:
    """One place in the source that touches one array. Figures are per request of 32 work-items."""

    where: str
    array: str
    space: str
    kind: str
    per_item: float
    """Executions by one work-item, after a compiler has removed what it can."""
    sectors: float | None
    coalesced: bool | None
    bank_ways: float | None
    """1 is free of conflicts."""


@dataclass(frozen=True)
class Explanation:
    """Times are in seconds. The figures that only a GPU has are None for a CPU."""

    kernel: str
    device: str
    model: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    seconds: float
    low: float
    high: float
    bottleneck: str
    limits: dict[str, float]
    """What each resource would take alone."""
    split: dict[str, float]
    """launch + compute + memory + serialisation - overlap is the default model's time."""
    advice: list[Advice]
    accesses: list[AccessReport]
    registers: int
    flops: float
    footprint_bytes: float
    dram_bytes: float
    peak_flops_per_second: float
    peak_bytes_per_second: float
    notes: tuple[str, ...]
    counts: Counts = field(repr=False)
    measured_seconds: float | None = None
    corrected_by: int = 0
    """So many measured configurations have corrected `seconds`, `low` and `high`."""
    registers_from: str = "estimated from the source"
    occupancy: float | None = None
    occupancy_limit: str | None = None
    mwp: float | None = None
    cwp: float | None = None
    benefits: dict[str, float] | None = None
    """GPUPerf's four, as shares of its own time."""
    memory_terms: dict[str, float] | None = None

    def to_json(self) -> dict[str, Any]:
        counts = self.counts
        per_item = {name: tally.items / counts.items for name, tally in counts.operations.items()}
        summary = {"operations_per_item": per_item, "local_bytes": counts.local_bytes}
        rest = {
            name: getattr(counts, name) for name in ("ilp", "mlp", "divergence", "data_dependent")
        }
        return asdict(self) | {"counts": summary | rest}

    def __str__(self) -> str:
        head = (
            f"{self.kernel} on {self.device}: {self.seconds:.3g} s, limited by {self.bottleneck}."
        )
        return "\n".join([head, *(f"{a.speedup:.2f}x  {a}" for a in self.advice), *self.notes])


def explain_counts(
    kernel: str, counts: Counts, profile: Profile, model: str, where: Callable[[int], str]
) -> Explanation:
    if model not in models.MODELS:
        raise UsageError(f"Unknown model {model!r}. Choose from {', '.join(models.MODELS)}.")
    asked = models.demands(counts, profile)
    limits = {name: float(time) for name, time in models.limits(asked, profile).items()}
    seconds = float(models.seconds_for(asked, profile))
    extras: dict[str, Any] = {}
    if isinstance(profile, GpuProfile):
        cycles, extras = _published(counts, profile)
        seconds = cycles[model] / profile.clock_mhz / 1e6 if model in cycles else seconds
        peak_flops_per_second = 2e6 * profile.sms * profile.lanes_per_sm * profile.clock_mhz
        peak_bytes_per_second = 1e9 * profile.bandwidth_gbs
    elif model == "default":
        peak_flops_per_second = (
            2e9 * profile.cores / min(profile.operation_ns, profile.loop_operation_ns)
        )
        peak_bytes_per_second = 1e9 * min(
            profile.bandwidth_gbs, profile.cores * profile.core_bandwidth_gbs
        )
    else:
        raise UsageError(f"The model {model} is for GPUs, and {profile.name} is a CPU.")
    launch = profile.launch_us * 1e-6
    requested = SECTOR * sum(access.tally.warps * access.sectors for access in counts.far)
    factor = spread(profile, len(counts.doubts), model)
    return Explanation(
        *(kernel, profile.name, model, *counts.launch_sizes),
        *(seconds, seconds / factor, seconds * factor),
        bottleneck=max(every := limits | {"launch overhead": launch}, key=every.__getitem__),
        limits=limits,
        split=_split(counts, profile, limits),
        advice=advise(counts, profile, where),
        accesses=_accesses(counts, where),
        registers=counts.compiled.registers if counts.compiled else counts.registers,
        flops=counts.flops,
        footprint_bytes=min(footprint(counts.far, whole_launch(counts), SECTOR), requested),
        dram_bytes=float(asked["dram"]),
        peak_flops_per_second=peak_flops_per_second,
        peak_bytes_per_second=peak_bytes_per_second,
        notes=counts.doubts,
        counts=counts,
        **extras,
    )


def _published(counts: Counts, gpu: GpuProfile) -> tuple[dict[str, float], dict[str, Any]]:
    """Each published model's cycles, and the figures that it adds."""
    occupancy: Occupancy = occupancy_of(counts, gpu)
    if not occupancy.groups:
        raise DeviceError(
            f"{gpu.name} cannot run groups of {counts.group_size} work-items with "
            f"{counts.local_bytes:,} bytes of local memory. Its limits are {gpu.max_group_size} "
            f"and {gpu.local_per_group:,}."
        )
    first, second = hong_kim.on_counts(counts, gpu), gpuperf.on_counts(counts, gpu)
    return {"hong-kim": first.cycles, "gpuperf": second.cycles}, {
        "occupancy": occupancy.share,
        "occupancy_limit": occupancy.limit,
        "mwp": first.mwp,
        "cwp": first.cwp,
        "benefits": {name: cycles / second.cycles for name, cycles in second.benefits.items()},
        "memory_terms": cumapz.memory_terms(counts, gpu),
    }


def _split(counts: Counts, profile: Profile, limits: dict[str, float]) -> dict[str, float]:
    as_written = models.demands(counts, profile)
    asked = models.demands(without_serialisation(counts), profile)
    free = models.limits(asked, profile)
    # Of the latency limit, the waits for memory count as memory and the rest as compute.
    busy = models.limits(asked | dict.fromkeys(["waiting", "miss"], 0.0), profile)
    memory = {name: free[name] for name in _MEMORY} | {"latency": free["latency"] - busy["latency"]}
    compute = {name: time for name, time in busy.items() if name not in _MEMORY}
    whole, smooth, computing, moving = (
        float(models.combined(times, as_written, profile))
        for times in (limits, free, compute, memory)
    )
    smooth = min(smooth, whole)
    return {
        "launch": profile.launch_us * 1e-6,
        "compute": computing,
        "memory": moving,
        "overlap": computing + moving - smooth,
        "serialisation": whole - smooth,
    }


def _accesses(counts: Counts, where: Callable[[int], str]) -> list[AccessReport]:
    return [
        AccessReport(
            *(where(a.line), a.array, a.space, a.kind, a.tally.items / counts.items),
            sectors=None if a.space == "local" else a.sectors,
            coalesced=None if a.space == "local" else not is_uncoalesced(a),
            bank_ways=a.passes / a.ideal_passes if a.space == "local" else None,
        )
        for a in counts.accesses
        if a.tally.items
    ]
