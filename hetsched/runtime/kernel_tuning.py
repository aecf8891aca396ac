"""From `Kernel.tune`'s options to the space of a launch on each device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hetsched.errors import UsageError
from hetsched.execution.launches.launch import Launch
from hetsched.execution.launches.sizes import checked_global
from hetsched.history.store import Store
from hetsched.kernel.counting import Memory, Subject
from hetsched.profiling.analyst import KernelAnalysis
from hetsched.routines.tuning import LaunchTuner
from hetsched.runtime.tuned import Tuned, scalars_of
from hetsched.tuning.kernel_space import KINDS, KernelSpace, Request
from hetsched.tuning.orders import Buffer
from hetsched.variants.forms import Shape


def checked_request(
    name: str,
    params: Mapping[str, Sequence[object]] | None = None,
    constraints: str | Sequence[str] = (),
    shape: Callable[[dict[str, object]], Any] | None = None,
    search: str | Sequence[str] = KINDS,
    **unknown: object,
) -> Request:
    if unknown:
        raise UsageError(
            "Tuning takes budget_seconds=, device=, key=, params=, constraints=, shape= and "
            f"search=, not {next(iter(unknown))}=."
        )
    conditions, kinds = ([x] if isinstance(x, str) else list(x) for x in (constraints, search))
    if not all(isinstance(condition, str) for condition in conditions):
        raise UsageError("A constraint is text, such as 'T * W <= 256', so that it can be stored.")

    def checked_shape(setting: dict[str, object]) -> Shape:
        assert shape is not None
        global_size, local_size = shape(setting)
        sizes = (
            checked_global(name, size, least=1) if size is not None else ()
            for size in (global_size, local_size)
        )
        return Shape(*sizes)

    return Request(params or {}, conditions, checked_shape if shape else None, kinds)


def kernel_tuner(
    launch: Launch, analysis: KernelAnalysis, tuned: Tuned, request: Request, store: Store
) -> LaunchTuner:
    request = replace(request, scalars=scalars_of(launch))
    request.settings()

    def space_on(id: str, args: Sequence[Any]) -> KernelSpace:
        shape = Shape(launch.grid.global_size, launch.grid.local_sizes[id] or ())
        others = {
            name: c for name, other in tuned.alternatives.items() if (c := other.candidate(shape))
        }
        space = KernelSpace(
            Subject(analysis.program, launch.name, *shape, tuple(map(described, args))),
            replace(request, alternatives=others),
            launch.context.devices[id].device,
            analysis.analyst.profile(id),
        )
        if len(space.forms) < 2:
            space.refusals.append(
                f"There is nothing to search on {id}: no variant of {launch.name} divides this "
                "launch and fits the device."
            )
            if request.params:
                raise UsageError(space.refusals[-1])
        return space

    return LaunchTuner(
        launch,
        space_on,
        tuned,
        store,
        tuple(request.constraints),
        partial(tuned.checks.passed, launch),
    )


def described(arg: Any) -> bytes | Memory | None:
    if isinstance(arg, Buffer):
        return Memory(arg.data.nbytes, arg.data, arg.layout.shape if arg.layout else ())
    return Memory(arg) if isinstance(arg, int) else arg if isinstance(arg, bytes) else None
