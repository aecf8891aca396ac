"""A call to one of a toolkit's functions, in the IR."""

from hetsched.kernel import ir
from hetsched.kernel.cuda.builtins import LOADS, OPENCL_NAMES, STORES, TEXTURES, VECTOR
from hetsched.kernel.loops import uncast
from hetsched.kernel.types import INT, ArrayOf, Pointer, Scalar, Type

_TEXTURE_PITCH = 4096
"""The host sets a texture's width. This one only makes its rows lie far apart."""
_BOTH_FENCES = ir.Const(Scalar("uint", "u", 4), 3)
_BYTE = Scalar("uchar", "u", 1)
_WIDEST_COPY = 64
"""Bytes of a `memcpy` that compilers turn into plain loads and stores."""
_NOT_PRICED = {
    "__hetsched_tensor_core": "a tensor-core product",
    "__hetsched_wait_for_the_grid": "a wait for the whole grid",
}


def intrinsic(name: str, type: Type, args: list[ir.Expr], line: int) -> ir.Expr:
    if name in _NOT_PRICED:
        return ir.Unknown(type, _NOT_PRICED[name], (), line)
    if name in LOADS:
        return ir.Deref(type, args[0], line)
    if name in STORES and isinstance(args[0].type, Pointer):
        return _store(ir.Deref(args[0].type.target, args[0], line), args[1])
    if name.startswith("make_") and VECTOR.fullmatch(name[5:]):
        return ir.Compose(type, tuple(args))
    if name in TEXTURES:
        return _texel(type, args[0], args[1 : -1 if name.endswith("Lod") else None], line)
    if name.startswith("surf"):
        *value, surface, x = args[: 2 + (writes := name.endswith("write"))]
        element = value[0].type if writes else type
        column = ir.Binary(INT, "/", x, ir.Const(INT, element.size))
        place = _texel(element, surface, [column, *args[2 + writes : -1]], line)
        return _store(place, value[0]) if writes else place
    if (op := name.removeprefix("operator")) != name:
        if op.endswith("="):
            return ir.Assign(type, op[0], args[0], args[1])
        return ir.Binary(type, op, args[0], args[1]) if args[1:] else ir.Unary(type, op, args[0])
    count = getattr(uncast(args[2]), "value", 0) if name == "memcpy" else 0
    if 0 < count <= _WIDEST_COPY:
        piece = ArrayOf(_BYTE, count)
        to, source = (ir.Cast(Pointer(piece, "generic"), arg) for arg in args[:2])
        return _store(ir.Deref(piece, to, line), ir.Deref(piece, source, line))
    spelled = f"{name}({', '.join(f'{{{i}}}' for i in range(len(args)))})"
    opencl = OPENCL_NAMES.get(name, name)
    if name in ("min", "max", "abs"):
        opencl = f"f{name}" if getattr(type, "kind", "") == "f" else name
    fences = [_BOTH_FENCES] * (opencl in ("barrier", "mem_fence"))
    return ir.Call(type, opencl, (*args, *fences), line, spelled=spelled)


def _store(place: ir.Expr, value: ir.Expr) -> ir.Expr:
    return ir.Assign(place.type, "", place, value)


def _texel(type: Type, texture: ir.Expr, at: list[ir.Expr], line: int) -> ir.Expr:
    index, *inner = (ir.Cast(INT, coordinate) for coordinate in reversed(at))
    for coordinate in inner:
        row = ir.Binary(INT, "*", index, ir.Const(INT, _TEXTURE_PITCH))
        index = ir.Cast(INT, ir.Binary(INT, "+", row, coordinate))
    pointer = Pointer(type, "generic")
    start = (ir.AddressOf if isinstance(texture.type, ArrayOf) else ir.Cast)(pointer, texture)
    return ir.Deref(type, ir.Binary(pointer, "+", start, index), line)
