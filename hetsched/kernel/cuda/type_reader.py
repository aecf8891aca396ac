"""C++'s types as those of the IR."""

import re
from dataclasses import replace
from typing import Any

from hetsched.kernel import libclang
from hetsched.kernel.cuda.builtins import PAIRS, VECTOR
from hetsched.kernel.lower import in_program
from hetsched.kernel.types import ArrayOf, Opaque, Pointer, Scalar, Struct, Type, Vector

_QUALIFIER = re.compile(r"\b(const|volatile) ")
_TOOLKIT_NAMES = {"half": "__half", "bfloat16": "__nv_bfloat16"}


class CudaTypes(libclang.TypeReader):
    def __init__(self) -> None:
        super().__init__()
        self.closures: dict[int, Struct] = {}
        """By the hash of a lambda's class. They must be entered before anything asks for one."""

    def _read(self, type: Any) -> Type:
        if type.kind.name.endswith("REFERENCE"):
            target = self(type.get_pointee())
            return Pointer(target, "generic") if is_alias(type) else target
        if type.kind.name == "RECORD" and type.get_declaration().hash in self.closures:
            return self.closures[type.get_declaration().hash]
        # libclang has no kind for it.
        is_bfloat = _QUALIFIER.sub("", type.spelling) == "__bf16"
        read = Scalar("bfloat16", "f", 2) if is_bfloat else super()._read(type)
        if isinstance(read, Pointer):
            return replace(read, space="generic")
        if isinstance(read, Scalar) and "(" not in type.spelling:  # as in "(unnamed enum at ...)"
            spelled = _TOOLKIT_NAMES.get(read.name) or _QUALIFIER.sub("", type.spelling)
            return replace(read, spelled=spelled)
        if not isinstance(read, Struct):
            return read
        if in_program(type.get_declaration()):
            return self._with_bases(read, type)
        if read.name == "cudaTextureObject_t":
            return Pointer(Opaque("void"), "generic", const=True)
        if read.name == "texture":
            return ArrayOf(self(type.get_template_argument_type(0)), 0)
        # Unlike OpenCL's, a vector of three has no padding, so it stays a struct.
        if (VECTOR.fullmatch(read.name) or read.name in PAIRS) and len(read.fields) in (2, 4):
            element = read.fields[0].type
            assert isinstance(element, Scalar)
            return Vector(element, len(read.fields))
        return read

    def _with_bases(self, struct: Struct, type: Any) -> Struct:
        inherited = [
            replace(field, offset=field.offset + base.get_base_offsetof(owner) // 8)
            for owner in [type.get_declaration()] * bool(struct.size)
            for base in type.get_bases()
            for field in getattr(self(base.type), "fields", ())
        ]
        return replace(struct, fields=(*inherited, *struct.fields))


def is_alias(type: Any) -> bool:
    """A reference that can be written through. Any other is taken for a copy."""
    type = type.get_canonical()
    return type.kind.name == "LVALUEREFERENCE" and not type.get_pointee().is_const_qualified()
