"""The few uses of PyOpenCL's internals, in one place.

Its public `Program.build` and `Kernel.__call__` go through disk caches whose locks have
blocked whole clusters, and warn about any compiler output. Its public `set_arg` takes
about 20 us per scalar, because it finds the argument's kind by catching C++ exceptions.
"""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import pyopencl as cl

_internals: Any = cl._cl

set_arg_bytes = cast("Callable[[cl.Kernel, int, bytes], None]", _internals.Kernel._set_arg_buf)
event_status = cast("Callable[[cl.Event, int], int]", _internals.Event.get_info)
_REJECTED = (cl.status_code.BUILD_PROGRAM_FAILURE, cl.status_code.INVALID_BUILD_OPTIONS)
_SHORTAGES = (
    *(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_RESOURCES),
    *(cl.status_code.OUT_OF_HOST_MEMORY, cl.status_code.DEVICE_NOT_AVAILABLE),
    cl.status_code.INVALID_DEVICE,  # NVIDIA's, for a card in exclusive mode
)
_loader = ctypes.CDLL(_internals.__file__)
"""Symbols are also looked up in what it links to, which is the loader that PyOpenCL uses."""


def device_info(device: cl.Device, name: int, size: int) -> bytes | None:
    """A property that PyOpenCL has no name for; None if the driver does not give it."""
    value = ctypes.create_string_buffer(size)
    handle, room = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(size)
    return None if _loader.clGetDeviceInfo(handle, name, room, value, None) else value.raw


def status_of(error: Exception) -> int | None:
    """None for an error that PyOpenCL or a compiler raised by itself."""
    from_driver = isinstance(error, cl.Error) and error.args and not isinstance(error.args[0], str)
    return getattr(error, "code", None) if from_driver else None


def status_name(status: int) -> str:
    return str(_internals.status_code.to_string(status, "status %d"))


def may_pass(error: Exception) -> bool:
    """Whether this is how drivers say that a device is full, or is another's for now."""
    return status_of(error) in _SHORTAGES


def build_program(context: cl.Context, code: str | bytes, options: bytes) -> Any:
    """Build source text, or a binary given as bytes. A failure's message is the log."""
    device = context.devices[0]
    if isinstance(code, str):
        program = _internals._Program(context, code)
    else:
        program = _internals._Program(context, [device], [code])
    try:
        program._build(options, [device])
    except cl.Error as error:
        if error.code not in _REJECTED:
            raise
        log = program.get_build_info(device, cl.program_build_info.LOG)
        raise CompileFailure(log.strip() or str(error)) from None
    return program


class CompileFailure(Exception):
    """The compiler rejected the source."""
