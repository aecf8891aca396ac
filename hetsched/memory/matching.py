"""Whether two results agree, as far as rounding allows."""

import numpy as np

_TOLERANCE = {2: 2e-2, 4: 1e-3, 8: 1e-9}
"""By the size of a float. Devices round differently, and sums magnify that."""
_CHUNK = 1 << 15


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Where two results differ by more than rounding explains; empty if nowhere."""
    if ours.dtype.names:
        return next(filter(None, (difference(ours[n], theirs[n]) for n in ours.dtype.names)), "")
    ours, theirs = ours.reshape(-1), theirs.reshape(-1)
    floats = ours.dtype.kind in "fc"
    tolerance = _TOLERANCE[ours.real.itemsize] if floats else 0.0
    sample = theirs[:: len(theirs) // _CHUNK | 1]
    sizes = np.abs(sample[np.isfinite(sample)]) if floats else sample[:0]
    floor = tolerance * float(np.median(sizes)) if sizes.size else 0.0
    count = first = 0
    for start in range(0, len(ours), _CHUNK):
        a, b = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        if a.tobytes() == b.tobytes():
            continue
        with np.errstate(all="ignore"):
            if floats and np.abs(a - b).max() <= floor:
                continue
            wrong = ~np.isclose(a, b, tolerance, floor, equal_nan=True) if floats else a != b
        first = first if count else start + int(wrong.argmax())
        count += int(wrong.sum())
    if not count:
        return ""
    return (
        f"differs in {count:,} of {ours.size:,} elements, first at {first} "
        f"({ours.flat[first]} against {theirs.flat[first]})"
    )
