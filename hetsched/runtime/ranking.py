"""Predicting many choices of one kernel, so as to put them in order without running any."""

import functools
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from hetsched.errors import HetschedError
from hetsched.predict.explanation import Explanation, explain_counts
from hetsched.predict.profiles import Profile
from hetsched.runtime.explaining import counted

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
    launches: Sequence[Launch], profiles: Sequence[Profile], model: str = "default"
) -> list[Explanation | HetschedError]:
    """Each launch on each profile in turn. With many launches, it works on all cores."""
    explain = functools.partial(_explain, profiles, model)
    processes = min(len(os.sched_getaffinity(0)), len(launches) // _LAUNCHES_PER_PROCESS)
    if processes < 2:
        return [result for results in map(explain, launches) for result in results]
    # A fork would copy the threads' locks of any OpenCL driver that has been opened.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context) as pool:
        return [result for results in pool.map(explain, launches) for result in results]


def _explain(
    profiles: Sequence[Profile], model: str, launch: Launch
) -> list[Explanation | HetschedError]:
    try:
        program, kernel, counts = counted(*launch)
    except HetschedError as error:
        return [error] * len(profiles)
    results: list[Explanation | HetschedError] = []
    for profile in profiles:
        try:
            results.append(explain_counts(kernel, counts, profile, model, program.source.where))
        except HetschedError as error:
            results.append(error)
    return results
