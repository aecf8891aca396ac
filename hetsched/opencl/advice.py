"""Advice for things that work in PyOpenCL and are done otherwise here."""

_ATTRIBUTES = {
    "wait": "Use result().",
    "profile": "Use kernel_seconds.",
    "build": "Pass the options to Runtime.program; builds happen by themselves.",
    "data": "Pass the array itself.",
    "set_args": "Pass the arguments to each launch.",
    "set_arg": "Pass the arguments to each launch.",
    "set_scalar_arg_dtypes": "Scalars are converted by the kernel's signature.",
}
_OBJECTS = {
    "CommandQueue": "Leave out the queue.",
    "Context": "Leave out the context.",
    "Buffer": "A buffer belongs to one device; use Runtime.array.",
    "Image": "A PyOpenCL image belongs to one device; use Runtime.image.",
}


def instead_of(attribute: str) -> str:
    return _ATTRIBUTES.get(attribute, "")


def missing_attribute(owner: str, name: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}. {instead_of(name)}".strip())


def advice(value: object) -> str:
    """What to do about an object that was passed where none fits; else empty."""
    kind = type(value)
    if kind.__name__ == "StridedSlice":
        return "A kernel takes only a contiguous slice. Pass the array, an offset and a stride."
    return _OBJECTS.get(kind.__name__, "") if kind.__module__.startswith("pyopencl") else ""
