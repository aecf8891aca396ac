"""The policies, and how to find one by name."""

import contextlib
import importlib
from collections.abc import Iterable

from hetsched.core.policies.dmda import Dmda
from hetsched.core.policies.earliest_finish import EarliestFinish
from hetsched.core.policies.energy import Energy
from hetsched.core.policies.first_come import Easy, Fifo
from hetsched.core.policies.heteroprio import HeteroPrio
from hetsched.core.policies.min_min import MinMin
from hetsched.core.policies.preferred import Preferred
from hetsched.core.policies.round_robin import RoundRobin
from hetsched.core.policies.single_device import CpuOnly, FastestOnly, GpuOnly
from hetsched.core.policies.sufferage import Sufferage
from hetsched.core.policies.throughput import Throughput
from hetsched.core.policies.turnaround import Turnaround
from hetsched.core.policy import Policy
from hetsched.core.values import Device
from hetsched.errors import UsageError

BUILT_IN: dict[str, type[Policy]] = {
    "throughput": Throughput,
    "turnaround": Turnaround,
    "energy": Energy,
    "heteroprio": HeteroPrio,
    "sufferage": Sufferage,
    "min-min": MinMin,
    "dmda": Dmda,
    "earliest-finish": EarliestFinish,
    "fifo": Fifo,
    "easy": Easy,
    "round-robin": RoundRobin,
    "preferred": Preferred,
    "fastest-only": FastestOnly,
    "gpu-only": GpuOnly,
    "cpu-only": CpuOnly,
}
ENTRY_POINT_GROUP = "hetsched.policies"


def find_policy(policy: str | type[Policy], devices: Iterable[Device]) -> type[Policy]:
    """Resolve a built-in name, an entry point or `module:Class`, for use on `devices`."""
    found = (BUILT_IN.get(policy) or _load(policy)) if isinstance(policy, str) else policy
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise UsageError(f"The policy {policy!r} is not a name or a subclass of hetsched.Policy.")
    if found.needs_kind and not any(device.kind == found.needs_kind for device in devices):
        raise UsageError(
            f"The policy {policy} needs a {found.needs_kind.upper()} and there is none among "
            "the devices. For a single-device baseline use fastest-only."
        )
    return found


def _load(name: str) -> object:
    from importlib.metadata import entry_points

    if name.startswith("energy="):
        with contextlib.suppress(ValueError):
            if 0 <= (weight := float(name.removeprefix("energy="))) <= 1:
                return type(name, (Energy,), {"weight": weight})
        raise UsageError(
            f"The weight in {name!r} must be from 0, for time alone, to 1, for joules."
        )
    plugins = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    module, colon, attribute = name.partition(":")
    if name not in plugins and not colon:
        known = ", ".join([*BUILT_IN, *plugins])
        raise UsageError(f"Unknown policy {name!r}. Choose from {known}, or give module:Class.")
    try:
        if name in plugins:
            return plugins[name].load()
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot load the policy {name!r}: {error}") from error
