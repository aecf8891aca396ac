"""Evaluating expressions for the running lanes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetsched.kernel import ir
from hetsched.kernel.lanes import arithmetic, builtins
from hetsched.kernel.lanes.arithmetic import Value, convert, dtype_of, from_bytes, stack, to_bytes
from hetsched.kernel.lanes.sample import Mask
from hetsched.kernel.lanes.state import State
from hetsched.kernel.types import ArrayOf, Pointer, Scalar, Struct, Vector

_Caller = Callable[[ir.Call, list[Value], Mask], Value]


class Evaluator:
    """`call` runs one of the program's own functions."""

    def __init__(self, state: State, call: _Caller) -> None:
        self._state = state
        self._call_own = call
        self._pending = {declared.variable: declared for declared in state.module.constants}
        self.line = 0
        self._methods: dict[type, Callable[[Any, Mask], Value]] = {
            ir.Const: self._const,
            ir.Ref: self._read,
            ir.Deref: self._read,
            ir.Member: self._read,
            ir.Swizzle: self._read,
            ir.Unary: lambda e, m: arithmetic.unary(e.op, self.value(e.operand, m), e.type),
            ir.Binary: self._binary,
            ir.Assign: self._assign,
            ir.Select: self._select,
            ir.Cast: self._cast,
            ir.Call: self._call,
            ir.AddressOf: lambda e, m: self._address(e.place, m),
            ir.Compose: self._compose,
            ir.Unknown: self._unknown,
        }

    def value(self, expr: ir.Expr, mask: Mask) -> Value:
        self._state.steps += 1
        return self._methods[type(expr)](expr, mask)

    def test(self, expr: ir.Expr, mask: Mask, line: int) -> Value:
        """Which lanes find it true."""
        value = self.value(expr, mask)
        if value is None:
            self._state.lacks_data(line, "a condition depends on unknown data; half pass it")
            return self._state.random.random(len(mask.on)) < 0.5
        return value != 0

    def _const(self, expr: ir.Const, mask: Mask) -> Value:
        if isinstance(expr.value, str):
            return None
        try:
            return dtype_of(expr.type).type(expr.value)
        except (OverflowError, ValueError):
            return convert(np.array(expr.value), expr.type)

    def _unknown(self, expr: ir.Unknown, mask: Mask) -> Value:
        what = f"a construct that is not modelled ({expr.what}) was left out"
        self._state.doubt(expr.line or self.line, what)

    # Places

    def _in_memory(self, place: ir.Expr) -> bool:
        while isinstance(place, ir.Member | ir.Swizzle):
            if isinstance(place, ir.Swizzle) and len(place.indices) > 1:
                return False
            place = place.base
        if isinstance(place, ir.Ref):
            if (declared := self._pending.pop(place.variable, None)) and declared.value:
                everyone = self._state.sample.everyone
                self._state.declare(place.variable, self.value(declared.value, everyone), everyone)
            return self._state.in_memory(place.variable)
        return isinstance(place, ir.Deref)

    def _address(self, place: ir.Expr, mask: Mask) -> Value:
        if isinstance(place, ir.Deref):
            self.line = place.line
            return self.value(place.pointer, mask)
        if not self._in_memory(place):
            return None
        if isinstance(place, ir.Ref):
            return self._state.block_of(place.variable).base
        assert isinstance(place, ir.Member | ir.Swizzle)
        base = self._address(place.base, mask)
        inner = (
            place.field.offset
            if isinstance(place, ir.Member)
            else place.indices[0] * place.type.size
        )
        return None if base is None else base + inner

    def _read(self, place: ir.Expr, mask: Mask) -> Value:
        if self._in_memory(place):
            return self._state.load(place, self._address(place, mask), place.type, mask, self.line)
        if isinstance(place, ir.Ref):
            return self._state.get(place.variable)
        assert isinstance(place, ir.Member | ir.Swizzle)
        if (whole := self.value(place.base, mask)) is None:
            return None
        if isinstance(place, ir.Member):
            return from_bytes(whole[place.field.offset :][: place.type.size], place.type)
        parts = whole.take(place.indices, axis=0, mode="clip")
        return parts if len(parts) > 1 else parts[0] if parts.size > 1 else parts[0, 0]

    def _assign(self, expr: ir.Assign, mask: Mask) -> Value:
        state, place = self._state, expr.target
        value, old = self.value(expr.value, mask), None
        in_memory = self._in_memory(place)
        address = self._address(place, mask) if in_memory else None
        if expr.op:
            old = (
                state.load(place, address, place.type, mask, self.line)
                if in_memory
                else self.value(place, mask)
            )
            value = self._combine(expr, old, value, mask)
        value = convert(value, place.type)
        if in_memory:
            state.store(place, address, value, place.type, mask, self.line)
        else:
            self._write(place, value, mask)
        return old if expr.gives_old else value

    def _combine(self, expr: ir.Assign, old: Value, value: Value, mask: Mask) -> Value:
        if isinstance(expr.type, Pointer):
            step = arithmetic.step_of(expr.type) * (-1 if expr.op == "-" else 1)
            return self._state.advance(old, value, step, mask, self.line)
        if old is None or value is None:
            return None
        if expr.op not in ("<<", ">>"):
            # The value already has the type of the computation, except for the 1 of `++`.
            floats = old.dtype.kind == "f" and value.dtype.kind != "f"
            common = (
                old.dtype
                if floats or (old.itemsize > value.itemsize and value.dtype.kind != "f")
                else value.dtype
            )
            old, value = old.astype(common), value.astype(common)
        return arithmetic.binary(expr.op, old, value, expr.type)

    def _write(self, place: ir.Expr, value: Value, mask: Mask) -> None:
        if self._in_memory(place):
            self._state.store(place, self._address(place, mask), value, place.type, mask, self.line)
        elif isinstance(place, ir.Ref):
            self._state.set(place.variable, value, mask)
        elif isinstance(place, ir.Swizzle):
            whole = None if value is None else self.value(place.base, mask)
            if whole is not None:
                rows = list(whole)
                for index, row in zip(place.indices, stack([value]), strict=False):
                    rows[index : index + 1] = [row] * (index < len(rows))
                whole = stack(rows)
            self._write(place.base, whole, mask)

    # Operators

    def _binary(self, expr: ir.Binary, mask: Mask) -> Value:
        left = self.value(expr.left, mask)
        if expr.op in ("&&", "||") and isinstance(expr.type, Scalar):
            undecided = mask if left is None else mask.only((left != 0) == (expr.op == "&&"))
            if undecided is None:
                return convert(left != 0, expr.type)
            return arithmetic.binary(expr.op, left, self._part(expr.right, undecided), expr.type)
        right = self.value(expr.right, mask)
        if expr.op == ",":
            return right
        if isinstance(expr.left.type, Pointer) and expr.op in ("+", "-"):
            step = arithmetic.step_of(expr.left.type)
            if isinstance(expr.right.type, Pointer):
                return None if left is None or right is None else (left - right) // step
            return self._state.advance(
                left, right, step if expr.op == "+" else -step, mask, self.line
            )
        if expr.op in ("/", "%") and getattr(expr.type, "kind", "f") != "f":
            self._state.note_division(left, right, mask)
        return arithmetic.binary(expr.op, left, right, expr.type)

    def _part(self, expr: ir.Expr, mask: Mask) -> Value:
        self._state.executed[expr].append(mask.tally)
        return self.value(expr, mask)

    def _select(self, expr: ir.Select, mask: Mask) -> Value:
        condition = self.value(expr.condition, mask)
        masks: tuple[Mask | None, ...] = (mask, mask)
        if condition is not None and condition.ndim == 2:
            condition = condition.astype(f"i{condition.itemsize}") < 0
        elif condition is not None:
            masks = (mask.only(condition != 0), mask.only(condition == 0))
        arms = zip((expr.if_true, expr.if_false), masks, strict=True)
        values = [convert(self._part(arm, lanes), expr.type) for arm, lanes in arms if lanes]
        if len(values) == 1 or (condition is None and isinstance(expr.type, Pointer)):
            return values[0]
        if condition is None or values[0] is None or values[1] is None:
            return None
        return np.where(condition, *values)

    def _cast(self, expr: ir.Cast, mask: Mask) -> Value:
        value = self.value(expr.operand, mask)
        if expr.bits and value is not None:
            return from_bytes(to_bytes(value, expr.type.size), expr.type)
        return convert(value, expr.type)

    def _call(self, expr: ir.Call, mask: Mask) -> Value:
        args = [self.value(arg, mask) for arg in expr.args]
        self.line = expr.line
        if expr.function in self._state.module.functions:
            return self._call_own(expr, args, mask)
        return builtins.call(self._state, expr, args, mask)

    def _compose(self, expr: ir.Compose, mask: Mask) -> Value:
        type, steps = expr.type, self._state.steps
        parts = [self.value(part, mask) for part in expr.parts]
        if not parts:
            return arithmetic.zero(type)
        if any(part is None for part in parts):
            return None
        if isinstance(type, Vector):
            rows = stack([part.astype(dtype_of(type)) for part in parts])
            return rows[np.arange(type.count) % len(rows)]
        if not isinstance(type, ArrayOf | Struct):
            return convert(parts[0], type)
        if isinstance(type, ArrayOf) and all(not part.ndim for part in parts):
            self._state.steps = steps + len(parts) // 16  # tables are common, and quick
            return to_bytes(np.array(parts)[:, None], type.size)
        sizes = [part.type.size for part in expr.parts]
        if isinstance(type, Struct) and not type.union:
            starts = [field.offset for field in type.fields] + [type.size]
            sizes[: len(type.fields)] = np.diff(starts).tolist()[: len(sizes)]
        return to_bytes(stack(list(map(to_bytes, parts, sizes))), type.size)
