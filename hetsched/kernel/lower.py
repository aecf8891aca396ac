"""From libclang's tree to the IR.

It accepts the constructs, literals and operators that are listed here. Any other becomes an
`Unknown`, of which analyses assume the worst and which no generator accepts.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hetsched.errors import BuildError
from hetsched.kernel import ir, libclang
from hetsched.kernel.loops import uncast
from hetsched.kernel.nesting import without_deep_nests
from hetsched.kernel.preprocess import Expanded
from hetsched.kernel.source import Source
from hetsched.kernel.types import (
    INT,
    ArrayOf,
    Field,
    Opaque,
    Pointer,
    Scalar,
    Struct,
    Type,
    Unreadable,
    Vector,
    could_hold_pointer,
    innermost,
)

MAX_NESTING = 200
"""Levels of statements and expressions. Each operator of `a + b + c + ...` is one."""

# Indexed by CXBinaryOperatorKind and CXUnaryOperatorKind.
_BINARY = "? ? ? * / % + - << >> ? < > <= >= == != & ^ | && || = *= /= %= += -= <<= >>= &= ^= |= ,"
_BINARY_OPS = _BINARY.split()
_UNARY_OPS = ["?", "x++", "x--", "++x", "--x", "&", "*", "+", "-", "~", "!"]
_KERNEL_KEYWORD = re.compile(rb"\b(__)?kernel(_exec)?\b")
_REQUIRED_SIZE = re.compile(
    rb"reqd_work_group_size\s*\(" + rb",".join([rb"[\s(]*([1-9]\d*)[\s)]*"] * 3)
)
_ENABLES_HALF = re.compile(r"\s*#\s*pragma\s+OPENCL\s+EXTENSION\s+(cl_khr_fp16|all)\s*:\s*enable")
_UNROLL = re.compile(r"\s*#\s*pragma\s+(?:unroll\s*|(?=nounroll))(.*)")
_CONSTANTS = {
    "INTEGER_LITERAL",
    "FLOATING_LITERAL",
    "CHARACTER_LITERAL",
    "CXX_BOOL_LITERAL_EXPR",
    "CXX_UNARY_EXPR",  # sizeof and vec_step
}
_NEVER_ARRAYS = {"BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR", "CONDITIONAL_OPERATOR"}
_CASTS = {f"{name}_CAST_EXPR" for name in ("CSTYLE", "CXX_STATIC", "CXX_FUNCTIONAL")}
_POINTER_CASTS = {f"CXX_{name}_CAST_EXPR" for name in ("REINTERPRET", "CONST")}
_REINTERPRETS = re.compile(rb"(as_\w+|__builtin_astype)\s*\(")
_COMPILERS_OWN = re.compile(
    r"__builtin_(?!(inf|huge_val|nan|fabs|fma|sqrt)f?$|expect$|assume(_aligned)?$|unreachable$"
    r"|(popcount|clz|ctz|ffs)l*$|bswap\d+$|mem(cpy|move|set)$|prefetch$)"
)
"""Such a function may do anything, as reading a work-group's id from a register."""
_PRAGMA = re.compile(
    rb'#\s*pragma\s+(?!unroll|OPENCL\s+EXTENSION)|_Pragma\s*\(\s*"(?!\s*((no)?unroll|clang loop))'
)
_ATTRIBUTES = ("ALIGNED_ATTR", "UNEXPOSED_ATTR")
_ALIGNED = {
    "EXTVECTOR",
    "RECORD",
    "CONSTANTARRAY",
    "FLOAT",
    "DOUBLE",
    "INT",
    "UINT",
    "LONG",
    "ULONG",
}
_ATTRIBUTED = ("FOR_STMT", "WHILE_STMT", "DO_STMT", "NULL_STMT")
"""What may have a hint to unroll, or to fall through."""
_MOST_DESIGNATED = 1024
"""Elements of an array with designators, since the tree spells out each zero between them."""
_ERROR = 3
_VOID = Opaque("void")
_NAME = re.compile(rb"""["](?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?:\.|->)\s*\w+|\w+""")
"""An identifier. Literals and members match whole, so that they are never taken for one."""


def lower(source: Source, expanded: Expanded) -> ir.Module:
    """Parse preprocessed text. Errors are returned in the module, with file and line."""
    text, deep = without_deep_nests(expanded.text)
    unit = libclang.parse(text, source.options, any(map(_ENABLES_HALF.match, source.lines)))
    errors = [too_deep(source, deep)] * bool(deep) + [
        f"{source.where(d.location.line)}: error: {d.spelling}"
        for d in unit.diagnostics
        if d.severity >= _ERROR
    ]
    lowering = Lowering(source, text.encode(), whole=not errors)
    if expanded.unread:
        lowering.unread.append(ir.Unknown(_VOID, expanded.unread, ()))
    functions: dict[str, ir.Function] = {}
    constants: list[ir.Declare] = []
    for cursor in unit.cursor.get_children():
        kind = cursor.kind.name
        if kind not in ("FUNCTION_DECL", "VAR_DECL") or not in_program(cursor):
            continue
        with refusing_deep_nests():
            if kind == "VAR_DECL":
                constants.append(lowering.declare(cursor))
            elif cursor.is_definition():
                functions[cursor.get_usr()] = lowering.function(cursor)
    return ir.Module(functions, tuple(constants), (*expanded.errors, *errors, *lowering.errors))


def too_deep(source: Source, line: int) -> str:
    return (
        f"{source.where(line)}: the source nests deeper than the limit of {MAX_NESTING} levels, "
        "of which each operator in a sum is one. Split it into several statements."
    )


@contextlib.contextmanager
def refusing_deep_nests() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise BuildError("The source nests too deeply to be read. Flatten it.") from None


def offsets(cursor: Any) -> tuple[int, int]:
    return (extent := cursor.extent).start.offset, extent.end.offset


def in_program(cursor: Any) -> bool:
    return cursor.location.file is not None and cursor.location.file.name == libclang.FILE


class Lowering:
    def __init__(self, source: Source, text: bytes, whole: bool) -> None:
        self._source = source
        self._whole = whole
        """False after an error, which drops statements. No analysis trusts such a tree."""
        self.errors: list[str] = []
        self.unread: list[ir.Unknown] = []
        """What casts doubt on every function."""
        self._volatile: set[ir.Node] = set()
        self._unprintable = ""
        self._has_volatile = b"volatile" in text
        self._text = text
        self._type = libclang.TypeReader()
        self._variables: dict[tuple[str, int], ir.Variable] = {}
        self._depth = 0
        self._understood: set[int] = set()
        """The offsets of the names that the tree accounts for."""

    def function(self, cursor: Any) -> ir.Function:
        earlier = len(self._variables)
        params = tuple(self._variable(param) for param in cursor.get_arguments())
        head = self._text[cursor.extent.start.offset : cursor.location.offset]
        since = max(self._text.rfind(end, 0, cursor.location.offset) for end in (b";", b"}"))
        required = _REQUIRED_SIZE.search(self._text, since + 1, cursor.location.offset)
        bodies = [c for c in cursor.get_children() if c.kind.name == "COMPOUND_STMT"]
        self._volatile, self._unprintable = set(), ""
        body = self._block(bodies)
        if bodies and _PRAGMA.search(self._text, *offsets(bodies[0])):
            self._unprintable = "it holds a pragma"
        if bodies and self._whole:
            own = list(itertools.islice(self._variables.values(), earlier, None))
            body = ir.Block((*self.unread, *self._hidden_uses(bodies[0].extent, own), *body.body))
        return ir.Function(
            cursor.spelling,
            params,
            self._type(cursor.result_type),
            body,
            bool(_KERNEL_KEYWORD.search(head)),
            cursor.location.line,
            tuple(map(int, required.groups())) if required else (),
            (
                cursor.extent.start.offset,
                bodies[0].extent.start.offset if bodies else 0,
                cursor.extent.end.offset,
            ),
            volatile=frozenset(self._volatile),
            unprintable=self._unprintable,
        )

    def _hidden_uses(self, extent: Any, variables: list[ir.Variable]) -> list[ir.Unknown]:
        """What the text names and the tree lacks: libclang hides parts of some constructs."""
        names = {
            match[0]
            for match in _NAME.finditer(self._text, extent.start.offset, extent.end.offset)
            if match.start() not in self._understood
        }
        hidden = tuple(
            ir.Ref(v.type, v)
            for v in variables
            if could_hold_pointer(v.type) and v.name.encode() in names
        )
        if not hidden:
            return []
        return [ir.Unknown(_VOID, f"a use of '{hidden[0].variable.name}'", hidden)]

    def declare(self, cursor: Any) -> ir.Declare:
        variable = self._variable(cursor)
        self._understood.add(cursor.location.offset)
        value = libclang.initialiser(cursor)
        self._note_written_type(cursor.type)
        if isinstance(type := innermost(variable.type), Unreadable):
            return ir.Declare(variable, ir.Unknown(_VOID, f"the type {type}", ()))
        if any(part.kind.name in _ATTRIBUTES for part in cursor.get_children()):
            attributes = self._text[slice(*offsets(cursor))].partition(b"=")[0]
            if b"cleanup" in attributes:
                return ir.Declare(variable, ir.Unknown(_VOID, "a cleanup attribute", ()))
            self._unprintable = f"'{variable.name}' has an attribute"
        return ir.Declare(variable, None if value is None else self._expr(value))

    def _note_written_type(self, type: Any) -> None:
        """The IR's types have no typedefs, and with those go their alignment and qualifiers."""
        canonical = type.get_canonical()
        if self._has_volatile and "volatile" in canonical.spelling:
            self._unprintable = "it declares something volatile"
        elif type.kind.name == "POINTER":
            self._note_written_type(type.get_pointee())
        elif type.kind.name in ("TYPEDEF", "ELABORATED") and canonical.kind.name == "POINTER":
            if (named := type.get_declaration()).kind.name == "TYPEDEF_DECL":
                self._note_written_type(named.underlying_typedef_type)
        elif canonical.kind.name in _ALIGNED and type.get_align() != canonical.get_align():
            self._unprintable = f"the type {type.spelling} has an alignment of its own"

    def _variable(self, cursor: Any) -> ir.Variable:
        key = (cursor.spelling, cursor.location.offset)
        if key not in self._variables:
            type, space = self._type(cursor.type), libclang.space_of(cursor.type)
            if isinstance(type, ArrayOf) and cursor.kind.name == "PARM_DECL":
                type, space = _decayed(type, cursor), "private"
            self._variables[key] = ir.Variable(cursor.spelling, type, space)
        return self._variables[key]

    def _block(self, cursors: list[Any]) -> ir.Block:
        if len(cursors) == 1 and cursors[0].kind.name == "COMPOUND_STMT":
            cursors = list(cursors[0].get_children())
        body: list[ir.Node] = []
        for cursor in cursors:
            # A label holds the statement after it; in the IR they stand side by side.
            while (kind := cursor.kind.name) in ("CASE_STMT", "DEFAULT_STMT", "LABEL_STMT"):
                children = list(cursor.get_children())
                if kind == "LABEL_STMT":
                    body.append(ir.Label(cursor.spelling))
                elif len(children) > 2:
                    body.append(ir.Unknown(_VOID, "a range of cases", ()))
                else:
                    value = libclang.evaluate(children[0]) if kind == "CASE_STMT" else None
                    body.append(ir.Case(None if value is None else int(value)))
                cursor = children[-1]
            if kind == "DECL_STMT":
                body += self._declarations(cursor)
            elif kind != "NULL_STMT":
                body += _without_void_value(self._nested(self._statement, cursor))
        return ir.Block(tuple(body))

    def _declarations(self, statement: Any) -> Iterator[ir.Node]:
        for cursor in statement.get_children():
            if cursor.kind.name == "VAR_DECL":
                yield self.declare(cursor)
            elif cursor.kind.name in ("STRUCT_DECL", "UNION_DECL", "CLASS_DECL"):
                self._unprintable = "it declares a type"

    def _nested(self, lower: Callable[[Any], Any], cursor: Any) -> Any:
        if self._depth >= MAX_NESTING:
            self.errors = self.errors or [too_deep(self._source, cursor.location.line)]
            return ir.Unknown(_VOID, "deep nesting", ())
        self._depth += 1
        node = lower(cursor)
        self._depth -= 1
        return node

    def _statement(self, cursor: Any) -> ir.Node:
        if cursor.kind.is_expression():
            return self._expression(cursor)
        parts, line = list(cursor.get_children()), cursor.location.line
        match cursor.kind.name:
            case "COMPOUND_STMT":
                return self._block(parts)
            case "UNEXPOSED_STMT" if len(parts) == 1 and parts[0].kind.name in _ATTRIBUTED:
                return self._block(parts)
            case "IF_STMT" | "WHILE_STMT" | "SWITCH_STMT" if not parts[0].kind.is_expression():
                pass  # C++ lets them declare a variable
            case "IF_STMT":
                otherwise = self._block(parts[2:]) if len(parts) > 2 else None
                return ir.If(self._expr(parts[0]), self._block(parts[1:2]), otherwise, line)
            case "WHILE_STMT":
                return ir.Loop(None, self._expr(parts[0]), None, self._block(parts[1:]), line)
            case "DO_STMT":
                body = self._block(parts[:1])
                return ir.Loop(None, self._expr(parts[1]), None, body, line, body_first=True)
            case "FOR_STMT":
                return self._for(cursor, parts)
            case "SWITCH_STMT":
                return ir.Switch(self._expr(parts[0]), self._block(parts[1:]), line)
            case "BREAK_STMT":
                return ir.Jump("break")
            case "CONTINUE_STMT":
                return ir.Jump("continue")
            case "GOTO_STMT":
                return ir.Jump("goto", parts[0].spelling)
            case "RETURN_STMT":
                return ir.Return(self._expr(parts[0]) if parts else None)
        return self._unknown(cursor, _VOID, parts)

    def _for(self, cursor: Any, parts: list[Any]) -> ir.Loop:
        """libclang leaves out the absent parts, so tell them by the semicolons before each."""
        slots: list[Any] = [None, None, None]
        at, slot = cursor.extent.start.offset, 0
        for part in parts[:-1]:
            start, end = offsets(part)
            slot += self._text.count(b";", at, start)
            slots[min(slot, 2)], at = part, end
            slot += part.kind.name == "DECL_STMT"  # which includes its semicolon
        first, condition, step = slots
        return ir.Loop(
            None if first is None else self._block([first]),
            None if condition is None else self._expr(condition),
            None if step is None else self._expr(step),
            self._block(parts[-1:]),
            cursor.location.line,
            unroll=self._unroll(cursor.location.line),
        )

    def _unroll(self, line: int) -> bool | None:
        before = next(filter(None, reversed(self._source.lines[max(line - 4, 0) : line - 1])), "")
        return not pragma[1] if (pragma := _UNROLL.match(before)) else None

    def _expr(self, cursor: Any) -> ir.Expr:
        expr = _folded(self._nested(self._expression, cursor), cursor)
        if self._has_volatile and cursor.type.get_canonical().is_volatile_qualified():
            self._volatile.add(expr)
        return expr

    def _expression(self, cursor: Any) -> ir.Expr:
        kind = cursor.kind.name
        type = self._type(cursor.type)
        if isinstance(type, ArrayOf) and kind in _NEVER_ARRAYS:
            type = _decayed(type, cursor)
        if kind in _CONSTANTS and isinstance(type, Scalar):
            if kind == "CXX_UNARY_EXPR":
                self._understood.update(range(*offsets(cursor)))
            if (value := libclang.evaluate(cursor)) is not None:
                return ir.Const(type, value)
        if kind == "STRING_LITERAL":
            return ir.Const(type, cursor.spelling)
        if kind == "DECL_REF_EXPR":
            target = cursor.referenced
            self._understood.add(libclang.written_at(cursor))
            if target.kind.name == "ENUM_CONSTANT_DECL":
                return ir.Const(type, target.enum_value)
            if target.kind.name in ("VAR_DECL", "PARM_DECL"):
                variable = self._variable(target)
                return ir.Ref(variable.type, variable)
        parts = [part for part in cursor.get_children() if not part.kind.name.endswith("_REF")]
        match kind:
            case _ if isinstance(type, Unreadable):
                return replace(self._unknown(cursor, type, parts), what=f"the type {type}")
            case "UNEXPOSED_EXPR" if len(parts) == 1:
                return self._unexposed(cursor, type, parts[0])
            case "PAREN_EXPR" | "COMPOUND_LITERAL_EXPR" if parts:
                return self._expr(parts[-1])
            case _ if kind in _CASTS or (kind in _POINTER_CASTS and isinstance(type, Pointer)):
                self._note_written_type(cursor.type)
                operand = self._expr(parts[-1])
                # The conversion itself may be an implicit one just below.
                if (
                    isinstance(operand, ir.Cast)
                    and operand.type == type
                    and not (operand.bits or operand.written)
                ):
                    operand = operand.operand
                converted = _convert(operand, type)
                fresh = isinstance(converted, ir.Cast) and converted is not operand
                return ir.Cast(type, operand, written=True) if fresh else converted
            case "BINARY_OPERATOR" | "COMPOUND_ASSIGNMENT_OPERATOR":
                op = _BINARY_OPS[
                    libclang.cursor_number("clang_getCursorBinaryOperatorKind", cursor)
                ]
                if op != "?":
                    return _binary(type, op, self._expr(parts[0]), self._expr(parts[1]))
            case "UNARY_OPERATOR":
                number = libclang.cursor_number("clang_getCursorUnaryOperatorKind", cursor)
                if 0 < number < len(_UNARY_OPS):
                    operand = self._expr(parts[0])
                    return _unary(type, _UNARY_OPS[number], operand, cursor.location.line)
            case "CONDITIONAL_OPERATOR" if len(parts) == 3:
                return ir.Select(type, *(self._expr(part) for part in parts))
            case "ARRAY_SUBSCRIPT_EXPR":
                base, index = self._expr(parts[0]), self._expr(parts[1])
                if isinstance(base.type, Vector):
                    base = ir.AddressOf(Pointer(type, "generic"), base)
                pointer = index.type if isinstance(index.type, Pointer) else base.type
                return ir.Deref(type, _binary(pointer, "+", base, index), cursor.location.line)
            case "MEMBER_REF_EXPR" if parts:
                base = _pointed_at(self._expr(parts[0]), cursor.location.line)
                if isinstance(base.type, Struct) and (
                    field := field_of(base.type, cursor.spelling)
                ):
                    return ir.Member(type, base, field)
                if not cursor.spelling.isidentifier():
                    return base  # an anonymous member, which `field_of` looks through
            case "CALL_EXPR" if cursor.spelling and not _COMPILERS_OWN.match(cursor.spelling):
                callee = cursor.referenced
                own = callee is not None and in_program(callee) and callee.get_definition()
                args = tuple(self._expr(part) for part in parts[1:])
                key = callee.get_usr() if own else ""
                return ir.Call(type, cursor.spelling, args, cursor.location.line, key)
            case "INIT_LIST_EXPR":
                if (values := self._initial_values(type, parts)) is not None:
                    return ir.Compose(type, values)
        return self._unknown(cursor, type, parts)

    def _initial_values(self, type: Type, parts: list[Any]) -> tuple[ir.Expr, ...] | None:
        """In the order of the fields or elements. None if a designator cannot be followed."""
        designated = [p.kind.name == "UNEXPOSED_EXPR" and p.type.kind.name == "VOID" for p in parts]
        if not any(designated):
            return tuple(map(self._expr, parts))
        slots: list[Type] = []
        if isinstance(type, Struct):
            slots = [field.type for field in type.fields[: 1 if type.union else None]]
        elif isinstance(type, ArrayOf) and type.count <= _MOST_DESIGNATED:
            slots = [type.element] * type.count
        values: dict[int, ir.Expr] = {}
        at: object = 0
        for part, has_designator in zip(parts, designated, strict=True):
            if has_designator:
                *path, part = part.get_children()
                at = _position(type, path)
            if not isinstance(at, int) or at in values or at >= len(slots):
                return None
            values[at] = self._expr(part)
            if isinstance(slots[at], Struct | ArrayOf) and values[at].type != slots[at]:
                return None  # its braces are left out
            at += 1
        return tuple(values.get(i) or _zero(slot) for i, slot in enumerate(slots))

    def _unexposed(self, cursor: Any, type: Type, child: Any) -> ir.Expr:
        """Implicit conversions, swizzles, `as_T` and much else look alike to libclang."""
        operand = self._expr(child)
        outer, inner = cursor.extent, child.extent
        if outer == inner:
            return _convert(operand, type)
        tail = self._text[inner.end.offset : outer.end.offset].decode(errors="replace")
        if match := re.fullmatch(r"\s*(?:\.|->)\s*(\w+)", tail):
            base = _pointed_at(operand, cursor.location.line)
            if isinstance(base.type, Vector):
                return ir.Swizzle(type, base, _components(match[1], base.type.count))
        # Outside the program's text it is part of one of the compiler's macros, such as NAN.
        head = self._text[outer.start.offset : outer.end.offset]
        if operand.type.size == type.size and (_REINTERPRETS.match(head) or head.isupper()):
            return operand if type == operand.type else ir.Cast(type, operand, bits=True)
        return self._unknown(cursor, type, [child])

    def _unknown(self, cursor: Any, type: Type, parts: list[Any]) -> ir.Unknown:
        code = [p for p in parts if p.kind.is_expression() or p.kind.is_statement()]
        what = cursor.kind.name.lower().replace("_", " ")
        return ir.Unknown(type, what, self._block(code).body, cursor.location.line)


def _position(type: Type, designator: list[Any]) -> object:
    """Of the field or element that it names, if it has only one level."""
    if len(designator) != 1:
        return None
    if not isinstance(type, Struct):
        return libclang.evaluate(designator[0])
    return next((i for i, f in enumerate(type.fields) if f.name == designator[0].spelling), None)


def _zero(type: Type) -> ir.Expr:
    if isinstance(type, Struct | ArrayOf):
        first = type.element if isinstance(type, ArrayOf) else type.fields[0].type
        return ir.Compose(type, (_zero(first),))
    return ir.Cast(type, ir.Const(INT, 0), written=isinstance(type, Vector))


def _folded(expr: ir.Expr, cursor: Any) -> ir.Expr:
    """Integer arithmetic on constants is done here, so that every pass sees only its result."""
    if isinstance(expr, ir.Select) and isinstance(expr.condition, ir.Const):
        arm = expr.if_true if expr.condition.value else expr.if_false
        return arm if arm.type == expr.type and not isinstance(arm, ir.Cast) else expr
    # Narrower types have no literal to print, and a cast to one chooses among overloads.
    if not isinstance(expr.type, Scalar) or expr.type.kind not in "iu" or expr.type.size < 4:
        return expr
    is_named = (
        isinstance(expr, ir.Ref)
        and cursor.kind.name == "UNEXPOSED_EXPR"
        and _is_fixed(cursor.referenced)
    )
    is_formula = isinstance(expr, ir.Unary | ir.Binary) or (
        isinstance(expr, ir.Cast) and expr.written
    )
    if is_formula:
        is_formula = all(
            isinstance(uncast(part), ir.Const)
            for part in expr.children()
            if isinstance(part, ir.Expr)
        )
    if (is_named or is_formula) and isinstance(value := libclang.evaluate(cursor), int):
        bits = 8 * expr.type.size
        if expr.type.kind == "u" or abs(value) < 1 << bits - 1:
            return ir.Const(expr.type, value % (1 << bits) if expr.type.kind == "u" else value)
    return expr


def _is_fixed(variable: Any) -> bool:
    return (
        variable is not None
        and variable.kind.name == "VAR_DECL"
        and bool(variable.type.is_const_qualified())
    )


def _without_void_value(node: ir.Node) -> list[ir.Node]:
    """`return f();` in a void function is a call, and then a return."""
    if isinstance(node, ir.Return) and node.value is not None and node.value.type == _VOID:
        return [node.value, ir.Return(None)]
    return [node]


def _decayed(array: ArrayOf, cursor: Any) -> Pointer:
    """libclang reports a parameter declared as an array, and sums with it, by that type."""
    const = "const " in cursor.type.get_canonical().spelling
    return Pointer(array.element, libclang.space_of(cursor.type), const)


def _convert(operand: ir.Expr, type: Type) -> ir.Expr:
    if isinstance(operand.type, ArrayOf) and isinstance(type, Pointer):
        return ir.AddressOf(type, operand)
    if isinstance(operand.type, Pointer) and isinstance(type, ArrayOf):
        return operand  # see `_decayed`
    return operand if operand.type == type else ir.Cast(type, operand)


def _pointed_at(base: ir.Expr, line: int) -> ir.Expr:
    return ir.Deref(base.type.target, base, line) if isinstance(base.type, Pointer) else base


def field_of(struct: Struct, name: str) -> Field | None:
    for field in struct.fields:
        if field.name == name and name:
            return field
        if not field.name and isinstance(field.type, Struct) and (f := field_of(field.type, name)):
            return Field(name, f.type, field.offset + f.offset)
    return None


def _binary(type: Type, op: str, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    if op.endswith("=") and op not in ("<=", ">=", "==", "!="):
        return ir.Assign(type, op[:-1], left, right)
    if op == "+" and isinstance(right.type, Pointer):
        left, right = right, left
    return ir.Binary(type, op, left, right)


def _unary(type: Type, op: str, operand: ir.Expr, line: int) -> ir.Expr:
    if len(op) == 3:
        return ir.Assign(operand.type, op[1], operand, ir.Const(INT, 1), gives_old=op[0] == "x")
    if op == "&":
        return ir.AddressOf(type, operand)
    if op == "*":
        return ir.Deref(type, operand, line)
    if op == "+":  # its promotion may choose among overloads
        return replace(operand, written=True) if isinstance(operand, ir.Cast) else operand
    return ir.Unary(type, op, operand)


def _components(name: str, count: int) -> tuple[int, ...]:
    padded = 4 if count == 3 else count
    halves = {
        "lo": range(padded // 2),
        "hi": range(padded // 2, padded),
        "even": range(0, padded, 2),
        "odd": range(1, padded, 2),
    }
    if name in halves:
        return tuple(halves[name])
    if name[0] in "sS":
        return tuple(int(digit, 16) for digit in name[1:])
    return tuple("xyzwrgba".index(letter) % 4 for letter in name)
