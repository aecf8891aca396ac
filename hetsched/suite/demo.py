"""The experiment behind `hetsched demo`: one mixed batch under several policies."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hetsched.core.values import Device
from hetsched.opencl.cores import CAN_PIN, allowed_cores
from hetsched.opencl.selectors import format_cores
from hetsched.runtime.runtime import Runtime
from hetsched.suite.batch import Outcome, compile_everywhere, run_batch
from hetsched.suite.mixed import make_cases, shuffled_batch

STEPS = 7


@dataclass(frozen=True)
class Trial:
    policy: str
    history: str
    """`cold` or `warm`."""
    outcome: Outcome


def stand_in_selection() -> str | None:
    """With two CPU runtimes and no GPU: selectors that give each half of the cores.

    Pinning must be decided before this process loads a driver, so a child does the looking.
    """
    command = [sys.executable, "-m", "hetsched", "devices", "--json"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    if listing.returncode or not CAN_PIN:
        return None
    usable = [device for device in json.loads(listing.stdout)["devices"] if device["usable"]]
    runtimes = {device["vendor"]: device["id"] for device in reversed(usable)}
    cores = allowed_cores()
    if any(d["kind"] != "cpu" for d in usable) or len(runtimes) < 2 or len(cores) < 2:
        return None
    first, second = sorted(runtimes.values())[:2]
    half = len(cores) // 2
    return f"{first}@{format_cores(cores[:half])},{second}@{format_cores(cores[half:])}"


def run_demo(
    selection: str | None, launches: int, step: Callable[[str], None]
) -> tuple[tuple[Device, ...], list[Trial]]:
    """Call `step` with a description before each of the `STEPS` steps."""
    step("Making inputs and NumPy references")
    cases = make_cases()
    batch = shuffled_batch(cases, launches)
    trials = []
    with tempfile.TemporaryDirectory(prefix="hetsched-demo-") as scratch:
        learned, fresh = Path(scratch, "learned"), Path(scratch, "fresh")
        step("Compiling on each device")
        with Runtime(selection, home=learned) as rt:
            devices = rt.devices
            compile_everywhere(rt, cases)
        # The cold run is to lack timings, not binaries.
        shutil.copytree(learned, fresh, ignore=shutil.ignore_patterns("history.*"))
        for policy, history in (
            ("throughput", "cold"),
            ("fastest-only", "warm"),
            ("preferred", "warm"),
            ("earliest-finish", "warm"),
            ("throughput", "warm"),
        ):
            step(f"Running {policy}, {history}")
            with Runtime(selection, policy, fresh if history == "cold" else learned) as rt:
                trials.append(Trial(policy, history, run_batch(rt, batch)))
    return devices, trials
