"""What is replayed, whether it came from a table, a trace or the history."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hetsched.core.fleet import FEW_DEVICES, are_separate
from hetsched.core.records import Use
from hetsched.core.values import Device, Needs, Work
from hetsched.errors import UsageError
from hetsched.predict.power import estimated_watts

MAX_JOBS = 1_000_000
MAX_DEVICES = 10_000
MAX_POOLS = 64
"""Devices that are planned for one by one: all that differ, or share hardware."""
MAX_SECONDS = 1e9
MIN_SECONDS = 1e-9
"""A time of zero is below the clock's resolution, and counts as this."""
_SPEEDS = 1e-3, 1e3


class Wanted(NamedTuple):
    """One word of --devices: `card`, `card*4`, `card@2x` or `card@2x*4`."""

    name: str
    number: int = 1
    speed: float = 1.0

    @staticmethod
    def of(word: str) -> "Wanted":
        name, number, speed = word, 1, 1.0
        for _ in range(2):
            if times := re.fullmatch(r"(.+)\*\s*([1-9][0-9]{0,8})", name):
                name, number = times[1].strip(), int(times[2])
            elif faster := re.fullmatch(r"(.+)@\s*([0-9]+\.?[0-9]*|\.[0-9]+)x", name):
                name, speed = faster[1].strip(), float(faster[2])
        if not _SPEEDS[0] <= speed <= _SPEEDS[1]:
            raise UsageError(f"The speed in {word!r} must be from 0.001x to 1000x.")
        return Wanted(name, number, speed)

    @property
    def id(self) -> str:
        return self.name if self.speed == 1 else f"{self.name}@{self.speed:g}x"


@dataclass(frozen=True, slots=True)
class Machine:
    """A device as replay models it. Copies of one device share its `device.key`."""

    device: Device
    in_place: bool = False
    """It works directly on host memory."""
    latency: float = 0.0
    seconds_per_byte: float = 0.0
    overhead: float = 0.0
    """How long a job holds it beyond kernel and copies."""
    watts: float = 0.0
    """While it is busy; 0 for the usual figure."""

    @property
    def busy_watts(self) -> float:
        return self.watts or estimated_watts(self.device)

    def transfer_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes * self.seconds_per_byte if nbytes else 0.0


@dataclass(frozen=True, slots=True, eq=False)
class Timing:
    """One piece of work, and its kernel time by device key."""

    work: Work
    samples: dict[str, list[float]]
    median: dict[str, float]
    predicted: frozenset[str] = frozenset()
    """The devices whose time is a prediction, not a measurement."""


@dataclass(frozen=True, slots=True)
class Recorded:
    """How a job really ran."""

    key: str
    kernel_seconds: float
    transfer_seconds: float
    overhead: float
    moved_bytes: int
    unexplained_bytes: int
    """Moved beyond what the model of copies expects, as after a `set`; or fewer."""


@dataclass(frozen=True, slots=True)
class JobSpec:
    timing: Timing
    arrival: float = 0.0
    """Since the start of its phase."""
    after: tuple[int, ...] = ()
    """Positions in its phase."""
    priority: int = 0
    uses: tuple[Use, ...] = ()
    recorded: Recorded | None = None
    allowed: frozenset[str] | None = None
    """Device keys, where it may not use all that have a time."""
    divides: bool = False
    """It can be split, and its time divides evenly."""
    deadline: float = math.inf
    """Seconds after its arrival."""
    needs: Needs | None = None
    """For a program that holds more or less than one device."""

    def needs_on(self, device: Device, machines: Sequence[Machine]) -> Needs | None:
        """Cut down to what the machine has, so that a replay on a smaller one still ends."""
        if self.needs is None or is_fleet(machines):
            return None
        devices = [machine.device for machine in machines]
        among = tuple(dict.fromkeys(core for d in (device, *devices) for core in d.cores))
        usable = (d for d in devices if d.key in self.timing.median and d.kind != "cpu")
        cards = {
            d.resources
            for d in usable
            if d.vendor == device.vendor and (self.allowed is None or d.key in self.allowed)
        }
        needs = self.needs._replace(
            cards=max(min(self.needs.cards, len(cards)), 1),
            cores=min(self.needs.cores, len(among)),
            among=among,
            shares=self.needs.shares and device.kind != "cpu",
        )
        return needs if device.kind != "cpu" or device.cores else None


@dataclass(frozen=True, slots=True)
class Phase:
    """Jobs that come `pause` after all earlier ones have ended, as when a program waits."""

    jobs: list[JobSpec]
    pause: float = 0.0
    late_devices: dict[str, float] = field(default_factory=dict)
    """Device keys that were still building, with when they were ready."""


@dataclass(frozen=True, slots=True)
class Workload:
    source: str
    machines: list[Machine]
    batches: list[list[Phase]]
    """Each is timed on its own. What the predictor learns carries over."""
    recorded_makespan: float | None = None
    recorded_policies: tuple[str, ...] = ()

    def drawing(self, watts: Mapping[str, float]) -> "Workload":
        """The same, with these watts for the devices of those names or kinds."""
        if bad := [name for name, own in watts.items() if not 0 < own < math.inf]:
            raise UsageError(f"The watts of {bad[0]} must be a number above zero.")
        given = {m.device.id: own for name, own in watts.items() for m in _matching(self, name)}
        return replace(
            self,
            machines=[replace(m, watts=given.get(m.device.id, m.watts)) for m in self.machines],
        )

    def with_speeds(self, names: Sequence[str]) -> "Workload":
        """The same, with a further device for each of these that has a speed."""
        machines, origins = {machine.device.id: machine for machine in self.machines}, {}
        for name, _, speed in (Wanted.of(name) for name in names if name not in machines):
            for machine in _matching(self, name) * (speed != 1):
                id = Wanted(machine.device.id, 1, speed).id
                device = replace(machine.device, id=id, key=id, resources=frozenset([id]), cores=())
                machines[id], origins[id] = (
                    replace(machine, device=device),
                    (machine.device.key, speed),
                )
        timings: dict[Timing, Timing] = {}

        def faster(job: JobSpec) -> JobSpec:
            old, more = job.timing, {k: v for k, v in origins.items() if v[0] in job.timing.median}
            if old not in timings:
                samples = {id: [t / by for t in old.samples[key]] for id, (key, by) in more.items()}
                medians = {id: old.median[key] / by for id, (key, by) in more.items()}
                timings[old] = replace(
                    old, samples=old.samples | samples, median=old.median | medians
                )
            allowed = job.allowed and job.allowed | {
                k for k, v in more.items() if v[0] in job.allowed
            }
            return replace(job, timing=timings[old], allowed=allowed)

        return replace(self._with_jobs(faster), machines=[*machines.values()]) if origins else self

    def dividing(self) -> "Workload":
        """The same, with jobs that can all be split."""
        return self._with_jobs(lambda job: replace(job, divides=True))

    def _with_jobs(self, change: Callable[[JobSpec], JobSpec]) -> "Workload":
        batches = [[replace(p, jobs=[*map(change, p.jobs)]) for p in ps] for ps in self.batches]
        return replace(self, batches=batches)


def choose_machines(workload: Workload, names: Sequence[str] | None) -> list[Machine]:
    """The devices with these ids or kinds. A repeat, or `name*N`, gives more of that device."""
    if not names:
        names = [machine.device.id for machine in workload.machines]
    known = {machine.device.id for machine in workload.machines}
    wanted = [Wanted(name) if name in known else Wanted.of(name) for name in names]
    if (total := sum(own.number for own in wanted)) > MAX_DEVICES:
        raise _too_many(total, MAX_DEVICES, "devices")
    chosen: list[Machine] = []
    copies: Counter[str] = Counter()
    by_id = {machine.device.id: machine for machine in workload.machines}
    for name, count, speed in wanted:
        ids = (Wanted(machine.device.id, 1, speed).id for machine in _matching(workload, name))
        for machine in [by_id[id] for id in ids if id in by_id] * count:
            device = machine.device
            copies[device.id] += 1
            if copies[device.id] > 1:
                id = f"{device.id}#{copies[device.id]}"
                machine = replace(machine, device=replace(device, id=id, resources=frozenset([id])))
            chosen.append(machine)
        if len(chosen) > MAX_DEVICES:
            raise _too_many(len(chosen), MAX_DEVICES, "devices")
    if (pools := len({m.device.key for m in chosen} if is_fleet(chosen) else chosen)) > MAX_POOLS:
        raise _too_many(pools, MAX_POOLS, "different devices")
    return chosen


def is_fleet(machines: Sequence[Machine]) -> bool:
    """Whether equal devices are planned for as pools."""
    return len(machines) > FEW_DEVICES and are_separate([machine.device for machine in machines])


def _matching(workload: Workload, name: str) -> list[Machine]:
    word = name.strip().casefold()
    machines = workload.machines
    found = [m for m in machines if m.device.id == name] or [
        m
        for m in machines
        if word in (m.device.id.casefold(), m.device.kind, m.device.vendor or None)
        and Wanted.of(m.device.id).speed == 1
    ]
    if not found:
        known = ", ".join(machine.device.id for machine in machines[:MAX_POOLS])
        raise UsageError(f"{workload.source} has no device {name!r}. It has: {known}.")
    return found


def _too_many(count: int, limit: int, what: str) -> UsageError:
    return UsageError(
        f"{count:,} {what} are over the limit of {limit:,}. Choose fewer with --devices."
    )


def describe(work: Work) -> str:
    label = f", input {work.label}" if work.label else ""
    return f"{work.name} (size {work.items:.15g}{label})"
