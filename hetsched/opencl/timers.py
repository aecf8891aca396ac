"""Checking a device's profiling clock against the host's."""

import time
from collections.abc import Callable

import pyopencl as cl

_GAP_SECONDS = 0.01
"""Between the two launches that are compared. Longer is more exact, and slows the first start."""
_TOLERANCE = 1.05
_TRIES = 3
"""The narrowest of so many measurements counts, since a busy host widens them."""


def timer_scale(launch: Callable[[], cl.Event]) -> float:
    """Seconds for each second of the device's clock; 0 if it tells nothing.

    A launch runs between its call and the end of the wait for it. That bounds the true time
    between two launches from both sides, however busy the host is.
    """
    bounds = []
    for _ in range(_TRIES):
        called, ended, ticks = [], [], []
        for pause in (_GAP_SECONDS, 0.0):
            called.append(time.perf_counter())
            (event := launch()).wait()
            ended.append(time.perf_counter())
            try:
                ticks.append((event.profile.start, event.profile.end))
            except cl.Error:
                return 0.0
            time.sleep(pause)
        gap = 1e-9 * (ticks[1][0] - ticks[0][0])
        if gap <= 0 or any(end < start for start, end in ticks):
            return 0.0
        bounds.append(((called[1] - ended[0]) / gap, (ended[1] - called[0]) / gap))
    low, high = min(bounds, key=lambda pair: pair[1] / pair[0])
    return 1.0 if low / _TOLERANCE <= 1.0 <= high * _TOLERANCE else (low + high) / 2
