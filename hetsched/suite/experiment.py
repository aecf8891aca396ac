"""After Gregg et al. (2011): shuffled queues of whole applications under each policy."""

import contextlib
import itertools
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from hetsched import Device, DeviceError, HetschedError, HetschedWarning, Runtime
from hetsched.broker.address import Address
from hetsched.core.bound import lower_bound
from hetsched.core.policies import find_policy
from hetsched.daemon.survey import survey
from hetsched.history.recorder import FLUSH_SECONDS
from hetsched.home import host_folder
from hetsched.opencl.cores import CAN_PIN, allowed_cores
from hetsched.opencl.selectors import format_cores
from hetsched.suite.cases import Case, shuffled
from hetsched.suite.queues import Ran, Setting, run_here, run_in_processes, run_queue
from hetsched.suite.solo import Solo, run_solo

BASELINES = ("fastest-only", "preferred", "earliest-finish")
_STATIC = ("fastest-only", "preferred", "gpu-only", "cpu-only")
"""These are defined by knowing the times, so they have no cold run."""


@dataclass(frozen=True)
class Trial:
    """One policy, with or without history, over every queue."""

    policy: str
    history: str
    makespans: list[float]
    first: list[Ran]
    """The first queue's jobs."""
    wrong: set[str]


@dataclass(frozen=True)
class Experiment:
    devices: tuple[Device, ...]
    solos: list[Solo]
    bounds: list[float]
    trials: list[Trial]

    def ratio(self, trial: Trial) -> float:
        """To the lower bound: the median over the queues."""
        return median(m / bound for m, bound in zip(trial.makespans, self.bounds, strict=True))

    def saving(self, trial: Trial, baseline: str) -> float | None:
        other = next((t for t in self.trials if (t.policy, t.history) == (baseline, "warm")), None)
        return None if other is None else 1 - self.ratio(trial) / self.ratio(other)

    @property
    def side_by_side(self) -> bool:
        return any(not a.resources & b.resources for a in self.devices for b in self.devices)

    @property
    def stand_in(self) -> bool:
        """CPU runtimes on separate cores play the parts of a CPU and a GPU."""
        return self.side_by_side and all(device.kind == "cpu" for device in self.devices)

    @property
    def wrong(self) -> list[str]:
        alone = {f"{s.application} on {s.device}" for s in self.solos if not s.correct}
        return sorted(alone.union(*(trial.wrong for trial in self.trials)))


def plan(policies: Sequence[str]) -> list[tuple[str, str]]:
    """Each policy with each state of the history."""
    return [
        (p, history)
        for p in dict.fromkeys(policies)
        for history in ("cold", "warm")[p in _STATIC :]
    ]


def run_experiment(
    selection: str | None,
    cases: Sequence[Case],
    runs: Sequence[tuple[str, str]],
    step: Callable[[str], None],
    *,
    length: int,
    queues: int = 1,
    repeats: int = 3,
    processes: int = 0,
    seed: int = 0,
) -> Experiment:
    """Uses a scratch history. `step` is called `len(cases) + queues * len(runs)` times."""
    selection = selection or os.environ.get("HETSCHED_DEVICES") or stand_in_selection() or ""
    with tempfile.TemporaryDirectory(prefix="hetsched-suite-") as scratch:
        learned, solos = Path(scratch, "learned"), []
        with Runtime(selection, home=learned) as rt:
            for policy, _ in runs:
                find_policy(policy, rt.devices)
            for case in cases:
                step(f"Compiling, checking and timing {case.name}")
                solos.append(_where_it_runs(rt, case, repeats))
            cases, solos = list(itertools.compress(cases, solos)), list(filter(None, solos))
            if not cases:
                raise DeviceError(
                    "No device can run any of the applications. Try `hetsched doctor`."
                )
            orders = [shuffled(len(cases), length, seed + i) for i in range(queues if runs else 0)]
            results: dict[tuple[str, str], list[list[Ran]]] = {run: [] for run in runs}
            for order in orders:
                for policy, history in runs:
                    step(f"Running {policy}, {history}")
                    queue = [cases[i] for i in order]
                    if history == "warm" and not processes:
                        with rt._engine.lock:
                            rt._engine.broker.use_policy(policy)
                        results[policy, history].append(run_queue(rt, queue))
                        continue
                    time.sleep(1.5 * FLUSH_SECONDS)  # until the history is written
                    # A cold run is to lack timings, not binaries.
                    ignore = shutil.ignore_patterns("history.*") if history == "cold" else None
                    home = shutil.copytree(learned, Path(scratch, "run"), ignore=ignore)
                    setting = Setting(selection, policy, str(home))
                    jobs = (
                        run_in_processes(setting, queue, processes)
                        if processes
                        else run_here(setting, queue)
                    )
                    results[policy, history].append(jobs)
                    shutil.rmtree(home)
    ran = [job for each in results.values() for jobs in each for job in jobs]
    times = [_quickest(own, ran) for own in solos]
    bounds = [lower_bound([times[i] for i in order], rt.devices) for order in orders]
    trials = [_trial(*run, each) for run, each in results.items()]
    return Experiment(rt.devices, [solo for own in solos for solo in own], bounds, trials)


def _quickest(solos: Sequence[Solo], ran: Sequence[Ran]) -> dict[str, float]:
    """On each device, in any queue and so under load. A bound from these is never undercut."""
    return {
        solo.device: min(
            (
                j.end - j.start
                for j in ran
                if (j.application, j.size, j.device) == (solo.application, solo.size, solo.device)
            ),
            default=solo.seconds,
        )
        for solo in solos
    }


def _where_it_runs(rt: Runtime, case: Case, repeats: int) -> list[Solo]:
    solos = []
    for device in rt.devices:
        try:
            solos.append(run_solo(rt, case, device, repeats))
        except HetschedError as error:
            with contextlib.suppress(HetschedError):
                rt.wait()  # its later launches have failed too
            message = f"{case.name} is kept off {device.id}: {error.__cause__ or error}"
            warnings.warn(message, HetschedWarning, stacklevel=1)
    case.devices = [solo.device for solo in solos] if len(solos) < len(rt.devices) else []
    return solos


def _trial(policy: str, history: str, queues: list[list[Ran]]) -> Trial:
    makespans = [
        max(job.end for job in jobs) - min(job.submitted for job in jobs) for jobs in queues
    ]
    wrong = {f"{j.application} on {j.device}" for jobs in queues for j in jobs if not j.correct}
    return Trial(policy, history, makespans, queues[0], wrong)


def stand_in_selection() -> str | None:
    """With two CPU runtimes and no GPU: selectors that give each half of the cores.

    Pinning must be decided before this process loads a driver, so a child does the looking.
    """
    try:
        usable = [d for d, way in survey(Address(host_folder()), "") if way.platform] * CAN_PIN
    except HetschedError:
        return None
    runtimes = {device.vendor: device.id for device in reversed(usable)}
    cores = allowed_cores()
    if any(d.kind != "cpu" for d in usable) or len(runtimes) < 2 or len(cores) < 2:
        return None
    first, second = sorted(runtimes.values())[:2]
    half = len(cores) // 2
    return f"{first}@{format_cores(cores[:half])},{second}@{format_cores(cores[half:])}"
