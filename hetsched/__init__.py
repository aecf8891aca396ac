"""Runs OpenCL work on whichever device gets the whole batch done soonest.

Importing this touches no driver and starts no thread: each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hetsched.errors import (
    AnalysisError,
    ArgumentError,
    BuildError,
    DependencyError,
    DeviceError,
    HetschedError,
    HetschedWarning,
    UsageError,
    VariantError,
    VerificationError,
)

if TYPE_CHECKING:
    from hetsched.core.policy import Choice, Policy, QueuePolicy
    from hetsched.core.values import Device, Prediction
    from hetsched.kernel.analysis import analyze
    from hetsched.memory.array import Array
    from hetsched.opencl.values import Sampler
    from hetsched.predict.explanation import Explanation
    from hetsched.runtime.explaining import explain
    from hetsched.runtime.future import JobFuture
    from hetsched.runtime.leases import lease, per_context
    from hetsched.runtime.program import Kernel, Program
    from hetsched.runtime.runtime import Runtime
    from hetsched.variants.coarsening import coarsen

__version__ = "0.1.0"
__all__ = [
    "AnalysisError",
    "ArgumentError",
    "Array",
    "BuildError",
    "Choice",
    "DependencyError",
    "Device",
    "DeviceError",
    "Explanation",
    "HetschedError",
    "HetschedWarning",
    "JobFuture",
    "Kernel",
    "Policy",
    "Prediction",
    "Program",
    "QueuePolicy",
    "Runtime",
    "Sampler",
    "UsageError",
    "VariantError",
    "VerificationError",
    "analyze",
    "coarsen",
    "explain",
    "lease",
    "per_context",
]

_MODULES = {
    "Array": "memory.array",
    "Choice": "core.policy",
    "Device": "core.values",
    "JobFuture": "runtime.future",
    "Kernel": "runtime.program",
    "Policy": "core.policy",
    "Prediction": "core.values",
    "Program": "runtime.program",
    "QueuePolicy": "core.policy",
    "Runtime": "runtime.runtime",
    "Sampler": "opencl.values",
    "Explanation": "predict.explanation",
    "analyze": "kernel.analysis",
    "coarsen": "variants.coarsening",
    "explain": "runtime.explaining",
    "lease": "runtime.leases",
    "per_context": "runtime.leases",
}


def __getattr__(name: str) -> Any:
    if name in ("cluster", "replay"):
        return importlib.import_module(f"hetsched.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'hetsched' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"hetsched.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
