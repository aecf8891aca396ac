"""Seeded random arguments. The caller's own may be all zeros, on which any form looks right."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetsched.tuning.orders import Buffer, Real

LOWEST = (-0.5, 0.5)
"""For each sample, the least float; the greatest is 1.5. Sums of these do not cancel. The second
is for kernels that make NaN of a negative number."""
_NUDGE = 4
"""Units in the last place, which is as much as another form's rounding moves a value."""


def sampled(args: Sequence[Any], sample: int, nudged: bool = False) -> list[Any]:
    """Integers stay as they are, since they may be indices, unless an array's are all the same."""
    rng, nudges = np.random.default_rng(sample), np.random.default_rng(len(LOWEST))

    def fill(values: np.ndarray) -> None:
        for name in values.dtype.names or ():
            fill(values[name])
        if values.dtype.kind == "c":
            fill(values.real)
            fill(values.imag)
        elif values.dtype.kind == "f":
            values[...] = rng.uniform(LOWEST[sample], 1.5, values.shape)
            if nudged:
                values += np.spacing(values) * nudges.integers(-_NUDGE, _NUDGE + 1, values.shape)
        elif values.dtype.kind in "iu" and values.size > 1 and values.min() == values.max():
            values[...] = rng.integers(0, np.clip(int(values.max()), 3, 100) + 1, values.shape)

    made: dict[int, Any] = {}
    for arg in (arg for arg in args if id(arg) not in made):
        if isinstance(arg, Buffer) and arg.read:
            made[id(arg)] = arg._replace(data=arg.data.copy())
            fill(made[id(arg)].data.view(arg.dtype))
        elif isinstance(arg, Real) and (value := np.frombuffer(arg, f"f{len(arg)}"))[0] in (0, 1):
            made[id(arg)] = (value + rng.uniform(0.25, 0.75)).tobytes()  # it may have hidden a term
    return [made.get(id(arg), arg) for arg in args]
