"""Text that goes before a program on one device, so that it means there what it does elsewhere."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

_EXACT: dict[str, Callable[[Any], Any]] = {
    "cos": np.cos,
    "sin": np.sin,
    "tan": np.tan,
    "exp": np.exp,
    "exp2": np.exp2,
    "exp10": lambda x: 10**x,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "recip": lambda x: 1 / x,
    "divide": lambda x: x / (x + 1),
    "powr": lambda x: x ** (x + 1),
}
_BINARY = ("divide", "powr")
_PRECISE = {"recip": "(1.0f / (x))", "divide": "((x) / (y))"}
APPROXIMATE = [f"{kind}_{name}" for kind in ("native", "half") for name in _EXACT]
"""The functions whose accuracy is each device's own affair."""
SAMPLES = np.linspace(1 / 64, 8, 512, dtype=np.float32)
"""Adding 1 to these is exact. Over such a range programs have been seen to measure."""
ACCURACY_SOURCE = "kernel void accuracy(global float *y, global const float *a) {{ {} }}".format(
    "int i = get_global_id(0); float x = a[i];"
    + "".join(
        f"y[{row * len(SAMPLES)} + i] = {name}(x{', x + 1' * name.endswith(_BINARY)});"
        for row, name in enumerate(APPROXIMATE)
    )
)
_ROUNDING = 5e-7
"""Four units in the last place, which OpenCL allows most precise functions too."""
_LIKE = 1.5
"""Errors within this factor count as equal."""

_DIMENSIONS = ("get_group_id", "get_num_groups", "get_global_offset")
_ANY_DIMENSION = rf"({'|'.join(_DIMENSIONS)})([^(]|\([^012]|\([012][^)])"
CONSTANT_DIMENSIONS = (
    "__attribute__((weak)) "  # each part of a linked program may have it
    "size_t hetsched_pick(uint _d, size_t _x, size_t _y, size_t _z, size_t _none) "
    "{ return (_d == 0) * _x + (_d == 1) * _y + (_d == 2) * _z + (_d > 2) * _none; }\n"
) + "".join(
    f"#define {name}(d) hetsched_pick(d, {name}(0), {name}(1), {name}(2), {int('num' in name)})\n"
    for name in _DIMENSIONS
)
"""PoCL 7.1 expands these only for a constant dimension (isCompilerExpandableWIFunctionCall in
its LLVMUtils.cc). With any other, the build succeeds and the launch fails or crashes. The
choice is a sum, since its optimiser would turn `?:` back into one call."""


def errors_of(results: np.ndarray) -> dict[str, float]:
    """The largest error of each function, from what `ACCURACY_SOURCE` gave for `SAMPLES`."""
    errors = {}
    for name, row in zip(APPROXIMATE, results.reshape(len(APPROXIMATE), -1), strict=True):
        exact = _EXACT[name.partition("_")[2]](SAMPLES.astype(float))
        # Near a zero, hardware keeps the absolute error small and not the relative one.
        is_relative = not name.endswith(("sin", "cos", "tan", "log", "log2", "log10"))
        scale = np.abs(exact) if is_relative else np.maximum(np.abs(exact), 1)
        errors[name] = float(np.nan_to_num(np.abs(row - exact) / scale, nan=1, posinf=1).max())
    return errors


def precise_forms(own: Mapping[str, float], everyones: Iterable[Mapping[str, float]]) -> str:
    """Replaces each function that another device gives more accurately.

    A program may measure one once, on whichever device that launch lands, and then rely on it.
    """
    lines, everyones = [], list(everyones)
    for name, error in own.items():
        if error > max(_ROUNDING, _LIKE * min(other.get(name, error) for other in everyones)):
            plain, params = name.partition("_")[2], "x, y" if name.endswith(_BINARY) else "x"
            precise = _PRECISE.get(plain, f"{plain}({params})")
            lines.append(f"#undef {name}\n#define {name}({params}) {precise}\n")
    return "".join(lines)


def preludes_of(vendor: str, precise: str) -> list[tuple[str, str]]:
    """Each text, after a pattern for the sources that need it. Python and POSIX read it alike."""
    found = [(_ANY_DIMENSION, CONSTANT_DIMENSIONS)] * (vendor == "pocl")
    return found + [("native_|half_", precise)] * bool(precise)


def with_prelude(text: str, vendor: str, precise: str) -> str:
    """Most programs need neither part, and stay as they are."""
    parts = (part for pattern, part in preludes_of(vendor, precise) if re.search(pattern, text))
    return "".join(parts) + text
