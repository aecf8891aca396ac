"""Reading an array as an image."""

import numpy as np

from hetsched.errors import ArgumentError
from hetsched.kernel.info import Param
from hetsched.kernel.types import Image
from hetsched.opencl.values import ImageLayout

CHANNEL_ORDERS = {"R": 1, "A": 1, "INTENSITY": 1, "LUMINANCE": 1, "RG": 2, "RA": 2}
CHANNEL_ORDERS |= {"RGBA": 4, "BGRA": 4, "ARGB": 4}
_DEFAULT_ORDER = {1: "R", 2: "RG", 4: "RGBA"}
_DIMENSIONS = {"image1d_t": 1, "image2d_t": 2, "image3d_t": 3}
_CHANNEL_TYPES = {
    "f": {"f4": "FLOAT", "f2": "HALF_FLOAT"}
    | {"u1": "UNORM_INT8", "u2": "UNORM_INT16", "i1": "SNORM_INT8", "i2": "SNORM_INT16"},
    "i": {"i1": "SIGNED_INT8", "i2": "SIGNED_INT16", "i4": "SIGNED_INT32"},
    "ui": {"u1": "UNSIGNED_INT8", "u2": "UNSIGNED_INT16", "u4": "UNSIGNED_INT32"},
}
"""By the suffix of the kernel's `read_image` or `write_image`, then by dtype."""


def layout_for(
    shape: tuple[int, ...], dtype: np.dtype, order: str | None, param: Param, where: str
) -> ImageLayout:
    """The image format under which the kernel's own calls read this array correctly."""
    assert isinstance(param.type, Image)
    dimensions = _DIMENSIONS.get(param.type.name)
    if dimensions is None:
        raise ArgumentError(f"{where}: only image1d_t, image2d_t and image3d_t can be passed.")
    if dtype == np.complex64:
        shape, dtype = (*shape, 2), np.dtype(np.float32)
    channels = shape[-1] if len(shape) == dimensions + 1 else 1
    if len(shape) - dimensions not in (0, 1) or channels not in _DEFAULT_ORDER or 0 in shape:
        axes = ", ".join(["depth", "height", "width"][-dimensions:])
        raise ArgumentError(
            f"{where} needs a non-empty array of shape ({axes}) or ({axes}, channels) with 1, 2 "
            f"or 4 channels, not {shape}. Pad RGB to four channels."
        )
    if order is not None and CHANNEL_ORDERS[order] != channels:
        raise ArgumentError(f"{where}: the order {order} does not fit {channels} channel(s).")
    code = f"{dtype.kind}{dtype.itemsize}"
    calls = sorted({"f" if call == "h" else call for call in param.pixel_calls})
    own = {"f": "f", "i": "i"}.get(dtype.kind, "ui")
    # A kernel may use several calls and pick one by the image's type.
    call = own if own in calls or not calls else calls[0]
    if code not in _CHANNEL_TYPES[call]:
        known = ", ".join(np.dtype(code).name for code in _CHANNEL_TYPES[call])
        raise ArgumentError(
            f"{where} is accessed with image{call} calls, which take {known}, not {dtype}."
        )
    extent = shape[:dimensions][::-1]
    return ImageLayout(extent, order or _DEFAULT_ORDER[channels], _CHANNEL_TYPES[call][code])
