"""From libclang's tree of C++ to the IR: references become pointers, and methods functions."""

import itertools
import math
import re
from dataclasses import replace
from typing import Any

from hetsched.kernel import ir, libclang
from hetsched.kernel.cuda.builtins import LOADS, QUERIES, STORES, VECTOR
from hetsched.kernel.cuda.intrinsics import intrinsic
from hetsched.kernel.cuda.type_reader import CudaTypes, is_alias
from hetsched.kernel.loops import uncast
from hetsched.kernel.lower import Lowering, field_of, in_program, offsets
from hetsched.kernel.source import Source
from hetsched.kernel.types import INT, ArrayOf, Field, Pointer, Scalar, Space, Struct, Type, Vector

_SPACES: dict[str, Space] = {
    "CUDASHARED_ATTR": "local",
    "CUDACONSTANT_ATTR": "constant",
    "CUDADEVICE_ATTR": "global",
}
_FUNCTIONS = ("FUNCTION_DECL", "CXX_METHOD", "CONVERSION_FUNCTION", "CONSTRUCTOR")
_MAY_HOLD_LAMBDA = re.compile(rb"[=(,]\s*\[")
_ASM_OUTPUT = re.compile(rb'"[=+]&?\w"')
_THIS = "this_"
_BOUNDS = re.compile(rb"__launch_bounds__\s*\(([\d\s*(),]*)\)")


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

    def __init__(self, source: Source, text: bytes, prelude: bytes) -> None:
        super().__init__(source, text, whole=False)
        self._texts = {True: text, False: prelude}
        self._types = self._type = CudaTypes()
        self.functions: dict[str, ir.Function] = {}
        self.globals: dict[str, ir.Declare] = {}
        self._wanted: dict[str, tuple[Any, int]] = {}
        """Each function that is called, and the first line of the program that leads to it."""
        self._captures: dict[int, list[tuple[Any, bool]]] = {}
        """By a lambda's class: the variables that it takes in, and whether by reference."""
        self._this: ir.Variable | None = None
        self._captured: dict[int, tuple[Field, bool]] = {}
        self._line = 0
        """In a header's function, the line that stands for it."""
        self._returns_alias = False

    def read(self, kernel: Any) -> str:
        """Gives its key in `functions`."""
        self._wanted[_key(kernel)] = kernel, 0
        while missing := [key for key in self._wanted if key not in self.functions]:
            cursor, line = self._wanted[missing[0]]
            self._text, self._line = (
                self._texts[in_program(cursor)],
                line * (not in_program(cursor)),
            )
            function = self.function(cursor)
            if self._line:
                body, why = _on_line(function.body, line), "it calls into a toolkit's header"
                function = replace(
                    function, body=body, line=line, extent=(0, 0, 0), unprintable=why
                )
            self.functions[missing[0]] = function
        return _key(kernel)

    def function(self, cursor: Any) -> ir.Function:
        self._variables = {}  # the instances of a template have theirs in the same places
        self._this, self._returns_alias = None, is_alias(cursor.result_type)
        owner, self._captured = cursor.semantic_parent, {}
        if cursor.kind.name != "FUNCTION_DECL" and not cursor.is_static_method():
            self._this = ir.Variable(_THIS, Pointer(whole := self._type(owner.type), "generic"))
            taken = zip(
                self._captures.get(owner.hash, ()), getattr(whole, "fields", ()), strict=False
            )
            self._captured = {c.hash: (field, by_reference) for (c, by_reference), field in taken}
        if _MAY_HOLD_LAMBDA.search(self._text, *offsets(cursor)):
            for part in cursor.walk_preorder():
                if part.kind.name == "LAMBDA_EXPR":
                    self._enter_closure(part)
        function = super().function(cursor)
        if cursor.kind.name == "CONSTRUCTOR":
            return self._constructor(cursor, function)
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

    def _constructor(self, cursor: Any, function: ir.Function) -> ir.Function:
        """As a function that gives the object back."""
        assert self._this is not None
        type = self._type(cursor.semantic_parent.type)
        made = ir.Ref(type, variable := ir.Variable("made_", type))
        given = self._default_values(cursor.semantic_parent.type)
        first: list[ir.Node] = []
        for before, part in itertools.pairwise(cursor.get_children()):
            if before.kind.name == "MEMBER_REF" and part.kind.is_expression():
                value = self._expr(part)
                given[before.spelling] = _address(value) if is_alias(before.type) else value
            elif before.kind.name == "TYPE_REF" and part.kind.name == "CALL_EXPR":  # a base's
                base = self._expr(part)
                place = ir.Cast(Pointer(base.type, "generic"), _address(made), written=True)
                first.append(
                    ir.Assign(base.type, "", ir.Deref(base.type, place, function.line), base)
                )
        for field in getattr(type, "fields", ()):
            if field.name in given:
                member = ir.Member(field.type, made, field)
                first.append(ir.Assign(field.type, "", member, given[field.name]))
        start = ir.Declare(variable, None), ir.Declare(self._this, _address(made))
        body = ir.Block((*start, *first, *function.body.body, ir.Return(made)))
        return replace(function, result=type, body=body, unprintable="it is a constructor")

    def _default_values(self, type: Any) -> dict[str, ir.Expr]:
        """Of the fields that are declared with one."""
        return {
            field.spelling: self._expr(parts[-1])
            for field in type.get_canonical().get_fields()
            if in_program(field) and re.search(rb"[={]", self._texts[True][slice(*offsets(field))])
            if (parts := [part for part in field.get_children() if part.kind.is_expression()])
        }

    def _enter_closure(self, cursor: Any) -> None:
        """A lambda is a struct of what it captures, whose body is a method."""
        start, end = offsets(cursor)
        listed = [w.strip() for w in self._text[start + 1 : end].partition(b"]")[0].split(b",")]
        captures: dict[int, tuple[Any, bool]] = {}
        for use in cursor.walk_preorder():
            target = use.referenced if use.kind.name == "DECL_REF_EXPR" else None
            if target is not None and _is_local(target) and target.location.offset < start:
                name = target.spelling.encode()
                shares = b"&" + name in listed or (b"&" in listed and name not in listed)
                is_array = isinstance(self._type(target.type), ArrayOf)
                is_fixed = target.type.is_const_qualified()
                captures[target.hash] = target, is_array or (shares and not is_fixed)
        fields, size = [], 0
        for target, by_reference in captures.values():
            type = self._variable(target).type
            type = Pointer(type, "generic") if by_reference else type
            fields.append(Field(target.spelling, type, size))
            size += -(-type.size // 16) * 16
        key = cursor.type.get_canonical().get_declaration().hash
        self._captures[key] = list(captures.values())
        self._types.closures[key] = Struct(
            name := f"lambda_{start}", tuple(fields), size or 1, spelled=name
        )

    def _closure(self, cursor: Any, type: Type) -> ir.Expr:
        captures = self._captures.get(cursor.type.get_canonical().get_declaration().hash, [])
        self._unprintable = f"it holds a lambda at {self._source.where(cursor.location.line)}"
        places = [(self._place(target, cursor.location.line), by) for target, by in captures]
        return ir.Compose(type, tuple(_address(p) if by else p for p, by in places))

    def _place(self, declaration: Any, line: int) -> ir.Expr:
        """A variable, which in a lambda may be one of its closure's."""
        if self._this is None or declaration.hash not in self._captured:
            variable = self._variable(declaration)
            return ir.Ref(variable.type, variable)
        field, by_reference = self._captured[declaration.hash]
        place = ir.Member(field.type, _target(ir.Ref(self._this.type, self._this), line), field)
        return _target(place, line) if by_reference else place

    def declare(self, cursor: Any) -> ir.Declare:
        declared, given = super().declare(cursor), libclang.initialiser(cursor)
        if declared.value is not None and is_alias(cursor.type):
            return replace(declared, value=_address(declared.value))
        is_blank = (
            given is not None and given.kind.name == "CALL_EXPR" and _is_trivial(given.referenced)
        )
        return (
            replace(declared, value=None)
            if is_blank
            and not any(given.get_arguments())
            and isinstance(declared.value, ir.Compose)
            and not declared.value.parts
            else declared
        )

    def _variable(self, cursor: Any) -> ir.Variable:
        is_local = _is_local(cursor)
        if not is_local and (known := self.globals.get(cursor.get_usr())):
            return known.variable
        if (key := (cursor.spelling, cursor.location.offset)) not in self._variables:
            marks = {part.kind.name for part in cursor.get_children()}
            type, default = self._type(cursor.type), "private" if is_local else "constant"
            space: Any = next((s for mark, s in _SPACES.items() if mark in marks), default)
            if isinstance(type, ArrayOf) and cursor.kind.name == "PARM_DECL":
                type = type if is_alias(cursor.type) else Pointer(type.element, "generic")
            self._variables[key] = variable = ir.Variable(cursor.spelling, type, space)
            if not is_local:
                self.globals[cursor.get_usr()] = ir.Declare(variable, None)
                text, self._text = self._text, self._texts[in_program(cursor)]
                self.globals[cursor.get_usr()] = self.declare(cursor)
                self._text = text
        return self._variables[key]

    def _statement(self, cursor: Any) -> ir.Node:
        if cursor.kind.name == "ASM_STMT":
            return self._assembly(cursor)
        node = super()._statement(cursor)
        if isinstance(node, ir.Return) and node.value is not None and self._returns_alias:
            return ir.Return(_address(node.value))
        return node

    def _assembly(self, cursor: Any) -> ir.Node:
        """Its outputs become unknown."""
        parts = [part for part in cursor.get_children() if part.kind.is_expression()]
        parts = [part for part in parts if part.kind.name != "STRING_LITERAL"]
        outputs = len(_ASM_OUTPUT.findall(self._text, *offsets(cursor)))
        unknown = replace(self._unknown(cursor, INT, parts[outputs:]), what="inline assembly")
        places = map(self._expr, parts[:outputs])
        settings = [ir.Assign(p.type, "", p, replace(unknown, type=p.type)) for p in places]
        return ir.Block(tuple(settings or [unknown]))

    def _unknown(self, cursor: Any, type: Type, parts: list[Any]) -> ir.Unknown:
        node = super()._unknown(cursor, type, parts)
        what = "a call through a pointer" if cursor.kind.name == "CALL_EXPR" else node.what
        return replace(node, what=what.removeprefix("cxx "))

    def _expression(self, cursor: Any) -> ir.Expr:
        kind, type, line = cursor.kind.name, self._type(cursor.type), cursor.location.line
        if kind == "DECL_REF_EXPR":
            return self._named(cursor, type)
        if kind == "LAMBDA_EXPR":
            return self._closure(cursor, type)
        if kind == "CXX_REINTERPRET_CAST_EXPR" and not isinstance(type, Pointer):
            operand = self._expr(list(cursor.get_children())[-1])
            if isinstance(operand.type, Pointer) and getattr(type, "kind", "f") != "f":
                return ir.Cast(type, operand, written=True)
            return ir.Deref(
                type, ir.Cast(Pointer(type, "generic"), _address(operand), written=True), line
            )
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
        line = cursor.location.line
        if target.spelling in QUERIES and not in_program(target) and isinstance(type, Struct):
            axes = enumerate(field.type for field in type.fields)
            name = QUERIES[target.spelling]
            return ir.Compose(
                type, tuple(ir.Call(t, name, (ir.Const(INT, d),), line) for d, t in axes)
            )
        place = self._place(target, line)
        return ir.Deref(type, place, line) if is_alias(target.type) else place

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
            aliased = is_alias(cursor.referenced.type)
            return ir.Deref(type, member, cursor.location.line) if aliased else member
        if base is not None and not name.isidentifier():
            return base  # an anonymous member, which `field_of` looks through
        return self._unknown(cursor, type, list(cursor.get_children()))

    def _call(self, cursor: Any, type: Type, line: int) -> ir.Expr:
        callee, given = cursor.referenced, list(cursor.get_arguments())
        if callee is None and (first := next(cursor.get_children(), None)):  # a template's argument
            uses = [c for c in first.walk_preorder() if c.kind.name == "DECL_REF_EXPR"]
            callee = uses[-1].referenced if uses else None
        if callee is None or callee.kind.name not in _FUNCTIONS:
            return self._unknown(cursor, type, given)
        args = [self._expr(part) for part in given]
        is_fixed = isinstance(type, Scalar) and all(isinstance(uncast(a), ir.Const) for a in args)
        if is_fixed and (value := libclang.evaluate(cursor)) is not None:
            return ir.Const(type, value)  # a `constexpr` function
        definition, constructs = callee.get_definition(), callee.kind.name == "CONSTRUCTOR"
        if constructs and _is_trivial(callee):
            values = {} if args else self._default_values(cursor.type)
            parts = (
                values.get(f.name) or ir.Compose(f.type, ()) for f in getattr(type, "fields", ())
            )
            return args[0] if args else ir.Compose(type, tuple(parts) if values else ())
        if constructs and isinstance(type, Vector):
            return ir.Compose(type, tuple(args))
        if callee.spelling == "operator=" and _is_trivial(callee):
            return ir.Assign(type, "", args[0], args[1])
        if definition is None or (
            VECTOR.fullmatch(callee.spelling.removeprefix("make_"))
            and not (in_program(callee) or constructs)
        ):
            if callee.spelling in (*LOADS[1:], *STORES):
                self._unprintable = f"{callee.spelling} chooses among the caches"
            if in_program(callee):
                what = f"{callee.spelling}, which is defined elsewhere"
                return ir.Unknown(type, what, tuple(args), line)
            return intrinsic(callee.spelling, type, args, line)
        name, params = full_name(definition), list(definition.get_arguments())
        owner: list[ir.Expr] = []
        if constructs:
            name = callee.semantic_parent.type.spelling
        elif callee.kind.name != "FUNCTION_DECL" and callee.is_static_method():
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
        aliases = [is_alias(param.type) for param in params]
        args = [_address(arg) if alias else arg for arg, alias in zip(args, aliases, strict=False)]
        slots = (
            f"*({{{i}}})" if alias else f"{{{i}}}" for i, alias in enumerate(aliases, len(owner))
        )
        spelled = f"{name}({', '.join(slots)})"
        self._wanted.setdefault(key := _key(definition), (definition, self._line or line))
        if is_alias(callee.result_type):
            pointer = Pointer(type, "generic")
            call = ir.Call(pointer, callee.spelling, (*owner, *args), line, key, f"(&{spelled})")
            return ir.Deref(type, call, line)
        return ir.Call(type, callee.spelling, (*owner, *args), line, key, spelled)


def _key(function: Any) -> str:
    """libclang gives all lambdas with the same parameters one name."""
    return f"{function.get_usr()} {function.hash}"


def _is_local(declaration: Any) -> bool:
    kind = declaration.kind.name
    return bool(
        kind == "PARM_DECL"
        or (kind == "VAR_DECL" and declaration.semantic_parent.kind.name in _FUNCTIONS)
    )


def _target(pointer: ir.Expr, line: int) -> ir.Expr:
    assert isinstance(pointer.type, Pointer)
    return ir.Deref(pointer.type.target, pointer, line)


def is_kernel(function: Any) -> bool:
    return any(part.kind.name == "CUDAGLOBAL_ATTR" for part in function.get_children())


def _is_trivial(method: Any) -> bool:
    """A constructor or an assignment that the compiler has supplied."""
    return method is not None and bool(method.is_default_method())


def _on_line(node: Any, line: int) -> Any:
    """A header's code is charged to the line that first calls it."""
    return node.rebuilt(
        lambda part: _on_line(part, line), **{"line": line} if hasattr(node, "line") else {}
    )
