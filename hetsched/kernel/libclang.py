"""Parsing with libclang, and the parts of it that its Python bindings leave out."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clang import cindex

from hetsched.errors import BuildError
from hetsched.kernel import types

_HEADER = Path(cindex.__file__).parent / "native/resource/include/opencl-c-base.h"
_FLAGS = [
    *("-x", "cl", "-target", "spir64", "-cl-no-stdinc", "-ferror-limit=20"),
    *("-Xclang", "-fdeclare-opencl-builtins", "-include", str(_HEADER)),
    # Drivers built on older compilers accept these.
    "-Wno-error=incompatible-pointer-types",
    "-Wno-error=int-conversion",
    "-Wno-error=implicit-int",
]
_CUDA_FLAGS = [
    *("-x", "cuda", "--cuda-device-only", "-nocudainc", "-nocudalib", "-nostdinc", "-std=c++17"),
    *("-ferror-limit=0", "-w", "-Wno-register", "-Wno-c++11-narrowing"),
    "--cuda-gpu-arch=sm_80",
]
FILE = "program.cl"
_PRELUDE = str(_HEADER.with_name("hetsched-prelude.h"))
_SPACES: dict[int, types.Space] = {1: "global", 2: "local", 3: "constant", 5: "generic"}
_SCALARS = {
    "BOOL": types.Scalar("bool", "b", 1),
    "CHAR_S": types.Scalar("char", "i", 1),
    "CHAR_U": types.Scalar("uchar", "u", 1),
    "SCHAR": types.Scalar("char", "i", 1),
    "UCHAR": types.Scalar("uchar", "u", 1),
    "SHORT": types.Scalar("short", "i", 2),
    "USHORT": types.Scalar("ushort", "u", 2),
    "INT": types.INT,
    "UINT": types.Scalar("uint", "u", 4),
    "LONG": types.Scalar("long", "i", 8),
    "ULONG": types.Scalar("ulong", "u", 8),
    "LONGLONG": types.Scalar("long", "i", 8),
    "ULONGLONG": types.Scalar("ulong", "u", 8),
    "HALF": types.Scalar("half", "f", 2),
    "FLOAT16": types.Scalar("half", "f", 2),
    "FLOAT": types.Scalar("float", "f", 4),
    "DOUBLE": types.DOUBLE,
}
_EVAL_INT, _EVAL_FLOAT = 1, 2
_NULL_CURSOR = 70

# The bindings ask this before every call, by a call of their own. That doubles a tree's time.
cindex.Cursor.is_null = lambda cursor: cursor._kind_id == _NULL_CURSOR


def parse(text: str, options: Sequence[str], halves: bool) -> Any:
    """Return the translation unit. Cursors are valid only while it is alive.

    `halves` enables `cl_khr_fp16`, whose pragma often stands in a branch for some devices only.
    """
    standard = next((w for w in options if w.startswith("-cl-std=")), "-cl-std=CL1.2")
    kept = [w for w in options if w == "-cl-single-precision-constant"]
    prelude = (_PRELUDE, "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n" * halves)
    flags = [*_FLAGS, standard, *kept, "-include", _PRELUDE]
    try:
        return cindex.Index.create().parse(FILE, flags, [(FILE, text), prelude])
    except cindex.TranslationUnitLoadError:
        raise BuildError(
            f"Cannot read the source with {standard}. Use CL1.2, CL2.0 or CL3.0."
        ) from None


def parse_cuda(text: str, prelude: str) -> Any:
    """The device's side of it, with `prelude` in place of a toolkit's headers."""
    flags = [*_CUDA_FLAGS, "-include", _PRELUDE]
    return cindex.Index.create().parse(FILE, flags, [(FILE, text), (_PRELUDE, prelude)])


@functools.cache
def _function(name: str, argument: Any, result: Any) -> Any:
    function = cindex.conf.lib[name]
    function.argtypes, function.restype = [argument], result
    return function


def cursor_number(name: str, cursor: Any) -> int:
    """Call a libclang function that maps a cursor to an enumeration."""
    return int(_function(name, cindex.Cursor, ctypes.c_int)(cursor))


def evaluate(cursor: Any) -> int | float | None:
    """The value of a constant expression."""
    handle = _function("clang_Cursor_Evaluate", cindex.Cursor, ctypes.c_void_p)(cursor)
    if not handle:
        return None

    def ask(name: str, result: Any) -> Any:
        return _function(f"clang_EvalResult_{name}", ctypes.c_void_p, result)(handle)

    kind = ask("getKind", ctypes.c_int)
    value = None
    if kind == _EVAL_FLOAT:
        value = ask("getAsDouble", ctypes.c_double)
    elif kind == _EVAL_INT and ask("isUnsignedInt", ctypes.c_uint):
        value = ask("getAsUnsigned", ctypes.c_ulonglong)
    elif kind == _EVAL_INT:
        value = ask("getAsLongLong", ctypes.c_longlong)
    ask("dispose", None)
    return value


def written_at(cursor: Any) -> int:
    """Its offset. Unlike `location`, in an argument of one of the compiler's macros too."""
    offset = ctypes.c_uint()
    cindex.conf.lib["clang_getFileLocation"](
        cursor.location, None, None, None, ctypes.byref(offset)
    )
    return offset.value


def initialiser(cursor: Any) -> Any:
    """A variable's initialiser, or None."""
    found = _function("clang_Cursor_getVarDeclInitializer", cindex.Cursor, cindex.Cursor)(cursor)
    if cursor_number("clang_Cursor_isNull", found):
        return None
    found._tu = cursor.translation_unit
    return found


def space_of(type: Any) -> types.Space:
    canonical = type.get_canonical()
    words = canonical.spelling.rpartition("*")[2]
    return next((space for space in _SPACES.values() if f"__{space}" in words), "private")


class TypeReader:
    """Turns the types of one translation unit into ours."""

    def __init__(self) -> None:
        self._known: dict[int, types.Type] = {}

    def __call__(self, type: Any) -> types.Type:
        key = type.data[0]
        if key not in self._known:
            # This stands in while a struct that points to itself is being read.
            canonical = type.get_canonical()
            size = canonical.get_size() if canonical.kind.name in ("RECORD", "POINTER") else 1
            self._known[key] = types.Opaque("incomplete", max(size, 1))
            self._known[key] = self._read(canonical)
        return self._known[key]

    def _read(self, type: Any) -> types.Type:
        kind = type.kind.name
        # Clang gives OpenCL's `long long` 128 bits, and other compilers give it 64.
        if kind in _SCALARS and not (kind.endswith("LONGLONG") and type.get_size() > 8):
            return _SCALARS[kind]
        if kind == "POINTER":
            target = type.get_pointee()
            space = _SPACES.get(target.get_address_space(), "private")
            return types.Pointer(self(target), space, target.is_const_qualified())
        if kind in ("EXTVECTOR", "VECTOR"):
            element = self(type.element_type)
            if isinstance(element, types.Scalar):
                return types.Vector(element, type.element_count)
        if kind in ("CONSTANTARRAY", "INCOMPLETEARRAY"):
            count = max(type.get_array_size(), 0)
            return types.ArrayOf(self(type.get_array_element_type()), count)
        if kind == "ENUM":
            return self(type.get_declaration().enum_type)
        if kind == "RECORD":
            declaration = type.get_declaration()
            fields = tuple(
                types.Field(
                    field.spelling if field.spelling.isidentifier() else "",
                    self(field.type),
                    field.get_field_offsetof() // 8,
                )
                for field in type.get_fields()
            )
            union = declaration.kind.name == "UNION_DECL"
            return types.Struct(
                declaration.spelling,
                fields,
                max(type.get_size(), 0),
                union,
                declaration.type.spelling,
            )
        name = type.spelling.split()[-1] if type.spelling else "void"
        if kind.startswith("OCLIMAGE"):
            if kind.endswith("RO"):
                return types.Image(name, "read_only")
            return types.Image(name, "write_only" if kind.endswith("WO") else "read_write")
        is_known = kind == "VOID" or kind.startswith(("OCL", "PIPE", "ATOMIC"))
        return types.Opaque(name) if is_known else types.Unreadable(type.spelling)
