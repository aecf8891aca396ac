"""From libclang's tree of C++ to the IR: references become pointers, and methods functions."""

import math
import re
from dataclasses import replace
from typing import Any

from hetsched.kernel import ir, libclang
from hetsched.kernel.cuda.builtins import OPENCL_NAMES, QUERIES, VECTOR
from hetsched.kernel.lower import Lowering, field_of, in_program
from hetsched.kernel.source import Source
from hetsched.kernel.types import INT, ArrayOf, Opaque, Pointer, Scalar, Space, Struct, Type, Vector

_TEXTURE_PITCH = 4096
"""The host sets a texture's width. This one only makes its rows lie far apart."""
_BOTH_FENCES = ir.Const(Scalar("uint", "u", 4), 3)
_SPACES: dict[str, Space] = {
    "CUDASHARED_ATTR": "local",
    "CUDACONSTANT_ATTR": "constant",
    "CUDADEVICE_ATTR": "global",
}
_FUNCTIONS = ("FUNCTION_DECL", "CXX_METHOD", "CONVERSION_FUNCTION", "CONSTRUCTOR")
_QUALIFIER = re.compile(r"\b(const|volatile) ")
_BOUNDS = re.compile(rb"__launch_bounds__\s*\(([\d\s*(),]*)\)")


class _Types(libclang.TypeReader):
    def _read(self, type: Any) -> Type:
        if type.kind.name.endswith("REFERENCE"):
            target = self(type.get_pointee())
            return Pointer(target, "generic") if _is_alias(type) else target
        read = super()._read(type)
        if isinstance(read, Pointer):
            return replace(read, space="generic")
        if isinstance(read, Scalar) and "(" not in type.spelling:  # as in "(unnamed enum at ...)"
            return replace(read, spelled=_QUALIFIER.sub("", type.spelling))
        if not isinstance(read, Struct) or in_program(type.get_declaration()):
            return read
        if read.name == "cudaTextureObject_t":
            return Pointer(Opaque("void"), "generic", const=True)
        if read.name == "texture":
            return ArrayOf(self(type.get_template_argument_type(0)), 0)
        element, count = read.fields[0].type, len(read.fields)
        # Unlike OpenCL's, a vector of three has no padding, so it stays a struct.
        is_vector = VECTOR.fullmatch(read.name) and count in (2, 4)
        return Vector(element, count) if is_vector and isinstance(element, Scalar) else read


def _is_alias(type: Any) -> bool:
    """A reference that can be written through. Any other is taken for a copy."""
    type = type.get_canonical()
    return type.kind.name == "LVALUEREFERENCE" and not type.get_pointee().is_const_qualified()


def _address(place: ir.Expr) -> ir.Expr:
    if isinstance(place, ir.Deref):
        return place.pointer
    return ir.AddressOf(Pointer(place.type, "generic"), place)


def _integer_argument(function: Any, i: int) -> str:
    """libclang extends the sign of a bool."""
    is_one = function.get_template_argument_unsigned_value(i) == 1
    return "1" if is_one else str(function.get_template_argument_value(i))


def full_name(function: Any) -> str:
    """With its namespaces and its template arguments."""
    name, parent = function.spelling, function.semantic_parent
    if (count := function.get_num_template_arguments()) > 0:
        arguments = (
            function.get_template_argument_type(i).spelling
            if function.get_template_argument_kind(i).name == "TYPE"
            else _integer_argument(function, i)
            for i in range(count)
        )
        name += f"<{', '.join(arguments)}>"
    while parent.kind.name in ("NAMESPACE", "LINKAGE_SPEC"):
        name = f"{parent.spelling}::{name}" if parent.spelling.isidentifier() else name
        parent = parent.semantic_parent
    return str(name)


class CudaLowering(Lowering):
    """Reads kernels, and whatever functions and variables they turn out to use."""

    def __init__(self, source: Source, text: bytes) -> None:
        super().__init__(source, text, whole=False)
        self._type = _Types()
        self.functions: dict[str, ir.Function] = {}
        self.globals: dict[str, ir.Declare] = {}
        self._wanted: dict[str, Any] = {}
        self._this: ir.Variable | None = None
        self._returns_alias = False

    def read(self, kernel: Any) -> None:
        self._wanted[kernel.get_usr()] = kernel
        while missing := [key for key in self._wanted if key not in self.functions]:
            self.functions[missing[0]] = self.function(self._wanted[missing[0]])

    def function(self, cursor: Any) -> ir.Function:
        self._variables = {}  # the instances of a template have theirs in the same places
        self._this, self._returns_alias = None, _is_alias(cursor.result_type)
        if cursor.kind.name != "FUNCTION_DECL" and not cursor.is_static_method():
            self._this = ir.Variable(
                "this_", Pointer(self._type(cursor.semantic_parent.type), "generic")
            )
        function = super().function(cursor)
        start, body, _ = function.extent
        since = max(self._text.rfind(end, 0, cursor.location.offset) for end in (b";", b"}")) + 1
        bounds = _BOUNDS.search(self._text, min(start, since), body)
        return replace(
            function,
            name=full_name(cursor),
            params=(self._this, *function.params) if self._this else function.params,
            is_kernel=is_kernel(cursor),
            bounds=tuple(
                math.prod(map(int, re.findall(rb"\d+", part)))
                for part in (bounds[1].split(b",") if bounds else ())
            ),
        )

    def declare(self, cursor: Any) -> ir.Declare:
        declared, given = super().declare(cursor), libclang.initialiser(cursor)
        if declared.value is not None and _is_alias(cursor.type):
            return replace(declared, value=_address(declared.value))
        is_blank = (
            given is not None and given.kind.name == "CALL_EXPR" and _is_trivial(given.referenced)
        )
        return (
            replace(declared, value=None)
            if is_blank and not any(given.get_arguments())
            else declared
        )

    def _variable(self, cursor: Any) -> ir.Variable:
        is_local = cursor.kind.name == "PARM_DECL" or cursor.semantic_parent.kind.name in _FUNCTIONS
        if not is_local and (known := self.globals.get(cursor.get_usr())):
            return known.variable
        if (key := (cursor.spelling, cursor.location.offset)) not in self._variables:
            marks = {part.kind.name for part in cursor.get_children()}
            type, default = self._type(cursor.type), "private" if is_local else "constant"
            space: Any = next((s for mark, s in _SPACES.items() if mark in marks), default)
            if isinstance(type, ArrayOf) and cursor.kind.name == "PARM_DECL":
                type = type if _is_alias(cursor.type) else Pointer(type.element, "generic")
            self._variables[key] = variable = ir.Variable(cursor.spelling, type, space)
            if not is_local:
                self.globals[cursor.get_usr()] = ir.Declare(variable, None)
                self.globals[cursor.get_usr()] = self.declare(cursor)
        return self._variables[key]

    def _statement(self, cursor: Any) -> ir.Node:
        node = super()._statement(cursor)
        if isinstance(node, ir.Return) and node.value is not None and self._returns_alias:
            return ir.Return(_address(node.value))
        return node

    def _unknown(self, cursor: Any, type: Type, parts: list[Any]) -> ir.Unknown:
        node = super()._unknown(cursor, type, parts)
        what = (
            "a constructor" if cursor.kind.name == "CALL_EXPR" else node.what.removeprefix("cxx ")
        )
        return replace(node, what=f"{what} at {self._source.where(cursor.location.line)}")

    def _expression(self, cursor: Any) -> ir.Expr:
        kind, type, line = cursor.kind.name, self._type(cursor.type), cursor.location.line
        if kind == "DECL_REF_EXPR":
            return self._named(cursor, type)
        if kind == "CXX_THIS_EXPR" and self._this:
            return ir.Ref(self._this.type, self._this)
        if kind in ("CXX_NULL_PTR_LITERAL_EXPR", "GNU_NULL_EXPR"):
            return ir.Const(INT, 0)
        if kind == "MEMBER_REF_EXPR":
            return self._member(cursor, type)
        if kind == "CALL_EXPR":
            return self._call(cursor, type, line)
        # Such as a default argument, or `float()`.
        is_bare = kind == "UNEXPOSED_EXPR" and not any(
            c.kind.is_expression() for c in cursor.get_children()
        )
        if is_bare and (value := libclang.evaluate(cursor)) is not None:
            return ir.Const(type, value)
        return super()._expression(cursor)

    def _named(self, cursor: Any, type: Type) -> ir.Expr:
        target = cursor.referenced
        is_variable = target is not None and target.kind.name in ("VAR_DECL", "PARM_DECL")
        may_be_constant = not is_variable or target.type.is_const_qualified()
        if (
            may_be_constant
            and isinstance(type, Scalar)
            and (value := libclang.evaluate(cursor)) is not None
        ):
            return ir.Const(type, value)
        if not is_variable:
            return self._unknown(cursor, type, [])
        variable = self._variable(target)
        ref = ir.Ref(variable.type, variable)
        return ir.Deref(type, ref, cursor.location.line) if _is_alias(target.type) else ref

    def _object(self, member: Any) -> ir.Expr | None:
        """What a member is taken from."""
        parts = [part for part in member.get_children() if part.kind.is_expression()]
        this = None if self._this is None else ir.Ref(self._this.type, self._this)
        base = self._expr(parts[0]) if parts else this
        if base is not None and isinstance(base.type, Pointer):
            return ir.Deref(base.type.target, base, member.location.line)
        return base

    def _member(self, cursor: Any, type: Type) -> ir.Expr:
        name, first = cursor.spelling, next(cursor.get_children(), None)
        if first is not None and first.spelling in QUERIES and not in_program(first.referenced):
            axis = ir.Const(INT, "xyz".index(name))
            return ir.Call(type, QUERIES[first.spelling], (axis,), cursor.location.line)
        if cursor.referenced is not None and cursor.referenced.kind.name != "FIELD_DECL":
            return self._named(cursor, type)
        base = self._object(cursor)
        if base is not None and isinstance(base.type, Vector):
            return ir.Swizzle(type, base, ("xyzw".index(name),))
        if (
            base is not None
            and isinstance(base.type, Struct)
            and (field := field_of(base.type, name))
        ):
            member = ir.Member(field.type, base, field)
            aliased = _is_alias(cursor.referenced.type)
            return ir.Deref(type, member, cursor.location.line) if aliased else member
        if base is not None and not name.isidentifier():
            return base  # an anonymous member, which `field_of` looks through
        return self._unknown(cursor, type, list(cursor.get_children()))

    def _call(self, cursor: Any, type: Type, line: int) -> ir.Expr:
        callee, given = cursor.referenced, list(cursor.get_arguments())
        if callee is None or callee.kind.name not in _FUNCTIONS:
            return self._unknown(cursor, type, given)
        if callee.kind.name == "CONSTRUCTOR":
            if not _is_trivial(callee):
                return self._unknown(cursor, type, given)
            return self._expr(given[0]) if given else ir.Compose(type, ())
        args = [self._expr(part) for part in given]
        if callee.spelling == "operator=" and _is_trivial(callee):
            return ir.Assign(type, "", args[0], args[1])
        if (definition := callee.get_definition()) is None or not in_program(definition):
            return _built_in(callee.spelling, type, args, line)
        name, params = full_name(definition), list(definition.get_arguments())
        owner: list[ir.Expr] = []
        if callee.kind.name != "FUNCTION_DECL" and callee.is_static_method():
            name = f"{callee.semantic_parent.type.spelling}::{name}"
        elif callee.kind.name != "FUNCTION_DECL":
            # An operator has its object among its arguments.
            found = (
                args.pop(0)
                if len(args) > len(params)
                else self._object(next(cursor.get_children()))
            )
            if found is None:
                return self._unknown(cursor, type, given)
            owner, name = [_address(found)], f"({{0}})->{name}"
        aliases = [_is_alias(param.type) for param in params]
        args = [_address(arg) if alias else arg for arg, alias in zip(args, aliases, strict=False)]
        slots = (
            f"*({{{i}}})" if alias else f"{{{i}}}" for i, alias in enumerate(aliases, len(owner))
        )
        spelled = f"{name}({', '.join(slots)})"
        self._wanted.setdefault(key := definition.get_usr(), definition)
        if _is_alias(callee.result_type):
            pointer = Pointer(type, "generic")
            call = ir.Call(pointer, callee.spelling, (*owner, *args), line, key, f"(&{spelled})")
            return ir.Deref(type, call, line)
        return ir.Call(type, callee.spelling, (*owner, *args), line, key, spelled)


def is_kernel(function: Any) -> bool:
    return any(part.kind.name == "CUDAGLOBAL_ATTR" for part in function.get_children())


def _is_trivial(method: Any) -> bool:
    """A constructor or an assignment that the compiler has supplied."""
    return method is not None and bool(method.is_default_method())


def _built_in(name: str, type: Type, args: list[ir.Expr], line: int) -> ir.Expr:
    if name == "__ldg":
        return ir.Deref(type, args[0], line)
    if name.startswith("make_") and VECTOR.fullmatch(name[5:]):
        return ir.Compose(type, tuple(args))
    if name in ("tex1Dfetch", "tex1D", "tex2D"):
        texture, *at = args
        index, *rows = (ir.Cast(INT, coordinate) for coordinate in at)
        for row in rows:
            index = ir.Cast(
                INT,
                ir.Binary(INT, "+", ir.Binary(INT, "*", row, ir.Const(INT, _TEXTURE_PITCH)), index),
            )
        pointer = Pointer(type, "generic", const=True)
        start = (ir.AddressOf if isinstance(texture.type, ArrayOf) else ir.Cast)(pointer, texture)
        return ir.Deref(type, ir.Binary(pointer, "+", start, index), line)
    spelled = f"{name}({', '.join(f'{{{i}}}' for i in range(len(args)))})"
    opencl = OPENCL_NAMES.get(name, name)
    if name in ("min", "max", "abs"):
        opencl = f"f{name}" if getattr(type, "kind", "") == "f" else name
    fences = [_BOTH_FENCES] * (opencl in ("barrier", "mem_fence"))
    return ir.Call(type, opencl, (*args, *fences), line, spelled=spelled)
