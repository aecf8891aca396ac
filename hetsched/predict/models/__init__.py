"""From a launch's counts and a device's profile to seconds."""

from typing import Any

from hetsched.kernel.counts import Counts
from hetsched.predict.models import cpu, gpu
from hetsched.predict.profiles import GpuProfile, Profile

MODELS = ("default", "hong-kim", "gpuperf")


def demands(counts: Counts, profile: Profile) -> dict[str, Any]:
    """What the launch asks of each resource. No fitted constant enters into it."""
    if isinstance(profile, GpuProfile):
        return gpu.demands(counts, profile)
    return cpu.demands(counts, profile)


def limits(asked: dict[str, Any], profile: Profile) -> dict[str, Any]:
    """The seconds that each resource would take alone. Demands may be arrays, of many launches."""
    return (
        gpu.limits(asked, profile)
        if isinstance(profile, GpuProfile)
        else cpu.limits(asked, profile)
    )


def combined(times: dict[str, Any], asked: dict[str, Any], profile: Profile) -> Any:
    """Without the launch's fixed cost."""
    power = profile.sharpness
    if isinstance(profile, GpuProfile) and profile.free_sharpness:
        power += (asked["barriers"] == 0) * (profile.free_sharpness - power)
    return sum(seconds**power for seconds in times.values()) ** (1 / power)


def seconds_for(asked: dict[str, Any], profile: Profile) -> Any:
    return profile.launch_us * 1e-6 + combined(limits(asked, profile), asked, profile)


def seconds(counts: Counts, profile: Profile) -> float:
    """By the default model."""
    return float(seconds_for(demands(counts, profile), profile))
