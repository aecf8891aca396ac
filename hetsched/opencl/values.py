"""Descriptions of images and samplers that belong to no context, and PyOpenCL's own types."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import pyopencl as cl

from hetsched.errors import ArgumentError

LocalMemory = cl.LocalMemory
Memory = cl.MemoryObjectHolder

_ADDRESSING = ("none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat")
_FILTERS = ("nearest", "linear")


class ImageLayout(NamedTuple):
    shape: tuple[int, ...]
    """Width first, as OpenCL has it."""
    order: str
    """A name in `pyopencl.channel_order`."""
    type: str
    """A name in `pyopencl.channel_type`."""


def named_layout(shape: tuple[int, ...], order: int, type: int) -> ImageLayout:
    """From OpenCL's constants."""
    orders, types = cast("tuple[Any, Any]", (cl.channel_order, cl.channel_type))
    return ImageLayout(shape, orders.to_string(order), types.to_string(type))


@dataclass(frozen=True, slots=True)
class Sampler:
    """A `sampler_t` argument: `pyopencl.Sampler` without the context.

    The modes are names, such as `"repeat"` and `"linear"`, or PyOpenCL's constants.
    """

    normalized_coords: bool = False
    addressing_mode: str | int = "clamp_to_edge"
    filter_mode: str | int = "nearest"

    def __post_init__(self) -> None:
        if self.normalized_coords not in (False, True):
            raise ArgumentError("A Sampler's first argument is True or False. It takes no context.")
        sampler_modes(self)


def sampler_modes(sampler: Sampler) -> tuple[Any, Any]:
    """The addressing and filter modes as PyOpenCL's constants."""
    return (
        _constant(sampler.addressing_mode, cl.addressing_mode, _ADDRESSING),
        _constant(sampler.filter_mode, cl.filter_mode, _FILTERS),
    )


def _constant(mode: str | int, constants: type, names: tuple[str, ...]) -> Any:
    for name in names:
        if mode in (name, value := getattr(constants, name.upper())):
            return value
    raise ArgumentError(f"{mode!r} is not a sampler's {constants.__name__}: use one of {names}.")


def as_sampler(value: object) -> Sampler | None:
    if isinstance(value, cl.Sampler):
        return Sampler(bool(value.normalized_coords), value.addressing_mode, value.filter_mode)
    return value if isinstance(value, Sampler) else None


def is_pyopencl_array(value: object) -> bool:
    # The module may be absent, or half imported by another thread.
    return isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


def context_of(value: Any) -> cl.Context | None:
    """The context that a PyOpenCL object belongs to; None for any other value."""
    bound = (cl.MemoryObjectHolder, cl.CommandQueue, cl.Program, cl.Kernel, cl.Sampler)
    if isinstance(value, bound) or is_pyopencl_array(value):
        with contextlib.suppress(cl.Error):  # on Intel's runtime its context may have died
            return cast("cl.Context", value.context)
    return None


def is_queue(value: Any) -> bool:
    return isinstance(value, cl.CommandQueue)


def buffer_of(value: Any) -> cl.Buffer | None:
    """The buffer that a PyOpenCL array or buffer keeps its data in."""
    data = value.base_data if is_pyopencl_array(value) else value
    if isinstance(data, cl.MemoryObjectHolder) and data.type == cl.mem_object_type.BUFFER:
        return cast("cl.Buffer", data)
    return None


def extent_of(array: Any) -> tuple[int, int, int]:
    """Of a contiguous PyOpenCL array: the allocation that it lies in, and its bytes there."""
    data, start = array.base_data, array.offset
    if not isinstance(data, cl.MemoryObjectHolder):  # shared virtual memory, or none at all
        start += getattr(data, "svm_ptr", 0)
        return 0, start, start + array.nbytes
    ask: Any = data.get_info
    if (parent := ask(cl.mem_info.ASSOCIATED_MEMOBJECT)) is not None:
        data, start = parent, start + ask(cl.mem_info.OFFSET)
    return data.int_ptr, start, start + array.nbytes


@functools.cache
def only_device() -> tuple[cl.Context, cl.CommandQueue]:
    """For a process that is confined to one. On Intel's runtime a queue lets its context die."""
    return (context := cl.create_some_context(interactive=False)), cl.CommandQueue(context)
