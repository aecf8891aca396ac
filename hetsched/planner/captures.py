"""A launch with its data, as native/platform/queue/snapshots.c writes it."""

import itertools
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hetsched.errors import VariantError
from hetsched.kernel.info import KernelInfo, Param
from hetsched.kernel.types import Pointer, Vector
from hetsched.memory.dtypes import dtype_of
from hetsched.opencl.values import Sampler, named_layout
from hetsched.planner.messages import Shape
from hetsched.routines.copies import POISON
from hetsched.tuning.orders import Buffer, Real

_IMAGE_DIMENSIONS = {0x10F4: 1, 0x10F1: 2, 0x10F2: 3}
"""By CL_MEM_OBJECT_IMAGE1D, 2D and 3D."""
_PIXELS = {"FLOAT": "f4", "HALF_FLOAT": "f2"} | {
    f"{name}_INT{8 * size}": f"{kind}{size}"
    for name, kind in {"UNORM": "u", "SNORM": "i", "UNSIGNED": "u", "SIGNED": "i"}.items()
    for size in (1, 2, 4)
}


class _Argument(msgspec.Struct):
    size: int
    address: int = 0
    image: tuple[int, ...] = ()
    """Its type, order, channels' type, three extents, and the bytes of a pixel, a row, a slice."""
    sampler: tuple[int, ...] = ()
    value: str | None = None


class Capture(Shape):
    arguments: list[_Argument]
    digest: str
    recipe: str


def read_header(path: Path) -> Capture:
    with path.open("rb") as file:
        return msgspec.json.decode(file.readline(), type=Capture)


def read_arguments(path: Path, info: KernelInfo, poisoned: bool = False) -> list[Any]:
    """As the tuner takes them. If `poisoned`, an output that is never read has a pattern, or doing
    nothing could pass for right.
    """
    with path.open("rb") as file:
        arguments = msgspec.json.decode(file.readline(), type=Capture).arguments
        contents = [np.fromfile(file, np.uint8, a.size) if a.address else None for a in arguments]
    spans = sorted({(a.address, a.address + a.size) for a in arguments if a.address})
    if any(end > start for (_, end), (start, _) in itertools.pairwise(spans)):
        raise VariantError(f"Some of the buffers of {info.name} overlap.")
    buffers: dict[int, Buffer] = {}
    for argument, param, data in zip(arguments, info.params, contents, strict=True):
        if data is not None and argument.address not in buffers:
            aliases = [
                p
                for a, p in zip(arguments, info.params, strict=True)
                if a.address == argument.address
            ]
            buffer = _buffer(argument, param, data)._replace(
                written=any(p.written for p in aliases), read=any(p.read for p in aliases)
            )
            if poisoned and not buffer.read:
                buffer.data[:] = POISON
            buffers[argument.address] = buffer
    return [
        buffers.get(a.address) or _plain(a, p) for a, p in zip(arguments, info.params, strict=True)
    ]


def _buffer(argument: _Argument, param: Param, data: np.ndarray) -> Buffer:
    if isinstance(param.type, Pointer):
        target = param.type.target
        dtype = dtype_of(target) if not len(data) % (target.size or 1) else np.dtype(np.uint8)
        padded = isinstance(target, Vector) and target.count == 3 and dtype.itemsize > 1
        return Buffer(param.name, data, dtype, False, None, padded)
    type, order, channels, width, height, depth, pixel, row, plane = argument.image
    if type not in _IMAGE_DIMENSIONS:
        raise VariantError(
            f"The image '{param.name}' is an array or a buffer, which is not copied."
        )
    layout = named_layout((width, height, depth)[: _IMAGE_DIMENSIONS[type]], order, channels)
    rows: np.ndarray = np.ndarray(
        (depth, height, width * pixel), np.uint8, data, strides=(plane, row, 1)
    )
    return Buffer(
        param.name, rows.flatten(), np.dtype(_PIXELS.get(layout.type, "u1")), False, layout
    )


def _plain(argument: _Argument, param: Param) -> Any:
    if argument.sampler:
        return Sampler(bool(argument.sampler[0]), *argument.sampler[1:])
    if param.is_memory:
        return None
    if argument.value is None:
        return argument.size
    value = argument.value.encode("latin-1")
    return Real(value) if getattr(param.type, "kind", "") == "f" else value
