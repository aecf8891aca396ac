"""Finding kernels that rely on the work-items of a group running in step.

OpenCL promises that only at barriers, but a GPU's warp does it anyway, and much code counts on
it. Such a kernel gives another answer on another kind of device.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.loops import LoopReader, is_barrier, root, uncast, unconditional
from hetsched.kernel.terms import IDS, SIZES, Atom, Op, Place, Term, atoms, neighbours_meet, varies
from hetsched.kernel.types import ArrayOf, Pointer, Scalar

_MAX_STEPS, _MAX_PAIRS, _MAX_ATOMS = 200_000, 1_000, 24
"""Nodes visited and accesses compared before it gives up, which takes a few seconds, and the
size beyond which a value counts as unknown."""
_SUB_GROUPS = re.compile(r"\w*sub_group\w*")
_SYNCHRONISES = re.compile(r"work_group_\w+|wait_group_events")
_ATOMIC = re.compile(r"atom(ic)?_\w+")
_VECTOR_ACCESS = re.compile(r"v(load|store)a?(?:_half)?(\d*)\w*")


class _Pointer(NamedTuple):
    array: ir.Variable | None
    """In local memory. None if it is not known which."""
    offset: Term
    conditions: tuple[Term, ...] = ()
    """That its subscripts lie within their extents."""


class _Access(NamedTuple):
    array: ir.Variable | None
    kind: str
    """`read`, `write` or `atomic`."""
    place: Place
    node: ir.Node


_Value = Term | _Pointer


class _Found(Exception):
    pass


def why_in_step(module: ir.Module, kernel: ir.Function) -> str:
    """How it relies on its work-items running in step; empty if it does not."""
    nodes = list(module.nodes(kernel))
    for node in nodes:
        if isinstance(node, ir.Call) and not node.function and _SUB_GROUPS.fullmatch(node.name):
            return f"it calls {node.name}, and sub-groups differ between devices"
    volatile = {place for function in module.reachable(kernel) for place in function.volatile}
    addressed = {node.place for node in nodes if isinstance(node, ir.AddressOf)}
    stored = {node.target for node in nodes if isinstance(node, ir.Assign)}
    for place in (volatile - addressed).intersection(nodes):
        space = _space(place)
        if space in ("local", "generic") or (space == "global" and place in stored):
            return "it uses volatile memory, as work-items that run in step do"
    if not any(_space(node) == "local" for node in nodes):
        return ""
    try:
        if any(isinstance(node, ir.Unknown) for node in nodes):
            raise RecursionError
        _Walk(module, kernel, nodes).run(kernel, _Path())
    except _Found as found:
        return f"its work-items pass {found} to each other with no barrier between"
    except RecursionError:
        return "its use of local memory is too intricate to follow"
    return ""


def volatile_spaces(module: ir.Module, kernel: ir.Function) -> set[str]:
    """Where it reads or writes something volatile. An atomic's address is neither."""
    nodes = list(module.nodes(kernel))
    volatile = {place for function in module.reachable(kernel) for place in function.volatile}
    atomics = (n for n in nodes if isinstance(n, ir.Call) and _ATOMIC.fullmatch(n.name) and n.args)
    addressed = {getattr(uncast(call.args[0]), "place", None) for call in atomics}
    return {_space(place) for place in (volatile - addressed).intersection(nodes)}


def _space(node: ir.Node) -> str:
    """Of a place, or of what a pointer variable points to."""
    while isinstance(node, ir.Member | ir.Swizzle):
        node = node.base
    if isinstance(node, ir.Deref):
        return getattr(node.pointer.type, "space", "")
    if isinstance(node, ir.Ref) and node.variable.space == "private":
        return "local" if getattr(node.type, "space", "") == "local" else ""
    return node.variable.space if isinstance(node, ir.Ref) else ""


@dataclass
class _Path:
    values: dict[ir.Variable, _Value] = field(default_factory=dict)
    conditions: tuple[Term, ...] = ()
    has_left: bool = False

    def under(self, condition: Term) -> "_Path":
        return _Path(dict(self.values), (*self.conditions, condition), self.has_left)


class _Walk:
    """Follows one work-item, and compares each access with those since the last barrier."""

    def __init__(self, module: ir.Module, kernel: ir.Function, nodes: list[ir.Node]) -> None:
        self._module, self._loops = module, LoopReader(module)
        self._open: dict[_Access, None] = {}
        self._barriers = self._steps = self._pairs = 0
        self._uniform: dict[object, Atom] = {}
        self._results: list[_Value] = []
        self._params = kernel.params
        asked = [n for n in nodes if isinstance(n, ir.Call) and n.name.endswith("al_id")]
        dimensions = {getattr(uncast(call.args[0]), "value", None) for call in asked if call.args}
        self._dimensions = [d for d in range(3) if {d, None} & dimensions] or [0]

    def run(self, function: ir.Function, path: _Path) -> _Value:
        outer, self._results = self._results, []
        self._do(function.body, path)
        results, self._results = self._results, outer
        return results[0] if len(set(results)) == 1 else Atom(True)

    def _do(self, node: ir.Node | None, path: _Path) -> None:
        match node:
            case ir.Block():
                for part in node.body:
                    path.has_left &= not isinstance(part, ir.Case | ir.Label)
                    if not path.has_left:
                        self._do(part, path)
            case ir.Declare():
                path.values[node.variable] = (
                    self._value(node.value, path) if node.value else Atom(True)
                )
            case ir.If():
                self._branch(self._number(node.condition, path), node.then, node.otherwise, path)
            case ir.Switch():
                self._value(node.value, path)
                self._branch(Atom(True), ir.Block((*node.body.body, ir.Case(None))), None, path)
            case ir.Loop():
                self._loop(node, path)
            case ir.Return() | ir.Jump():
                if isinstance(node, ir.Return) and node.value is not None:
                    self._results.append(self._value(node.value, path))
                # A jump backwards is a loop that has no head to start from.
                if getattr(node, "kind", "") == "goto" and not self._jumps_forward(node):
                    raise RecursionError
                path.has_left = True
            case ir.Expr():
                self._value(node, path)

    def _jumps_forward(self, jump: ir.Node) -> bool:
        for function in self._module.functions.values():
            if jump in (nodes := list(function.body.walk())):
                later = (n.name for n in nodes[nodes.index(jump) :] if isinstance(n, ir.Label))
                return getattr(jump, "label", "") in later
        return False

    def _branch(self, test: Term, then: ir.Node, otherwise: ir.Node | None, path: _Path) -> None:
        a, b, before = path.under(test), path.under(Op("==", test, 0)), dict(self._open)
        self._do(then, a)
        # Work-items that go different ways all share the stretch up to the next barrier.
        after, self._open = self._open, self._open if varies(test) else before
        self._do(otherwise, b)
        self._open = after | self._open
        if a.has_left or b.has_left:
            vars(path).update(vars(b if a.has_left else a))
            return
        for variable in a.values.keys() & b.values.keys():
            x, y = a.values[variable], b.values[variable]
            path.values[variable] = x if x == y else _either(test, x, y)

    def _loop(self, loop: ir.Loop, path: _Path) -> None:
        """Some round, and a later one: the next, if there is a barrier in each."""
        self._do(loop.start, path)
        facts, inner = self._loops(loop), path.under(1)
        barriers, differing = self._barriers, set(self._differing(loop, path))
        for is_first in (True, False):
            rounds = Atom(False, counts=True)
            for variable in facts.assigned if is_first or self._barriers == barriers else ():
                old = self._variable(variable, inner)
                if variable in facts.inductions:
                    sign, amount = facts.inductions[variable]
                    step = Op("*", sign, Op("*", rounds, self._number(amount, inner)))
                    inner.values[variable] = _moved(old, step, variable)
                elif not isinstance(
                    old, _Pointer
                ):  # pointers that swap are followed for two rounds
                    inner.values[variable] = Atom(variable in differing)
            if loop.condition is not None and not (is_first and loop.body_first):
                inner = inner.under(self._number(loop.condition, inner))
            self._do(loop.body, inner)
            inner.has_left = False
            self._do(loop.step, inner)
        differs = facts.exits or any(map(varies, inner.conditions[len(path.conditions) :]))
        for variable in facts.assigned:
            last = self._variable(variable, inner)
            path.values[variable] = _either(Atom(differs), last, last)

    def _differing(self, loop: ir.Loop, path: _Path) -> Iterator[ir.Variable]:
        """Those that the loop assigns and may leave different between work-items."""
        assigned = self._loops(loop).assigned
        always = {*unconditional(loop.body), *unconditional(loop.step)}
        for node in (n for part in loop.children() for n in part.walk()):
            if isinstance(node, ir.Assign) and (variable := root(node.target)):
                named = {n.variable for n in node.walk() if isinstance(n, ir.Ref)}
                is_start = loop.start is not None and node in set(loop.start.walk())
                is_plain = not any(isinstance(n, ir.Call | ir.Deref) for n in node.walk())
                same = not any(_varies(self._variable(v, path)) for v in named)
                if not is_start and not (
                    node in always and is_plain and same and named & assigned == {variable}
                ):
                    yield variable
            elif isinstance(node, ir.AddressOf) and (variable := root(node.place)):
                yield variable

    # Expressions

    def _variable(self, variable: ir.Variable, path: _Path) -> _Value:
        if variable in path.values:
            return path.values[variable]
        if variable in self._params and getattr(variable.type, "space", "") == "local":
            return _Pointer(variable, 0)
        return self._uniform.setdefault(variable, Atom(False))

    def _number(self, expr: ir.Expr, path: _Path) -> Term:
        return Atom(True) if isinstance(value := self._value(expr, path), _Pointer) else value

    def _value(self, expr: ir.Expr, path: _Path) -> _Value:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise RecursionError
        match expr:
            case ir.Const(value=int(number)):
                return number
            case ir.Ref() if expr.variable.space != "local":
                return self._variable(expr.variable, path)
            case ir.Ref() | ir.Deref() | ir.Member() | ir.Swizzle():
                address = self._address(expr, path)
                self._touch(address, "read", expr, expr.type.size, path)
                return Atom(_varies(address))
            case ir.AddressOf():
                if (variable := root(expr.place)) and variable.space == "private":
                    path.values[variable] = Atom(True)
                return self._address(expr.place, path)
            case ir.Cast():
                return self._value(expr.operand, path)
            case ir.Unary(op="!" | "-"):
                operand = self._number(expr.operand, path)
                return Op("==", operand, 0) if expr.op == "!" else Op("-", 0, operand)
            case ir.Binary(op="&&" | "||"):
                left = self._number(expr.left, path)
                rest = path.under(left if expr.op == "&&" else Op("==", left, 0))
                return Op(expr.op, left, self._number(expr.right, rest))
            case ir.Binary():
                a, b = self._value(expr.left, path), self._value(expr.right, path)
                return b if expr.op == "," else _combined(expr.op, a, b, expr.left)
            case ir.Select():
                test = self._number(expr.condition, path)
                x = self._value(expr.if_true, path.under(test))
                return _either(test, x, self._value(expr.if_false, path.under(Op("==", test, 0))))
            case ir.Assign():
                return self._assign(expr, path)
            case ir.Call():
                return self._call(expr, path)
        parts = [self._value(part, path) for part in expr.children() if isinstance(part, ir.Expr)]
        return Atom(any(map(_varies, parts)))

    def _assign(self, expr: ir.Assign, path: _Path) -> _Value:
        target, value = expr.target, self._value(expr.value, path)
        if isinstance(target, ir.Ref) and target.variable.space == "private":
            old = self._variable(target.variable, path)
            new = _combined(expr.op, old, value, target) if expr.op else value
            path.values[target.variable] = new
            return old if expr.gives_old else new
        address = self._address(target, path)
        for kind in ("read", "write") if expr.op else ("write",):
            self._touch(address, kind, target, target.type.size, path)
        if (variable := root(target)) and variable.space == "private":
            path.values[variable] = Atom(True)
        return Atom(True)

    def _address(self, place: ir.Expr, path: _Path) -> _Value:
        """Outside local memory, only whether it differs between work-items matters."""
        match place:
            case ir.Ref() if place.variable.space == "local":
                return _Pointer(place.variable, 0)
            case ir.Deref():
                address = self._value(place.pointer, path)
                is_lost = _space(place) == "local" and not isinstance(address, _Pointer)
                return _Pointer(None, Atom(True)) if is_lost else address
            case ir.Member() | ir.Swizzle():
                base = self._address(place.base, path)
                at = place.field.offset if isinstance(place, ir.Member) else place.indices[0]
                at *= 1 if isinstance(place, ir.Member) else place.type.size // len(place.indices)
                return (
                    base._replace(offset=Op("+", base.offset, at))
                    if isinstance(base, _Pointer)
                    else base
                )
        return Atom(_varies(self._value(place, path)))

    def _call(self, call: ir.Call, path: _Path) -> _Value:
        args = [self._value(arg, path) for arg in call.args]
        if (callee := self._module.functions.get(call.function)) is not None:
            return self.run(
                callee, _Path(dict(zip(callee.params, args, strict=False)), path.conditions)
            )
        if is_barrier(call) or _SYNCHRONISES.fullmatch(call.name):
            self._open, self._barriers = {}, self._barriers + 1
        elif vector := _VECTOR_ACCESS.fullmatch(call.name):
            count = int(vector[2] or 1)
            address = _combined("+", args[-1], Op("*", count, _term(args[-2])), call.args[-1])
            size = count * getattr(call.args[-1].type, "target", call.type).size
            self._touch(address, "read" if vector[1] == "load" else "write", call, size, path)
        elif not call.name.startswith("async_"):
            kind = "atomic" if _ATOMIC.fullmatch(call.name) else "write"
            for arg, address in zip(call.args, args, strict=True):
                self._touch(address, kind, call, getattr(arg.type, "target", arg.type).size, path)
        match call.name, args:
            case (("get_local_id" | "get_global_id" | "get_local_size") as name, [0 | 1 | 2 as d]):
                if name == "get_global_id":
                    return Op("+", self._uniform.setdefault((name, d), Atom(False)), IDS[d])
                return IDS[d] if name == "get_local_id" else SIZES[d]
            case (("mul24" | "mad24"), [a, b, *rest]):
                return Op("+", Op("*", _term(a), _term(b)), _term(rest[0]) if rest else 0)
        has_pointer = any(isinstance(arg.type, Pointer) for arg in call.args)
        is_id = call.name.endswith("_id") and call.name != "get_group_id"
        if is_id or has_pointer or any(map(_varies, args)):
            return Atom(True)
        return self._uniform.setdefault((call.name, *args), Atom(False))

    def _touch(self, address: _Value, kind: str, node: ir.Node, size: int, path: _Path) -> None:
        if not isinstance(address, _Pointer):
            return
        conditions = tuple(dict.fromkeys((*address.conditions, *path.conditions)))
        new = _Access(address.array, kind, Place(address.offset, size, conditions), node)
        if new in self._open:
            return
        for old in self._open:
            if old.kind != kind and (old.array is new.array or None in (old.array, new.array)):
                self._pairs += 1
                if self._pairs > _MAX_PAIRS:
                    raise RecursionError
                # Each work-item's own cell is told from a shared one without knowing the group.
                is_own = old.node is node or old.place.offset == address.offset
                if neighbours_meet(old.place, new.place, self._dimensions, is_own):
                    array = new.array or old.array
                    raise _Found(f"'{array.name}'" if array else "local memory")
        self._open[new] = None


def _term(value: _Value) -> Term:
    return value.offset if isinstance(value, _Pointer) else value


def _varies(value: _Value) -> bool:
    return varies(_term(value))


def _either(test: Term, a: _Value, b: _Value) -> _Value:
    unknown = Atom(varies(test) or _varies(a) or _varies(b))
    arrays = {value.array for value in (a, b) if isinstance(value, _Pointer)}
    return _Pointer(arrays.pop() if len(arrays) == 1 else None, unknown) if arrays else unknown


def _moved(value: _Value, steps: Term, variable: ir.Variable) -> _Value:
    return _combined("+", value, steps, ir.Ref(variable.type, variable))


def _combined(op: str, a: _Value, b: _Value, left: ir.Expr) -> _Value:
    if isinstance(a, _Pointer) and isinstance(left.type, Pointer) and not isinstance(b, _Pointer):
        if op not in ("+", "-"):
            return Atom(True)
        array = left.place.type if isinstance(left, ir.AddressOf) else None
        is_subscript = op == "+" and isinstance(array, ArrayOf) and array.count
        inside = (Op(">=", b, 0), Op("<", b, getattr(array, "count", 0))) if is_subscript else ()
        offset = Op(op, a.offset, Op("*", b, left.type.target.size))
        return _Pointer(a.array, offset, a.conditions + inside)
    result = Op(op, _term(a), _term(b))
    is_integer = isinstance(left.type, Scalar) and left.type.kind != "f"
    is_small = sum(1 for _ in atoms(result)) <= _MAX_ATOMS
    return result if is_integer and is_small else Atom(varies(result))
