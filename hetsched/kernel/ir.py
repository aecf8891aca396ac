"""A small, typed, immutable tree for OpenCL C.

Conversions are explicit `Cast`s, `a[i]` is `Deref(a + i)`, `p->x` is `Member(Deref(p))`,
and the three loops are one `Loop`. `line` counts lines of `Source.lines`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, dataclass_transform

from hetsched.kernel.types import Field, Space, Type


@dataclass_transform(frozen_default=True, eq_default=False)
class Node:
    """Subclasses are frozen dataclasses that compare by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_children"}

    @functools.cached_property
    def _children(self) -> tuple["Node", ...]:
        values = (value if type(value) is tuple else (value,) for value in vars(self).values())
        return tuple(item for items in values for item in items if isinstance(item, Node))

    def children(self) -> Iterator["Node"]:
        return iter(self._children)

    def rebuilt(self, change: Callable[[Any], Any], **fields: Any) -> Self:
        """With each child replaced by `change(child)`, and those fields set."""

        def changed(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Node) else value

        kept = {
            name: changed(value) for name, value in self._fields().items() if name not in fields
        }
        return type(self)(**kept, **fields)

    def outline(self) -> object:
        """What it is, apart from its place in the text and from the nodes below it."""

        def own(value: Any) -> object:
            if isinstance(value, Variable):
                return value.name, value.type, value.space
            return (
                len(value)
                if type(value) is tuple and self._children[-len(value) :] == value
                else value
            )

        fields = ((k, v) for k, v in self._fields().items() if k != "line")
        return type(self), [(k, isinstance(v, Node) or own(v)) for k, v in fields]

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node._children[::-1]


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    name: str
    type: Type
    space: Space = "private"


class Expr(Node):
    type: Type


class Const(Expr):
    value: int | float | str


class Ref(Expr):
    variable: Variable


class Unary(Expr):
    op: str
    operand: Expr


class Binary(Expr):
    """Includes `&&`, `||` and the comma. In pointer arithmetic the pointer is on the left."""

    op: str
    left: Expr
    right: Expr


class Assign(Expr):
    """`target op= value`. `++` and `--` are `+= 1` and `-= 1`."""

    op: str
    target: Expr
    value: Expr
    gives_old: bool = False


class Select(Expr):
    condition: Expr
    if_true: Expr
    if_false: Expr


class Cast(Expr):
    """A conversion of value, or with `bits` a reinterpretation such as `as_float`."""

    operand: Expr
    bits: bool = False
    written: bool = False
    """It stands in the source, as opposed to being implied."""


class Call(Expr):
    name: str
    args: tuple[Expr, ...]
    line: int
    function: str = ""
    """Its key in `Module.functions`; empty for a built-in."""
    spelled: str = ""
    """In CUDA source, how it is written, with `{0}` for its first argument and so on."""


class Deref(Expr):
    pointer: Expr
    line: int


class AddressOf(Expr):
    """`&place`, or an array's decay to a pointer."""

    place: Expr


class Member(Expr):
    base: Expr
    field: Field


class Swizzle(Expr):
    base: Expr
    indices: tuple[int, ...]


class Compose(Expr):
    """A vector literal, or the initialiser of an array or a struct."""

    parts: tuple[Expr, ...]


class Unknown(Expr):
    """Something that the IR has no form for. Analyses must assume the worst of `parts`."""

    what: str
    parts: tuple[Node, ...]
    line: int = 0


class Declare(Node):
    variable: Variable
    value: Expr | None


class Block(Node):
    """Statements in order. An `Expr` among them is evaluated for its effects."""

    body: tuple[Node, ...]


class If(Node):
    condition: Expr
    then: Node
    otherwise: Node | None
    line: int


class Loop(Node):
    start: Node | None
    condition: Expr | None
    step: Expr | None
    body: Node
    line: int
    body_first: bool = False
    unroll: bool | None = None
    """What a `#pragma unroll` asks for: all of its rounds, or none or only some."""


class Switch(Node):
    value: Expr
    body: Block
    line: int


class Case(Node):
    """A label in a switch's body. `value` is None for `default`."""

    value: int | None


class Label(Node):
    name: str


class Jump(Node):
    """`break`, `continue`, or `goto label`."""

    kind: str
    label: str = ""


class Return(Node):
    value: Expr | None


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    name: str
    params: tuple[Variable, ...]
    result: Type
    body: Block
    is_kernel: bool
    line: int
    required_size: tuple[int, ...]
    extent: tuple[int, int, int]
    """Where it starts, its body starts, and it ends, in the bytes of the expanded text."""
    bounds: tuple[int, ...] = ()
    """CUDA's `__launch_bounds__`: the largest group, and how many must fit on a compute unit."""
    volatile: frozenset[Node] = frozenset()
    """The places in its body that are volatile."""
    unprintable: str = ""
    """Something in its body that analyses can do without, but that its text cannot."""


@dataclass(frozen=True, slots=True)
class Module:
    functions: Mapping[str, Function]
    constants: tuple[Declare, ...]
    """Variables at program scope."""
    errors: tuple[str, ...]
    """When there are any, statements may be missing from the tree."""
    unread: Mapping[str, str] = field(default_factory=dict)
    """CUDA kernels that are left out, each with the error that it comes down to."""

    @property
    def kernels(self) -> dict[str, Function]:
        return {f.name: f for f in self.functions.values() if f.is_kernel}

    def nodes(self, function: Function) -> Iterator[Node]:
        """Those of `function` and of all that it calls."""
        for reached in self.reachable(function):
            yield from reached.body.walk()

    def reachable(self, function: Function) -> list[Function]:
        """`function` and all that it calls, directly or not."""
        found = [function]
        for caller in found:
            for node in caller.body.walk():
                callee = self.functions.get(node.function) if isinstance(node, Call) else None
                if callee is not None and callee not in found:
                    found.append(callee)
        return found
