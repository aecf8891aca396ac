"""Whether two results agree, as far as rounding allows."""

import numpy as np

_TOLERANCE = {2: 2e-2, 4: 1e-3, 8: 1e-9}
"""By the size of a float. Devices round differently, and sums magnify that."""


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Where two results differ by more than rounding explains; empty if nowhere."""
    if ours.tobytes() == theirs.tobytes():
        return ""
    if ours.dtype.names:
        return next(filter(None, (difference(ours[n], theirs[n]) for n in ours.dtype.names)), "")
    if ours.dtype.kind in "fc":
        tolerance = _TOLERANCE[ours.real.itemsize]
        with np.errstate(all="ignore"):
            sizes = np.abs(theirs[np.isfinite(theirs)])
            floor = tolerance * float(np.median(sizes)) if sizes.size else 0.0
            wrong = ~np.isclose(ours, theirs, rtol=tolerance, atol=floor, equal_nan=True)
    else:
        wrong = ours != theirs
    if not wrong.any():
        return ""
    first = int(np.flatnonzero(wrong)[0])
    return (
        f"differs in {int(wrong.sum()):,} of {wrong.size:,} elements, first at {first} "
        f"({ours.flat[first]} against {theirs.flat[first]})"
    )
