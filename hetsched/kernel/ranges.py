"""Follows a kernel for all of a launch's work-items at once, and bounds every address.

What it finds holds on every path and for all contents of the buffers. A pointer that it cannot
follow may touch any byte of any buffer.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetsched.kernel import intervals, ir
from hetsched.kernel.intervals import Bounds, Formula, Span, between, exactly, fitted
from hetsched.kernel.paths import (
    LONG,
    NO_BUFFER,
    Address,
    State,
    Value,
    at_most,
    is_integer,
    joined,
    widened,
)
from hetsched.kernel.types import Pointer, Scalar, Type, Vector

MAX_STEPS = 50_000
"""Nodes visited before it gives up, which takes about a fifth of a second."""
ANY_BUFFER = -2
ANYWHERE = intervals.any_value(LONG)
_VECTOR_ACCESS = re.compile(r"v(load|store)(a?)(_half)?(\d*)(?:_rt[ezpn])?")
_COMPARISONS = {"<": (0, 1), "<=": (0, 0), ">": (1, 1), ">=": (1, 0)}
"""Each as `a + gap <= b`: whether the sides are swapped, and the gap."""


class Access(NamedTuple):
    """`size` bytes from `offset`, in the buffer at this position among the arguments."""

    position: int
    written: bool
    offset: Bounds
    size: int
    span: Span
    unit: int
    """It stores one element of so many bytes, at a multiple of that. 0 if that is not known."""


class Outcome(NamedTuple):
    accesses: frozenset[Access]
    stored: frozenset[tuple[int, Formula, int]]
    """What every work-item stores: the position, the offset and the size."""


class _TooHard(Exception):
    pass


def follow(
    module: ir.Module,
    kernel: ir.Function,
    integers: Mapping[int, int],
    ids: Mapping[str, Sequence[Bounds]],
    span: Span,
) -> Outcome:
    """`integers` are the arguments by position. `ids` has the answers of `get_global_id` and its
    like for each dimension."""
    values: dict[ir.Variable, Value] = {
        param: exactly(integers[i]) if i in integers else Address(i, exactly(0))
        for i, param in enumerate(kernel.params)
        if i in integers or isinstance(param.type, Pointer)
    }
    try:
        follower = _Follower(module, kernel, ids)
        end, _ = follower.run(kernel, State(values, span, frozenset()))
    except (_TooHard, RecursionError):
        anything = (Access(ANY_BUFFER, written, ANYWHERE, 1, span, 0) for written in (False, True))
        return Outcome(frozenset(anything), frozenset())
    return Outcome(frozenset(follower.accesses), end.stored if end else frozenset())


class _Follower:
    def __init__(
        self, module: ir.Module, kernel: ir.Function, ids: Mapping[str, Sequence[Bounds]]
    ) -> None:
        self.accesses: set[Access] = set()
        self._module, self._ids, self._steps = module, ids, 0
        self._left: dict[str, list[State]] = {"break": [], "continue": [], "return": []}
        self._result = ir.Variable("", kernel.result)
        nodes = [node for function in module.reachable(kernel) for node in function.body.walk()]
        cases = {case for n in nodes if isinstance(n, ir.Switch) for case in n.body.body}
        for node in nodes:
            if isinstance(node, ir.Unknown | ir.Label | ir.Case) and node not in cases:
                raise _TooHard
        places = (node.place for node in nodes if isinstance(node, ir.AddressOf))
        self._exposed = {place.variable for place in places if isinstance(place, ir.Ref)}
        """Variables that may change through a pointer."""

    def run(self, function: ir.Function, state: State) -> tuple[State | None, Value]:
        outer = self._left["return"], self._result
        self._left["return"], self._result = [], ir.Variable("", function.result)
        end = joined(self._do(function.body, state), *self._left["return"])
        value = end.values.get(self._result) if end else None
        self._left["return"], self._result = outer
        return end, value

    # Statements. Each may change the state, and returns the one after it; None if none is reached.

    def _do(self, node: ir.Node | None, state: State | None) -> State | None:
        if state is None or node is None:
            return state
        match node:
            case ir.Block():
                for part in node.body:
                    state = self._do(part, state)
            case ir.Declare():
                self._set(node.variable, self._value(node.value, state), state)
            case ir.If():
                true, false = self._branch(node.condition, state)
                return joined(self._do(node.then, true), self._do(node.otherwise, false))
            case ir.Loop():
                return self._loop(node, self._do(node.start, state))
            case ir.Switch():
                return self._switch(node, state)
            case ir.Jump():
                if node.kind == "goto":
                    raise _TooHard
                self._left[node.kind].append(state)
                return None
            case ir.Return():
                self._set(self._result, self._value(node.value, state), state)
                self._left["return"].append(state)
                return None
            case ir.Expr():
                self._value(node, state)
            case _:
                raise _TooHard
        return state

    def _loop(self, loop: ir.Loop, head: State | None) -> State | None:
        outer, left = (self._left["break"], self._left["continue"]), None
        while head is not None:
            self._left["break"], self._left["continue"] = [], []
            state: State | None = head.copy()
            if not loop.body_first:
                state, left = self._branch(loop.condition, state)
            state = joined(self._do(loop.body, state), *self._left["continue"])
            state = self._do(loop.step, state)
            if loop.body_first:
                state, left = self._branch(loop.condition, state)
            left = joined(left, *self._left["break"])
            head = state and widened(head, state)
        self._left["break"], self._left["continue"] = outer
        return left

    def _switch(self, switch: ir.Switch, entry: State) -> State | None:
        self._value(switch.value, entry)
        outer, self._left["break"], state = self._left["break"], [], None
        for part in switch.body.body:
            is_label = isinstance(part, ir.Case)
            state = joined(state, entry.copy()) if is_label else self._do(part, state)
        left, self._left["break"] = joined(state, entry, *self._left["break"]), outer
        return left

    def _branch(
        self, test: ir.Expr | None, state: State | None
    ) -> tuple[State | None, State | None]:
        """The states in which it is true, and false."""
        if state is None or test is None:
            return state, None
        match test:
            case ir.Unary(op="!") if is_integer(test.type):
                false, true = self._branch(test.operand, state)
                return true, false
            case ir.Cast(type=Scalar(kind="b")) | ir.Cast(operand=ir.Expr(type=Scalar(kind="b"))):
                return self._branch(test.operand, state)
            case ir.Binary(op="&&") if is_integer(test.type):
                first, false = self._branch(test.left, state)
                true, other = self._branch(test.right, first)
                return true, joined(false, other)
            case ir.Binary(op="||") if is_integer(test.type):
                true, first = self._branch(test.left, state)
                other, false = self._branch(test.right, first)
                return joined(true, other), false
            case ir.Binary(op="<" | "<=" | ">" | ">=" | "==" | "!="):
                return self._compare(test.op, test.left, test.right, state)
        return self._compare("!=", test, ir.Const(test.type, 0), state)

    def _compare(
        self, op: str, left: ir.Expr, right: ir.Expr, state: State
    ) -> tuple[State | None, State | None]:
        a, b = self._number(left, state), self._number(right, state)
        if a is None or b is None:
            return state, state.copy()
        changes = any(isinstance(n, ir.Assign) for side in (left, right) for n in side.walk())
        x, y = (None, None) if changes else (self._named(left), self._named(right))
        p, q = (a, x), (b, y)
        if op in _COMPARISONS:
            swapped, gap = _COMPARISONS[op]
            p, q = (q, p) if swapped else (p, q)
            return at_most(state, p, q, gap), at_most(state, q, p, 1 - gap)
        equal = at_most(at_most(state, p, q, 0), q, p, 0)
        unequal = joined(at_most(state, p, q, 1), at_most(state, q, p, 1))
        return (equal, unequal) if op == "==" else (unequal, equal)

    def _named(self, expr: ir.Expr) -> ir.Variable | None:
        if isinstance(expr, ir.Cast) and expr.type.size >= expr.operand.type.size:
            expr = expr.operand
        if isinstance(expr, ir.Ref) and is_integer(expr.type) and self._is_tracked(expr.variable):
            return expr.variable
        return None

    # Expressions

    def _is_tracked(self, variable: ir.Variable) -> bool:
        return variable.space == "private" and variable not in self._exposed

    def _set(self, variable: ir.Variable, value: Value, state: State) -> None:
        if value is None or not self._is_tracked(variable):
            state.values.pop(variable, None)
        else:
            state.values[variable] = value

    def _number(self, expr: ir.Expr, state: State) -> Bounds | None:
        return _as_number(self._value(expr, state), expr.type, state.span)

    def _value(self, expr: ir.Expr | None, state: State) -> Value:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise _TooHard
        match expr:
            case None:
                pass
            case ir.Const():
                is_known = isinstance(expr.value, int) and is_integer(expr.type)
                return exactly(int(expr.value)) if is_known else None
            case ir.Ref():
                return state.values.get(expr.variable) if self._is_tracked(expr.variable) else None
            case ir.Cast():
                return _converted(self._value(expr.operand, state), expr, state.span)
            case ir.Deref() | ir.Member() | ir.Swizzle():
                self._touch(expr, self._address(expr, state), False, state)
            case ir.AddressOf(place=ir.Swizzle()):  # a subscript, which picks among reordered lanes
                vector = self._address(expr.place, state)
                return vector and vector.moved(ANYWHERE)
            case ir.AddressOf():
                return self._address(expr.place, state)
            case ir.Assign():
                return self._assign(expr, state)
            case ir.Call():
                return self._call(expr, state)
            case ir.Select() if not isinstance(expr.condition.type, Vector):
                sides = self._branch(expr.condition, state.copy())
                return self._choose(expr, sides, (expr.if_true, expr.if_false), state)
            case ir.Binary(op="&&" | "||") if is_integer(expr.type):
                truths = ir.Const(expr.type, 1), ir.Const(expr.type, 0)
                return self._choose(expr, self._branch(expr, state.copy()), truths, state)
            case ir.Binary():
                a, b = self._value(expr.left, state), self._value(expr.right, state)
                types = expr.left.type, expr.right.type
                return b if expr.op == "," else _combined(expr.op, a, b, *types, expr.type, state)
            case ir.Unary(op="-") if is_integer(expr.type):
                value = self._value(expr.operand, state)
                return intervals.scale(value, -1) if isinstance(value, Bounds) else None
            case _:
                for part in expr.children():
                    self._do(part, state)
        return None

    def _choose(
        self, expr: ir.Expr, sides: Sequence[State | None], parts: Sequence[ir.Expr], state: State
    ) -> Value:
        result = ir.Variable("", expr.type)
        for side, part in zip(sides, parts, strict=True):
            if side is not None:
                self._set(result, self._value(part, side), side)
        state.become(joined(*sides))
        return state.values.pop(result, None)

    def _assign(self, expr: ir.Assign, state: State) -> Value:
        target, value = expr.target, self._value(expr.value, state)
        if not isinstance(target, ir.Ref):
            address = self._address(target, state)
            if expr.op:
                self._touch(target, address, False, state)
            self._touch(target, address, True, state)
            return None
        old = self._value(target, state)
        if expr.op:
            value = _combined(expr.op, old, value, target.type, expr.value.type, target.type, state)
        self._set(target.variable, value, state)
        return old if expr.gives_old else value

    def _address(self, place: ir.Expr, state: State) -> Address | None:
        match place:
            case ir.Deref():
                return self._pointer(place.pointer, state)
            case ir.Member():
                base = self._address(place.base, state)
                return base and base.moved(exactly(place.field.offset))
            case ir.Swizzle():
                return self._address(place.base, state)
            case ir.Ref():
                pass
            case _:
                self._value(place, state)
        return Address(NO_BUFFER, ANYWHERE)

    def _pointer(self, expr: ir.Expr, state: State) -> Address | None:
        if isinstance(value := self._value(expr, state), Address):
            return value
        is_own = getattr(expr.type, "space", "") in ("private", "local")
        return Address(NO_BUFFER, ANYWHERE) if is_own else None

    def _touch(self, place: ir.Expr, address: Address | None, written: bool, state: State) -> None:
        type = place.type
        is_whole = isinstance(type, Scalar) or (isinstance(type, Vector) and type.count != 3)
        unit = type.size
        while isinstance(place, ir.Swizzle):
            is_one = len(place.indices) == 1 and not isinstance(place.base, ir.Swizzle)
            place, is_whole, unit = place.base, False, unit * is_one
        self._note(address, written, place.type.size, unit, state, is_whole)

    def _note(
        self, address: Address | None, written: bool, size: int, unit: int, state: State, all: bool
    ) -> None:
        """`all` says that no byte of them is left out."""
        position, offset, grain = address or (ANY_BUFFER, ANYWHERE, 1)
        if position != NO_BUFFER:
            offset, unit = fitted(offset, LONG, state.span), unit * (not grain % (unit or 1))
            self.accesses.add(Access(position, written, offset, size, state.span, unit))
            if written and all and offset.formula:
                state.stored |= {(position, offset.formula, size)}

    def _call(self, call: ir.Call, state: State) -> Value:
        if (callee := self._module.functions.get(call.function)) is not None:
            values = [self._value(arg, state) for arg in call.args]
            for param, value in zip(callee.params, values, strict=False):
                self._set(param, value, state)
            end, result = self.run(callee, state.copy())
            state.become(end)
            return result
        if access := _VECTOR_ACCESS.fullmatch(call.name):
            self._vector_access(call, access, state)
            return None
        numbers = []
        for arg in call.args:
            if isinstance(arg.type, Pointer):
                address = self._pointer(arg, state)
                for written in (False, True):
                    self._note(address and address.moved(ANYWHERE), written, 1, 0, state, False)
            else:
                numbers.append(self._number(arg, state))
        known = [number for number in numbers if number is not None]
        if len(known) < len(call.args) or not is_integer(call.type):
            return None
        return self._built_in(call, known, state.span)

    def _built_in(self, call: ir.Call, args: list[Bounds], span: Span) -> Bounds | None:
        match call.name, args:
            case name, [dimension] if name in self._ids and dimension.constant in (0, 1, 2):
                return self._ids[name][int(dimension.lo)]
            case "min", [a, b]:
                return intervals.least(a, b, span)
            case "max", [a, b]:
                return intervals.greatest(a, b, span)
            case "clamp", [x, lo, hi]:
                return intervals.least(intervals.greatest(x, lo, span), hi, span)
            case (("mul24" | "mad24"), [a, b, *rest]):
                if all(abs(end) < 1 << 23 for factor in (a, b) for end in factor.extremes(span)):
                    return intervals.add(intervals.multiply(a, b, span), (*rest, exactly(0))[0])
        return None

    def _vector_access(self, call: ir.Call, name: re.Match[str], state: State) -> None:
        *data, index, pointer = call.args
        for value in data:
            self._value(value, state)
        steps, address = self._value(index, state), self._pointer(pointer, state)
        if not isinstance(pointer.type, Pointer):
            raise _TooHard
        unit, count = pointer.type.target.size, int(name[4] or 1)
        stride = unit * (4 if name[2] and count == 3 else count)
        offset = intervals.scale(steps, stride) if isinstance(steps, Bounds) else ANYWHERE
        address = address and address.moved(offset, stride)
        self._note(address, name[1] == "store", unit * count, unit * count, state, True)


def _as_number(value: Value, type: Type, span: Span) -> Bounds | None:
    if not isinstance(type, Scalar) or type.kind == "f":
        return None
    return fitted(value, type, span) if isinstance(value, Bounds) else intervals.any_value(type)


def _converted(value: Value, cast: ir.Cast, span: Span) -> Value:
    source, type = cast.operand.type, cast.type
    if isinstance(type, Pointer):
        return value if isinstance(value, Address) else None
    if not is_integer(type) or not is_integer(source) or getattr(type, "kind", "") == "b":
        return None
    return value if type.size <= source.size else _as_number(value, source, span)


def _combined(
    op: str, a: Value, b: Value, left: Type, right: Type, type: Type, state: State
) -> Value:
    span = state.span
    if isinstance(type, Pointer):
        # An address wraps as a long does, so an index of that size need not fit its own type.
        steps = b if right.size == 8 and isinstance(b, Bounds) else _as_number(b, right, span)
        if not isinstance(a, Address) or not isinstance(left, Pointer) or steps is None:
            return None
        size = left.target.size * (-1 if op == "-" else 1)
        return a.moved(intervals.scale(steps, size) if size else ANYWHERE, abs(size) or 1)
    x, y = _as_number(a, left, span), _as_number(b, right, span)
    if x is None or y is None or not is_integer(type) or getattr(type, "kind", "") == "b":
        return None
    if op in ("+", "-", "*"):
        x = a if isinstance(a, Bounds) and left.size >= type.size else x
        y = b if isinstance(b, Bounds) and right.size >= type.size else y
        if op == "*":
            return intervals.multiply(x, y, span)
        return intervals.add(x, y if op == "+" else intervals.scale(y, -1))
    if op in ("<<", ">>") and y.constant is not None and 0 <= y.constant < 8 * type.size:
        power = 1 << y.constant
        return (
            intervals.scale(x, power) if op == "<<" else intervals.divide(x, exactly(power), span)
        )
    if op in ("/", "%"):
        return (intervals.divide if op == "/" else intervals.remainder)(x, y, span)
    if op in ("&", "|", "^"):
        return intervals.bitwise(op, x, y, span)
    return between(0, 1) if op in (*_COMPARISONS, "==", "!=") else None
