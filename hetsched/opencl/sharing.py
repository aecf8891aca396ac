"""Which host memory a device works on directly, and which images it has."""

import contextlib
from typing import Any

import msgspec
import numpy as np
import pyopencl as cl

from hetsched.opencl.alignment import HOST_ALIGNMENT, aligned_bytes
from hetsched.opencl.raw import CompileFailure, build_program

_IMAGE_TYPES = range(0x10F1, 0x10F7)
"""From CL_MEM_OBJECT_IMAGE2D to CL_MEM_OBJECT_IMAGE1D_BUFFER."""
_ITEMS = 67
"""An awkward length, as a program's may be."""
_IMAGE_SOURCE = """kernel void next(read_only image2d_t from, write_only image2d_t to) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imageui(to, at, read_imageui(from, at) + 1);
}"""


class Sharing(msgspec.Struct, frozen=True):
    alignment: int = 0
    """The least that a buffer's host memory needs to be used directly; 0 if none is."""
    has_images: bool = False
    """Two-dimensional images in aligned host memory are used directly too."""
    image_formats: tuple[int, ...] = ()
    """For each: the flags of its accesses, its type, its order, its channels' type, its size."""


def sharing_of(context: cl.Context, queue: cl.CommandQueue, add_one: cl.Kernel | None) -> Sharing:
    """`add_one` adds 1 to each int of a buffer. It is None for a device with its own memory."""
    formats = _image_formats(context) if context.devices[0].image_support else ()
    if add_one is None:
        return Sharing(image_formats=formats)
    alignment = HOST_ALIGNMENT
    while alignment > 4 and _shares_buffer(context, queue, add_one, alignment // 2):
        alignment //= 2
    return Sharing(alignment, bool(formats) and _shares_images(context, queue), formats)


def _shares_buffer(
    context: cl.Context, queue: cl.CommandQueue, add_one: cl.Kernel, alignment: int
) -> bool:
    host = aligned_bytes(alignment + 4 * _ITEMS)[alignment:].view(np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    add_one.set_arg(0, buffer)
    return _follows(queue, add_one, (_ITEMS,), host, host)


def _shares_images(context: cl.Context, queue: cl.CommandQueue) -> bool:
    format: Any = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT8)
    hosts, shape = [aligned_bytes(4 * _ITEMS * 3) for _ in range(2)], (_ITEMS, 3)
    flags = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.READ_WRITE
    with contextlib.suppress(cl.Error, CompileFailure):
        kernel = cl.Kernel(build_program(context, _IMAGE_SOURCE, b""), "next")
        images = [cl.create_image(context, flags, format, shape, (4 * _ITEMS,), h) for h in hosts]
        for position, image in enumerate(images):
            kernel.set_arg(position, image)
        return _follows(queue, kernel, shape, *hosts)
    return False


def _follows(
    queue: cl.CommandQueue, kernel: cl.Kernel, size: tuple[int, ...], read: Any, written: Any
) -> bool:
    """Whether the kernel sees each change of host memory, and the host sees the kernel's."""
    for value in (1, 10):
        read[:] = value
        cl.enqueue_nd_range_kernel(queue, kernel, size, None).wait()
        if not (written == value + 1).all():
            return False
    return True


def _image_formats(context: Any) -> tuple[int, ...]:
    accesses: dict[tuple[int, int, int], int] = {}
    sizes: dict[tuple[int, int], int] = {}
    for access in (cl.mem_flags.READ_WRITE, cl.mem_flags.WRITE_ONLY, cl.mem_flags.READ_ONLY):
        for type in _IMAGE_TYPES:
            for format in cl.get_supported_image_formats(context, access, type):  # type: ignore[arg-type]
                key = type, format.channel_order, format.channel_data_type
                accesses[key] = accesses.get(key, 0) | access
                if key[1:] not in sizes:
                    with contextlib.suppress(cl.Error):
                        sizes[key[1:]] = cl.create_image(
                            context, access, format, (2, 2)
                        ).element_size
    rows = ((access, *key, sizes[key[1:]]) for key, access in accesses.items() if key[1:] in sizes)
    return tuple(int(number) for row in rows for number in row)
