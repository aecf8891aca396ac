"""The built-in functions that only compute. One that is missing gives an unknown value."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetsched.kernel.lanes.arithmetic import Value, convert, truth
from hetsched.kernel.types import Type


def _dot(a: Value, b: Value) -> Value:
    product = a * b
    total = product.sum(axis=0) if product.ndim == 2 else product
    return total.reshape(()) if total.size == 1 else total


def _sign_bits(reduce: Callable[..., Value]) -> Callable[[Value], Value]:
    return lambda x: reduce(x < 0, axis=0).squeeze() if x.ndim == 2 else x < 0


def _high_half(a: Value, b: Value) -> Value:
    if a.dtype.itemsize == 8:
        return a.astype(np.float64) * b / 2.0**64
    wide = f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide)) >> (8 * a.dtype.itemsize)


def _rotate(x: Value, by: Value) -> Value:
    bits, plain = 8 * x.dtype.itemsize, x.astype(f"u{x.dtype.itemsize}")
    by = (by & (bits - 1)).astype(plain.dtype)
    return (plain << by) | (plain >> ((bits - by) & (bits - 1)))


def _leading_zeros(x: Value) -> Value:
    return np.where(x < 0, 0, 8 * x.dtype.itemsize - np.frexp(x.astype(np.float64))[1])


_SAME_NAMES = """sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot
    floor ceil trunc rint fabs abs fmin fmax fmod copysign sign degrees radians ldexp"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAMES.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **dict.fromkeys(["pow", "powr", "pown"], np.power),
    **dict.fromkeys(["mad", "fma", "mad24"], lambda a, b, c: a * b + c),
    "min": np.minimum,
    "max": np.maximum,
    "mul24": np.multiply,
    "divide": np.divide,
    "mul_hi": _high_half,
    "rotate": _rotate,
    "clz": _leading_zeros,
    "dot": _dot,
    "any": _sign_bits(np.any),
    "all": _sign_bits(np.all),
    "popcount": lambda x: np.bitwise_count(x.astype(f"u{x.dtype.itemsize}")),
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "recip": lambda x: 1 / x,
    "exp10": lambda x: 10.0**x,
    "mix": lambda a, b, t: a + (b - a) * t,
    "step": lambda edge, x: x >= edge,
    "abs_diff": lambda a, b: np.maximum(a, b) - np.minimum(a, b),
    "hadd": lambda a, b: (a >> 1) + (b >> 1) + (a & b & 1),
    "bitselect": lambda a, b, c: (a & ~c) | (b & c) if a.dtype.kind != "f" else None,
    "select": lambda a, b, c: np.where(c.astype(f"i{c.itemsize}") < 0 if c.ndim == 2 else c, b, a),
    "length": lambda x: np.sqrt(_dot(x, x)),
    "distance": lambda a, b: np.sqrt(_dot(a - b, a - b)),
    "normalize": lambda x: x / np.sqrt(_dot(x, x)),
}
_TESTS = {"isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite, "signbit": np.signbit}
_ROUNDING = {"_rte": np.rint, "_rtp": np.ceil, "_rtn": np.floor}
_QUICK_FORM = re.compile(r"^(native|half|fast)_")


def compute(name: str, args: Sequence[Value], type: Type) -> Value:
    if any(arg is None for arg in args):
        return None
    if name.startswith("convert_"):
        return _convert(name, args[0], type)
    if name in _TESTS:
        return truth(_TESTS[name](*args), type)
    function = _FUNCTIONS.get(_QUICK_FORM.sub("", name))
    return None if function is None else convert(function(*args), type)


def _convert(name: str, value: Value, type: Type) -> Value:
    result = convert(value, type).dtype
    if result.kind != "f":
        if value.dtype.kind == "f" and name[-4:] in _ROUNDING:
            value = _ROUNDING[name[-4:]](value)
        if "_sat" in name:
            limits = np.iinfo(result)
            value = np.clip(value.astype(np.float64), limits.min, limits.max)
    return convert(value, type)
