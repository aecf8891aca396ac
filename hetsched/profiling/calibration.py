"""Measuring a device's profile: time small kernels, count them, and fit the model's constants."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hetsched.core.values import Device
from hetsched.errors import DeviceError, UsageError
from hetsched.history.recorder import Recorder
from hetsched.history.records import Session
from hetsched.home import Home, host_folder, write_atomically
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.counting import Memory, Subject, count_launch
from hetsched.kernel.counts import Counts
from hetsched.opencl import discovery
from hetsched.opencl.selectors import Selection
from hetsched.predict import models
from hetsched.predict.catalogue import profile_text, read_profile, revised
from hetsched.predict.fitting import Timed, fit_constants
from hetsched.predict.profiles import GpuProfile, Profile
from hetsched.profiling.learning import Learner
from hetsched.profiling.profiles import first_guess, profile_path

SOURCE = Path(__file__).with_name("probes.cl")
_ELEMENTS = 1 << 24
_REPEATS = 3
_TRAINING_SECONDS = 60.0
"""Many times what training takes on an idle core."""


class Probe(NamedTuple):
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    n: int


class Calibration(NamedTuple):
    profile: Profile
    path: Path
    error_before: float
    error_after: float
    """The median relative errors on the probes."""


class Calibrator(contextlib.ExitStack):
    """The probes run under a scratch history, so that they leave no trace in the user's."""

    def __init__(
        self, open_runtime: Callable[..., Any], selection: Selection, home: Home = None
    ) -> None:
        super().__init__()
        self._folder = host_folder(home)
        self._drivers = {d.device: d for d in discovery.open_drivers(selection, self._folder)}
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="hetsched-calibrate-"))
        self._runtime = self.enter_context(open_runtime(selection, home=scratch))
        self.devices = self._runtime.devices
        self.steps = sum(len(probes(device)) + 1 for device in self.devices)

    def calibrate(self, device: Device, step: Callable[[str], None]) -> Calibration:
        timed = _measure(self._runtime, device, step)
        step(f"{device.id}: fitting")
        guess, path = first_guess(self._drivers[device]), profile_path(self._folder, device)
        try:
            write_atomically(path, profile_text(fitted_profile(guess, timed)).encode())
        except OSError as error:
            raise UsageError(
                f"Cannot write {path}: {error.strerror}. Set HETSCHED_HOME to a writable folder."
            ) from None
        profile = read_profile(path)
        with contextlib.closing(Recorder(self._folder, Session("", 0.0, "", ()))) as history:
            (learner := Learner(device, profile, self._folder, history)).hurry()
            learner.stop(time.monotonic() + _TRAINING_SECONDS)
        return Calibration(
            profile, path, _median_error(guess, timed), _median_error(profile, timed)
        )


def probes(device: Device) -> list[Probe]:
    """A GPU or a large CPU needs more work-items to be kept busy."""
    scale = 16 if device.kind != "cpu" else min(max(len(device.cores) // 2, 1), 16)
    flat, looping, every = scale << 20, scale << 14, _ELEMENTS
    group = (min(128, device.max_work_group_size),)
    sizes = (64, 1 << 15, every)
    straight = "neighbours taps arithmetic integers branches divisions roots waves powers"
    loops = "chain accumulators bits uneven loop_roots window"
    return [
        *(Probe(name, (size,), (), 0) for name in ("copy", "triad") for size in sizes),
        *(Probe("copy", (flat,), (size,), 0) for size in (1, 16)),
        *(Probe(name, (flat,), (), flat) for name in straight.split()),
        *(Probe(name, (looping,), (), 200) for name in loops.split()),
        *(
            Probe(name, (every // 4 // n,), (), n)
            for name in ("rows", "columns")
            for n in (32, 250)
        ),
        *(Probe("strided", (every // n,), (), n) for n in (4, 16)),
        *(
            Probe(name, (flat,), (), n)
            for name in ("gather", "tally")
            for n in (1 << 10, 1 << 17, every)
        ),
        *(Probe("turned", (n, n), (), n) for n in (500, 2000, 2048)),
        *(Probe("rotate_group", (4 * looping,), group, n) for n in (1, 12)),
        Probe("shared_table", (looping,), group, 100),
    ]


def _measure(rt: Any, device: Device, step: Callable[[str], None]) -> list[tuple[Counts, float]]:
    """Call `step` before each of `probes(device)`."""
    rng = np.random.default_rng(0)
    indices = rng.integers(0, _ELEMENTS, _ELEMENTS, np.int32)
    arrays = [
        rt.zeros(_ELEMENTS, np.float32),
        rt.array(rng.random(_ELEMENTS, np.float32)),
        rt.array(indices),
    ]
    described = (
        Memory(indices.nbytes),
        Memory(indices.nbytes),
        Memory(indices.nbytes, indices.view(np.uint8)),
    )
    program, info, timed = rt.program(SOURCE), read_valid_program(SOURCE, ""), []
    for name, size, local, n in probes(device):
        step(f"{device.id}: {name}")
        try:
            jobs = [
                program[name](size, local or None, *arrays, n, device=device)
                for _ in range(1 + _REPEATS)
            ]
        except DeviceError:
            continue  # a small device has no room for this one
        rt.wait()
        seconds = statistics.median(job.kernel_seconds or 0.0 for job in jobs[1:])
        subject = Subject(info, name, size, local, (*described, np.int32(n).tobytes()))
        timed.append((count_launch(subject), max(seconds, 1e-7)))
    if not timed:
        raise DeviceError(
            f"{device.id} has no room for three arrays of {indices.nbytes >> 20} MiB."
        )
    return timed


def fitted_profile(guess: Profile, timed: Timed) -> Profile:
    """The bandwidth is the best that a large stream reached; the rest is fitted."""
    rates = [
        float(models.demands(c, guess)["dram"]) / t / 1e9
        for c, t in timed
        if c.items == _ELEMENTS and not c.data_dependent
    ]
    best = max(rates, default=guess.bandwidth_gbs)
    if not isinstance(guess, GpuProfile):
        guess = revised(
            guess, "measured", bandwidth_gbs=best, core_bandwidth_gbs=best / guess.cores
        )
    elif guess.origins.get("bandwidth_gbs") == "assumed" or best > guess.bandwidth_gbs:
        guess = revised(guess, "measured", bandwidth_gbs=best / guess.dram_efficiency)
    profile: Profile = revised(guess, "measured", **fit_constants([(guess, timed)]))
    return profile


def _median_error(profile: Profile, timed: Timed) -> float:
    return statistics.median(abs(models.seconds(counts, profile) / t - 1) for counts, t in timed)
