"""Predicting many choices of one kernel, so as to put them in order without running any."""

import functools
import math
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hetsched.core.values import Z90
from hetsched.errors import HetschedError
from hetsched.predict import measured
from hetsched.predict.explanation import Explanation
from hetsched.predict.profiles import Profile
from hetsched.runtime.explaining import counted, explained
from hetsched.variants import formulas

_LAUNCHES_PER_PROCESS = 8
"""A process takes about as long to start as counting two launches does."""


class Launch(NamedTuple):
    source: str | os.PathLike[str]
    kernel: str | None
    global_size: Any
    local_size: Any
    args: Mapping[str, Any]
    options: Sequence[str]


def explain_all(
    launches: Sequence[Launch],
    profiles: Sequence[Profile],
    model: str = "default",
    compiler: bool = True,
) -> list[Explanation | HetschedError]:
    """Each launch on each profile in turn. With many launches, it works on all cores."""
    explain = functools.partial(_explain, profiles, model, compiler)
    processes = min(len(os.sched_getaffinity(0)), len(launches) // _LAUNCHES_PER_PROCESS)
    if processes < 2:
        return [result for results in map(explain, launches) for result in results]
    # A fork would copy the threads' locks of any OpenCL driver that has been opened.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context) as pool:
        return [result for results in pool.map(explain, launches) for result in results]


def _explain(
    profiles: Sequence[Profile], model: str, compiler: bool, launch: Launch
) -> list[Explanation | HetschedError]:
    try:
        program, kernel, counts = counted(*launch)
    except HetschedError as error:
        return [error] * len(profiles)
    results: list[Explanation | HetschedError] = []
    for profile in profiles:
        try:
            results.append(explained(program, kernel, counts, profile, model, compiler))
        except HetschedError as error:
            results.append(error)
    return results


def with_measurements(
    results: Sequence[Explanation],
    macros: Sequence[Mapping[str, str]],
    seconds: Mapping[int, float],
) -> list[Explanation]:
    """One kernel's configurations on one device. `seconds` has some of them, by position."""
    numbers = [formulas.numbers(own) for own in macros]
    names = sorted(set.intersection(*map(set, numbers)))
    rows = [
        [*(float(own[name]) for name in names), *(*e.local_size, 1, 1)[:3]]
        for own, e in zip(numbers, results, strict=True)
    ]
    limits = {name: np.array([e.limits[name] for e in results]) for name in results[0].limits}
    predicted = np.array([e.seconds for e in results])
    times, sigmas = measured.corrected(predicted, measured.features(limits, rows), seconds)
    return [
        replace(
            e,
            seconds=(time := seconds.get(i, float(times[i]))),
            low=time / (factor := math.exp(Z90 * sigmas[i])),
            high=time * factor,
            measured_seconds=seconds.get(i),
            corrected_by=len(seconds),
        )
        for i, e in enumerate(results)
    ]
