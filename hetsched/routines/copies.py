"""A launch's arguments, copied for the tuner's child process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetsched.execution.launches.bound import EMPTY
from hetsched.execution.launches.launch import Launch
from hetsched.kernel.types import Pointer, Vector
from hetsched.memory.dtypes import scalar_dtype
from hetsched.memory.operands import Borrowed, Operand, aligned_copy, as_bytes
from hetsched.opencl.values import LocalMemory
from hetsched.tuning.orders import Buffer, Real

POISON = 0x5B


def copies_of(launch: Launch, contents: Callable[[int, Operand], np.ndarray]) -> list[Any]:
    """An output that is never read is filled with a pattern, or doing nothing could pass."""
    operands, buffers, args = dict(launch.bound.operands), {}, []
    params: Sequence[Any] = launch.info.params
    for i, (param, value) in enumerate(zip(params, launch.bound.values, strict=True)):
        if (use := operands.get(i)) is None:
            value = Real(value) if getattr(param.type, "kind", "") == "f" else value
            args.append(
                value.size if isinstance(value, LocalMemory) else None if value is EMPTY else value
            )
            continue
        key = use if isinstance(use, Borrowed) else (use.region, use.layout)
        if key not in buffers:
            array = launch.bound.array(i, use)
            aliases = [
                params[j]
                for j, other in operands.items()
                if launch.bound.array(j, other) is array or other is use
            ]
            data = as_bytes(aligned_copy(contents(i, use)))
            if not (is_read := any(alias.read for alias in aliases)):
                data[:] = POISON
            target = param.type.target if isinstance(param.type, Pointer) else None
            padded = isinstance(target, Vector) and target.count == 3
            dtype = (
                scalar_dtype(target.element)
                if isinstance(target, Vector)
                else array.dtype.newbyteorder("=")
            )
            buffers[key] = Buffer(
                param.name,
                data,
                dtype,
                any(alias.written for alias in aliases),
                use.layout,
                padded,
                is_read,
            )
        args.append(buffers[key])
    return args
