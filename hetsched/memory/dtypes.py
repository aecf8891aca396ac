"""Whether a NumPy dtype has the layout of an OpenCL type."""

import functools

import numpy as np

from hetsched.kernel.types import ArrayOf, Scalar, Struct, Type, Vector

_Leaves = set[tuple[int, str, int]]
"""The scalars within a type: offset, NumPy kind and size of each."""


def scalar_dtype(type: Scalar) -> np.dtype:
    return np.dtype(f"{type.kind}{type.size}")


def dtype_of(type: Type) -> np.dtype:
    """With its layout. Vectors and arrays have their element's, and what has no parts is bytes."""
    match type:
        case Scalar():
            return scalar_dtype(type)
        case Vector(element) | ArrayOf(element):
            return dtype_of(element)
        case Struct(union=False) if type.fields:
            parts = [(f, dtype_of(f.type)) for f in type.fields]
            formats = [(part, f.type.size // part.itemsize) for f, part in parts]
            names, offsets = [f.name for f in type.fields], [f.offset for f in type.fields]
            layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": type.size}
            return np.dtype(layout)  # type: ignore[call-overload, no-any-return]
    return np.dtype(np.uint8)


def describe(type: Type) -> str:
    """What to pass for `type`, in NumPy's terms."""
    if isinstance(type, Scalar):
        return str(scalar_dtype(type))
    if isinstance(type, Vector):
        width = type.size // type.element.size
        return f"{scalar_dtype(type.element)} in groups of {width}, or cltypes.{type}"
    if isinstance(type, Struct):
        fields = ", ".join(f"{f.type} {f.name} at byte {f.offset}" for f in type.fields)
        return f"a structured dtype of {type.size} bytes with {fields} (try align=True)"
    return describe(type.element) if isinstance(type, ArrayOf) else "any dtype"


@functools.lru_cache(maxsize=1024)
def fits(dtype: np.dtype, type: Type) -> bool:
    """Whether an array of `dtype` can be read as an array of `type`."""
    if dtype.hasobject or dtype.kind in "UMmT":
        return False
    while isinstance(type, ArrayOf):
        type = type.element
    if not isinstance(type, Scalar | Vector | Struct):
        return True
    if isinstance(type, Scalar):
        return dtype.names is None and _same(dtype.kind, dtype.itemsize, type.kind, type.size)
    wanted = _leaves(type, 0)
    if dtype.names is None and dtype.kind != "c":
        # A plain array does for a vector, or a struct of one scalar type.
        uniform = all(_same(dtype.kind, dtype.itemsize, kind, size) for _, kind, size in wanted)
        return uniform and (isinstance(type, Vector) or len(wanted) * dtype.itemsize == type.size)
    if dtype.itemsize != type.size:
        return False
    if isinstance(type, Struct) and dtype.fields:
        offsets = {field.name: field.offset for field in type.fields}
        if any(dtype.fields[name][1] != offsets[name] for name in offsets.keys() & dtype.fields):
            return False
    given = {offset: (kind, size) for offset, kind, size in _dtype_leaves(dtype, 0)}
    matched = [at in given and _same(*given[at], kind, size) for at, kind, size in wanted]
    return any(matched) if isinstance(type, Struct) and type.union else all(matched)


def _same(kind: str, size: int, wanted_kind: str, wanted_size: int) -> bool:
    if size == wanted_size == 1:
        # `char` is also C's byte; only a signed array for `uchar` would be misread.
        return kind in "buS" or (kind == "i" and wanted_kind != "u")
    return (kind, size) == (wanted_kind, wanted_size)


def _leaves(type: Type, at: int) -> _Leaves:
    match type:
        case Scalar():
            return {(at, type.kind, type.size)}
        case Vector(element, count) | ArrayOf(element, count):
            return set().union(*(_leaves(element, at + i * element.size) for i in range(count)))
        case Struct():
            return set().union(*(_leaves(field.type, at + field.offset) for field in type.fields))
    return set()


def _dtype_leaves(dtype: np.dtype, at: int) -> _Leaves:
    if dtype.fields:
        return set().union(*(_dtype_leaves(f[0], at + f[1]) for f in dtype.fields.values()))
    if dtype.subdtype:
        step = dtype.base.itemsize
        return set().union(
            *(_dtype_leaves(dtype.base, at + i) for i in range(0, dtype.itemsize, step))
        )
    parts = {"c": 2, "S": dtype.itemsize}.get(dtype.kind, 1)
    size = dtype.itemsize // parts
    return {(at + i * size, "f" if dtype.kind == "c" else dtype.kind, size) for i in range(parts)}
