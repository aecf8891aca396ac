"""The profile of a device on this machine: calibrated, shipped, or made from its properties."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

from hetsched.core.values import Device
from hetsched.errors import HetschedError, HetschedWarning
from hetsched.opencl.driver import Driver
from hetsched.opencl.hardware import cpu_caches
from hetsched.predict import catalogue
from hetsched.predict.profiles import GpuProfile, Profile

_TYPICAL = {
    "tesla": "gtx-280",
    "fermi": "tesla-c2050",
    "kepler": "tesla-k40",
    "maxwell": "gtx-980",
    "pascal": "gtx-1080",
    "volta": "v100",
    "turing": "rtx-2080-ti",
    "ampere": "a100",
    "ampere-consumer": "rtx-3090",
    "ada": "rtx-4090",
    "hopper": "h100",
    "gcn": "hd-7970",
    "vega": "mi50",
    "cdna2": "mi250x",
    "rdna2": "w6600",
    "rdna3": "w7800",
}


def profile_path(folder: Path, device: Device) -> Path:
    """Like timings, a calibration holds for one driver and one set of cores."""
    digest = hashlib.sha256(device.key.encode()).hexdigest()[:8]
    return folder / "profiles" / f"{device.id}-{digest}.toml"


def profile_of(driver: Driver, folder: Path) -> Profile:
    if (path := profile_path(folder, driver.device)).exists():
        try:
            return catalogue.read_profile(path)
        except HetschedError as error:
            message = f"{error} Run `hetsched calibrate` to make it again."
            warnings.warn(message, HetschedWarning, stacklevel=2)
    return first_guess(driver)


def first_guess(driver: Driver) -> Profile:
    device = driver.device
    if device.kind != "cpu":
        return gpu_profile(device, driver.gpu_figures())
    like = catalogue.shipped("cpu-intel-runtime" if device.vendor == "intel" else "cpu-pocl")
    # What was measured on another machine is only assumed of this one.
    guessed = catalogue.revised(
        like, "assumed", **{key: getattr(like, key) for key in like.origins}
    )
    threads = device.key.partition(" with ")[2].partition(" ")[0]
    cores = int(threads) if threads.isdecimal() else len(device.cores) or 1
    figures = {"cores": cores, **cpu_caches(min(device.cores, default=0))}
    profile: Profile = catalogue.revised(guessed, "published", name=device.id, **figures)
    return profile


def gpu_profile(device: Device, figures: dict[str, Any]) -> GpuProfile:
    """OpenCL does not tell the bandwidth, so it is a typical card's per compute unit."""
    figures = dict(figures)
    typical = catalogue.shipped(_TYPICAL[figures.pop("architecture")])
    assert isinstance(typical, GpuProfile)
    if (known := catalogue.matching(device.name)) is None:
        share = figures["sms"] / typical.sms
        guesses = {"bandwidth_gbs": typical.bandwidth_gbs * share, "l2_mb": typical.l2_mb * share}
        known = catalogue.revised(typical, "assumed", **guesses)
    else:
        del figures["clock_mhz"]  # drivers give the base clock or the highest, and do not say which
    figures["local_per_sm"] = max(known.local_per_sm, figures["local_per_group"])
    profile: GpuProfile = catalogue.revised(known, "published", name=device.id, **figures)
    return profile
