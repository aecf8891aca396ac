"""Arguments for a launch on the command line, where arrays may be left to be made up."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetsched.errors import ArgumentError
from hetsched.execution.launches.sizes import checked_global, checked_local
from hetsched.kernel.counting import Subject, count_launch
from hetsched.kernel.counts import Access, Counts
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.kernel.types import Pointer, Scalar, Vector
from hetsched.memory.dtypes import scalar_dtype
from hetsched.opencl.values import LocalMemory
from hetsched.runtime.explaining import bind_by_name

MAX_BYTES = 2 << 30


def sample_arguments(
    program: ProgramInfo,
    info: KernelInfo,
    global_size: Any,
    local_size: Any,
    given: Mapping[str, Any],
) -> list[Any]:
    """An array is given, or its number of elements is, or that is worked out. It is then random."""
    sizes = checked_global(info.name, global_size, least=1)
    local = checked_local(info.name, local_size, sizes) or ()
    lengths = {
        p.name: given[p.name]
        for p in info.params
        if p.is_memory and isinstance(given.get(p.name), int)
    }
    known = {name: value for name, value in given.items() if name not in lengths}
    counts = count_launch(Subject(program, info.name, sizes, local, bind_by_name(info, known)))
    rng, args = np.random.default_rng(0), []
    for param in info.params:
        pointer = param.type if isinstance(param.type, Pointer) else None
        if param.name in known:
            value = known[param.name]
            args.append(
                LocalMemory(value)
                if pointer and not param.is_memory
                else np.array(value)
                if param.is_memory
                else value
            )
            continue
        element = getattr(pointer and pointer.target, "element", pointer and pointer.target)
        if pointer is None or not param.is_memory or not isinstance(element, Scalar):
            raise ArgumentError(
                f"{info.name} needs a value for '{param.type} {param.name}'. Give it with --arg."
            )
        if counts.data_dependent and param.read and element.kind != "f":
            raise ArgumentError(
                f"The contents of '{param.name}' may steer {info.name}. Give them with --arg "
                f"{param.name}=FILE.npy."
            )
        reach = max((_reach(a, counts) for a in counts.far if a.array == param.name), default=1)
        count = lengths.get(param.name) or math.ceil(
            min(reach, 2 * MAX_BYTES) / pointer.target.size
        )
        if not 0 < count * pointer.target.size <= MAX_BYTES:
            raise ArgumentError(
                f"'{param.name}' would take over {MAX_BYTES >> 30} GiB, or its size cannot be "
                f"worked out. Give its elements with --arg {param.name}=N."
            )
        count *= pointer.target.size // element.size if isinstance(pointer.target, Vector) else 1
        args.append(random_array(param.name, (count,), scalar_dtype(element), rng))
    return args


def random_array(
    name: str, shape: Sequence[int], dtype: np.dtype, rng: np.random.Generator
) -> np.ndarray:
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise ArgumentError(
            f"'{name}' cannot be made up with the shape {tuple(shape)}: sizes are positive, and "
            f"the limit is {MAX_BYTES >> 30} GiB. Give it with --arg {name}=FILE.npy."
        )
    if dtype.kind != "f":
        return rng.integers(1, 100, shape, np.uint8).astype(dtype)
    return (rng.random(shape, np.float32) + np.float32(0.5)).astype(dtype, copy=False)


def _reach(access: Access, counts: Counts) -> float:
    """Bytes up to the last that it may touch."""
    walks = [
        *zip(access.item_strides, counts.local_size, strict=False),
        *zip(access.group_strides, counts.grid, strict=False),
    ]
    steps = sum(max(stride or 0, 0) * (count - 1) for stride, count in [*walks, *access.loops])
    return max(
        access.offset + steps + access.width, 2 * access.span if access.span < math.inf else 0
    )
