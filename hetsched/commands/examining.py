"""Explaining, tuning and verifying the launches that a command has made."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hetsched.child import Child
from hetsched.commands.profile import Captured, Launches, Profile
from hetsched.errors import HetschedError
from hetsched.history.summary import device_label
from hetsched.kernel.counting import Subject, count_launch
from hetsched.kernel.info import Param
from hetsched.kernel.types import Scalar
from hetsched.memory.dtypes import dtype_of
from hetsched.opencl.values import LocalMemory
from hetsched.planner.analysis import analyse
from hetsched.planner.captures import read_arguments
from hetsched.planner.planner import Planner
from hetsched.planner.plans import local_size_of
from hetsched.predict.explanation import Explanation
from hetsched.runtime.explaining import explained, find_profile
from hetsched.runtime.kernel_tuning import described
from hetsched.runtime.runtime import Runtime
from hetsched.tuning.bench import ORIGINAL_SECONDS, Bench
from hetsched.tuning.orders import Buffer, Setup
from hetsched.tuning.space import Candidate
from hetsched.variants.forms import Shape

_WORTH_TUNING = 0.05
"""Of the kernels' time. Less is not worth a part of the budget."""
_LEAST_BUDGET = 4.0
"""Seconds for one kernel. With fewer, little more than its builds is tried."""


def explain(profile: Profile, launches: Launches, device: str | None, model: str) -> Explanation:
    """By default for the device on which it took most time, beside that measured time."""
    captured, usual = (
        profile.first_capture(launches),
        max(launches.devices, key=launches.devices.__getitem__),
    )
    launch, args = captured.launch, read_arguments(captured.path, captured.info)
    local = local_size_of(profile.folder, captured.info, launch)
    values, offset = tuple(map(described, args)), launch.offset if any(launch.offset) else ()
    counts = count_launch(
        Subject(captured.program, launch.kernel, launch.global_size, local, values, offset)
    )
    labels = {driver.id: device_label(driver.key) for driver in profile.folder.drivers}
    target = find_profile(device or labels[usual])
    result = explained(captured.program, launch.kernel, counts, target, model)
    return result if device else replace(result, measured_seconds=launches.seconds / launches.count)


class Tuned(NamedTuple):
    launches: Launches
    form: str = ""
    speedup: float = 1.0
    problem: str = ""
    """Why it could not be tuned."""

    @property
    def saved_seconds(self) -> float:
        return self.launches.seconds * (1 - 1 / self.speedup)


def tune(profile: Profile, budget: float) -> Iterator[Tuned]:
    """The costliest launches share the budget by their times. Winners get their plans at once."""
    wanted = [
        own for own in profile.launches if own.seconds >= _WORTH_TUNING * profile.kernel_seconds
    ]
    wanted = (wanted or profile.launches)[: max(int(budget / _LEAST_BUDGET), 1)]
    deadline = time.perf_counter() + budget
    with Runtime(",".join(device_label(driver.key) for driver in profile.folder.drivers)) as rt:
        for done, launches in enumerate(wanted):
            share = launches.seconds / (sum(own.seconds for own in wanted[done:]) or 1)
            seconds = max((deadline - time.perf_counter()) * share, min(_LEAST_BUDGET, budget))
            try:
                yield _tune(rt, profile, launches, seconds)
            except HetschedError as error:
                yield Tuned(launches, problem=str(error))


def _tune(rt: Runtime, profile: Profile, launches: Launches, budget: float) -> Tuned:
    captured = profile.first_capture(launches)
    launch, arrays = captured.launch, dict[int, Any]()
    given, args = read_arguments(captured.path, captured.info), []
    for arg, param in zip(given, captured.info.params, strict=True):
        value = _for_library(rt, arg, param)
        args.append(arrays.setdefault(id(arg), value) if isinstance(arg, Buffer) else value)
    kernel = rt.program(captured.program.source)[launch.kernel]
    result = kernel.tune(
        launch.global_size, launch.local_size or None, *args, budget_seconds=budget
    )
    program = analyse(profile.folder, launch.digest, captured.analysed.recipe, -1)
    plan = Planner(profile.folder).plan(program, launch, -1, str(captured.path))
    is_used = any(plan.whole) and result.best.variant
    return Tuned(launches, result.best.variant, result.speedup) if is_used else Tuned(launches)


def _for_library(rt: Runtime, arg: Any, param: Param) -> Any:
    if isinstance(arg, Buffer):
        values = arg.data.view(arg.dtype)
        shape = (*arg.layout.shape[::-1], -1) if arg.layout else ()
        return rt.image(values.reshape(shape), arg.layout.order) if shape else values
    if isinstance(arg, bytes):
        values = np.frombuffer(arg, dtype_of(param.type))
        is_one = isinstance(param.type, Scalar) or values.dtype.names
        return values[0] if is_one else values[: getattr(param.type, "count", None)]
    return LocalMemory(arg) if isinstance(arg, int) else arg


class Verdict(NamedTuple):
    kernel: str
    difference: str = ""
    problem: str = ""
    """Why it could not be checked."""


def verify(profile: Profile) -> Iterator[Verdict]:
    """Runs each captured launch again, as written, on the first device that may have it."""
    with Child() as child:
        for launches in profile.launches:
            for path in launches.captures:
                try:
                    yield _verify(profile, Captured(profile, path), child)
                except (HetschedError, OSError) as error:
                    yield Verdict(launches.name, problem=str(error))


def _verify(profile: Profile, captured: Captured, child: Child) -> Verdict:
    launch, info, folder = captured.launch, captured.info, profile.folder
    after = read_arguments(captured.path.with_suffix(".after"), info)
    outputs = {
        id(arg): arg.values(arg.data) for arg in after if isinstance(arg, Buffer) and arg.written
    }
    driver = next(d for i, d in enumerate(folder.drivers) if captured.analysed.allowed >> i & 1)
    args = read_arguments(captured.path, info)
    bench = Bench(
        Setup(
            device_label(driver.key), str(folder.host), args, list(outputs.values()), launch.offset
        ),
        child,
    )
    shape = Shape(launch.global_size, local_size_of(folder, info, launch))
    result = bench.measure(
        Candidate(captured.program, info.name, shape), ORIGINAL_SECONDS, timed=False
    )
    if result.status == "wrong":
        return Verdict(info.name, f"on {driver.id} alone, {result.note}")
    return Verdict(info.name, problem=result.note)
