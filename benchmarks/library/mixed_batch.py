"""Running a batch of cases, timed and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from benchmarks.library.mixed import SOURCE, Case
from hetsched.runtime.future import JobFuture
from hetsched.runtime.runtime import Runtime


@dataclass(frozen=True)
class Outcome:
    start: float
    seconds: float
    """From the first launch to the end of the last."""
    jobs: list[JobFuture]
    wrong: list[str]
    """Kernels whose result differed from NumPy's."""


def run_batch(
    rt: Runtime,
    batch: Sequence[Case],
    device: str | list[str] | None = None,
    before: Callable[[], object] = tuple,
    after: Callable[[], object] = tuple,
) -> Outcome:
    """Launch each case with an output of its own. `before` and `after` bracket the timed part."""
    program = rt.program(SOURCE)
    distinct = {id(case): case for case in batch}
    inputs = {
        key: [rt.array(x) if isinstance(x, np.ndarray) else x for x in case.inputs]
        for key, case in distinct.items()
    }
    outputs = [rt.zeros(case.expected.shape, case.expected.dtype) for case in batch]
    devices = device if isinstance(device, list) else [device] * len(batch)
    before()
    start = perf_counter()
    jobs = [
        program[case.kernel](case.global_size, case.local_size, out, *inputs[id(case)], device=own)
        for case, out, own in zip(batch, outputs, devices, strict=True)
    ]
    rt.wait()
    seconds = perf_counter() - start
    after()
    wrong = {
        case.kernel for case, out in zip(batch, outputs, strict=True) if not case.matches(out.get())
    }
    return Outcome(start, seconds, jobs, sorted(wrong))


def compile_everywhere(rt: Runtime, cases: Sequence[Case]) -> None:
    """Launch each case on each device, which leaves nothing to compile in a timed run."""
    for device in rt.devices:
        run_batch(rt, cases, device.id)
