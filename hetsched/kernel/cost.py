"""The operations that a compiler would leave, given how often each statement ran.

Values are numbered as a compiler does it. What is constant or was computed before costs
nothing, and what does not change in a loop is paid for once on entering it. Calls are inlined,
and short loops of a constant length are unrolled.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hetsched.kernel import ir
from hetsched.kernel.counts import INDEX_SLOTS, MAX_UNROLLED_TRIPS, OPERATIONS
from hetsched.kernel.loops import LoopReader, changes, is_barrier, root, uncast
from hetsched.kernel.operations import CPU_LATENCY, call_cost, flops_of, operator_cost
from hetsched.kernel.types import ArrayOf, Pointer, Struct

UNROLLED_BY = 4
"""Compilers overlap about so many rounds of a simple loop."""
MOST_OVERLAPPED = 16
"""Rounds of unrolled loops whose loads are in flight together. More would need more registers."""
_MOST_INLINED = 5000
"""Calls. Only a program that is refused for its number of steps comes near it."""
_NOTHING = np.zeros(4)
_CONSTANT = -1
_OWN_IDS = ("get_global_id", "get_local_id")


@dataclass(eq=False)
class _Value:
    level: int = 0
    """The depth of the innermost loop in which it changes."""
    linear: bool = True
    """Loops change it only through their counters."""
    base: object = None
    """For a pointer: what it points into."""
    run: int = -1
    """The straight run of code that computed it. The depths below count within that."""
    depths: tuple[float, ...] = (0, 0, 0)
    """Operations, global loads and local loads on the longest path to it."""
    carried: float = -1
    """CPU cycles since a value of the last round; negative if it needs none."""
    product: bool = False
    folded: bool = False
    """It is a constant once loops are unrolled."""
    uniform: bool = True
    """All of a group's work-items have the same."""


class _Nest(NamedTuple):
    """One loop around the code being read."""

    entries: np.ndarray
    trips: float
    unrolled: bool


class Seen(NamedTuple):
    """What a compiler makes of one access."""

    kept: float = 1.0
    """For a load, the share of its executions that remain once it is hoisted or found again."""
    looped: bool = False
    unrolled: int = 0
    """So many of the loops around it are unrolled, counted from the innermost."""
    unchanged: int = 0
    """In so many of those, nothing is stored to its array."""


@dataclass
class Costs:
    """Sums of tallies."""

    totals: defaultdict[str, np.ndarray] = field(default_factory=lambda: defaultdict(_NOTHING.copy))
    """By class of operation, and `flops`, `looped`, `chain`, `carried`, `global`, `local`."""
    accesses: dict[tuple[ir.Node, tuple[ir.Call, ...]], Seen] = field(default_factory=dict)
    """By place, and the calls that lead there."""
    guards_results: bool = False
    """An unrolled loop stores each of several results under a condition of its own."""


def costs_of(
    module: ir.Module, kernel: ir.Function, loops: LoopReader, ran: Mapping[object, np.ndarray]
) -> Costs:
    """`ran` has a tally for each statement, and for each function of how often it was entered."""
    costs = Costs()
    for name in OPERATIONS:
        costs.totals[name] = _NOTHING.copy()
    _Walker(module, costs, loops, ran).kernel(kernel)
    return costs


class _Walker:
    def __init__(
        self, module: ir.Module, costs: Costs, loops: LoopReader, ran: Mapping[object, np.ndarray]
    ) -> None:
        self._module, self._costs, self._loops, self._ran = module, costs, loops, ran
        self._weight = _NOTHING
        self._share: Any = 1.0
        """Of the present function's executions, those that come from this call."""
        self._calls: tuple[ir.Call, ...] = ()
        self._inlined = 0
        self._result: _Value | None = None
        self._nests: list[_Nest] = []
        self._overlap = 1.0
        self._guarded = False
        self._variables: dict[object, _Value] = {}
        """Also the state of each array's contents, under its base."""
        self._known: dict[object, _Value] = {}
        self._runs = itertools.count()
        self._run = next(self._runs)
        self._deepest = [0.0, 0.0, 0.0, 0.0]

    def kernel(self, function: ir.Function) -> None:
        for param in function.params:
            self._variables[param] = _Value(base=("in", param))
        self._statement(function.body)
        self._end_run()

    @property
    def _unrolled(self) -> bool:
        return bool(self._nests) and self._nests[-1].unrolled

    def _times(self, node: object) -> Any:
        return self._ran.get(node, _NOTHING) * self._share

    # Statements

    def _statement(self, node: ir.Node | None) -> None:
        if isinstance(node, ir.Block):
            for part in node.body:
                self._statement(part)
        elif node in self._ran:
            self._weight = self._times(node)
            match node:
                case ir.Expr():
                    self._value(node)
                case ir.Declare():
                    fresh = self._fresh() if node.value is None else self._value(node.value)
                    self._variables[node.variable] = fresh
                case ir.Return(value=ir.Expr() as value):
                    returned = self._value(value)
                    self._result = self._fresh() if self._result else returned
                case ir.If():
                    self._branch(node.condition, [node.then, node.otherwise])
                case ir.Switch():
                    self._branch(node.value, [ir.Block((part,)) for part in node.body.body])
                case ir.Loop():
                    self._loop(node)

    def _branch(self, condition: ir.Expr, arms: Sequence[ir.Node | None]) -> None:
        weight = self._weight
        self._charge("branch", 1, test := self._value(condition))
        self._end_run()
        guarded, self._guarded = self._guarded, not test.folded and self._rounds_unrolled() > 1
        before, known, changed = self._variables, self._known, set()
        for arm in filter(None, arms):
            self._variables, self._known = dict(before), dict(known)
            self._statement(arm)
            self._end_run()
            changed |= {
                key for key, value in self._variables.items() if before.get(key) is not value
            }
        self._variables, self._known, self._weight = before, known, weight
        self._guarded = guarded
        self._forget(changed)

    def _loop(self, loop: ir.Loop) -> None:
        facts, weight = self._loops(loop), self._weight
        self._statement(loop.start)
        self._end_run()
        known, overlap = dict(self._known), self._overlap
        trips = float(self._times(loop.condition)[0] / weight[0]) if weight[0] else 0.0
        self._nests.append(_Nest(weight, trips, self._is_unrolled(loop, trips)))
        if any(map(is_barrier, loop.body.walk())):
            self._overlap = 1.0
        elif self._unrolled:
            self._overlap = min(overlap * max(trips, 1.0), MOST_OVERLAPPED)
        else:
            self._overlap = UNROLLED_BY if facts.straight and facts.counter else 1.0
        changed = self._changed_by(loop)
        uniform = {variable for variable in facts.inductions if self._variable(variable).uniform}
        self._forget(changed)
        for variable in changed:
            value = self._variables[variable]
            if variable in facts.inductions:
                value.uniform = variable in uniform
                is_counter = facts.counter is not None and variable is facts.counter.variable
                value.linear, value.folded = True, is_counter and self._unrolled
            elif isinstance(variable, ir.Variable):
                value.carried, value.run = 0, self._run
        if loop.condition is not None and loop.condition in self._ran:
            self._weight = self._times(loop.condition)
            self._charge("branch", 1, self._value(loop.condition))
        self._statement(loop.body)
        self._statement(loop.step)
        self._end_run()
        self._nests.pop()
        self._known, self._overlap, self._weight = known, overlap, weight
        self._forget(changed)

    def _is_unrolled(self, loop: ir.Loop, trips: float) -> bool:
        counter = (facts := self._loops(loop)).counter
        if counter is None or not trips or facts.exits or loop.unroll is False:
            return False
        nodes = list(counter.bound.walk())
        if any(
            isinstance(n, ir.Deref) or getattr(n, "name", "min") not in ("min", "max")
            for n in nodes
        ):
            return False
        named = [counter.variable, *(n.variable for n in nodes if isinstance(n, ir.Ref))]
        fixed = all(_is_fixed(self._variable(variable)) for variable in named)
        return fixed and bool(loop.unroll or trips <= MAX_UNROLLED_TRIPS * 1.001)

    def _unrolled_nests(self) -> list[_Nest]:
        """From the innermost, up to the first that is not."""
        return list(itertools.takewhile(lambda nest: nest.unrolled, reversed(self._nests)))

    def _rounds_unrolled(self) -> float:
        return math.prod(nest.trips for nest in self._unrolled_nests())

    def _changed_by(self, loop: ir.Loop) -> set[object]:
        changed: set[object] = set(
            changes(ir.Block(tuple(filter(None, (loop.body, loop.step, loop.condition)))))
        )
        for node in loop.body.walk():
            if isinstance(node, ir.Assign) and root(node.target) is None:
                named = (n.variable for n in node.target.walk() if isinstance(n, ir.Ref))
                changed |= {
                    self._variable(v).base for v in named if isinstance(v.type, Pointer | ArrayOf)
                }
            elif is_barrier(node) or (isinstance(node, ir.Call) and _takes_pointers(node)):
                changed.add("memory")
        return changed

    def _forget(self, keys: set[object]) -> None:
        for key in keys:
            old = self._variables.get(key)
            self._variables[key] = self._fresh(old and old.base)

    def _fresh(self, base: object = None) -> _Value:
        return _Value(len(self._nests), linear=False, base=base, uniform=False)

    def _end_run(self) -> None:
        (alu, far, near, carried), overlap = self._deepest, self._overlap
        totals = self._costs.totals
        if alu or far or near:
            totals["chain"] += self._weight * max(
                alu / overlap, alu and (carried > 0 or not self._unrolled)
            )
            totals["global"] += self._weight * far / overlap
            totals["local"] += self._weight * near / overlap
            totals["carried"] += self._weight * carried * (not self._unrolled)
        self._deepest = [0.0, 0.0, 0.0, 0.0]
        self._run = next(self._runs)

    # Expressions

    def _variable(self, variable: ir.Variable) -> _Value:
        if variable not in self._variables:
            constant = variable.space == "constant" and not isinstance(variable.type, ArrayOf)
            self._variables[variable] = _Value(_CONSTANT if constant else 0)
        value = self._variables[variable]
        if isinstance(variable.type, ArrayOf | Struct) and value.base is None:
            value.base = ("in", variable)
        return value

    def _value(self, expr: ir.Expr) -> _Value:
        match expr:
            case ir.Const():
                return self._known.setdefault((expr.value, expr.type), _Value(_CONSTANT))
            case ir.Ref():
                return self._variable(expr.variable)
            case ir.Deref() | ir.Member() | ir.Swizzle():
                return self._load(expr)
            case ir.AddressOf():
                return self._address(expr.place)
            case ir.Assign():
                return self._assign(expr)
            case ir.Call():
                return self._call(expr)
            case ir.Binary(op=","):
                self._value(expr.left)
                return self._value(expr.right)
        lazy = isinstance(expr, ir.Select) or getattr(expr, "op", "") in ("&&", "||")
        parts = [part for part in expr.children() if isinstance(part, ir.Expr)]
        inputs = [self._part(p) if lazy and i else self._value(p) for i, p in enumerate(parts)]
        return self._apply(expr, getattr(expr, "op", type(expr).__name__), inputs)

    def _part(self, expr: ir.Expr) -> _Value:
        """One that only some lanes evaluate."""
        outer, known = self._weight, dict(self._known)
        self._weight = self._times(expr)
        value = self._value(expr)
        self._weight, self._known = outer, known
        return value

    def _apply(self, expr: ir.Expr, op: str, inputs: Sequence[_Value]) -> _Value:
        self._costs.totals["flops"] += self._weight * flops_of(expr, op)
        key = (op, expr.type, *inputs)
        if key in self._known:
            return self._known[key]
        by_constant = len(inputs) > 1 and inputs[1].level == _CONSTANT
        kind, count = (
            call_cost(expr) if isinstance(expr, ir.Call) else operator_cost(expr, op, by_constant)
        )
        if op in ("+", "-") and kind in ("float", "double") and any(v.product for v in inputs):
            next(value for value in inputs if value.product).product = False
            count = 0  # fused with the multiplication, which has been paid for
            latency = CPU_LATENCY[kind]
        else:
            latency = (
                CPU_LATENCY[kind] * bool(count) * (3 if op == "*" and kind == "integer" else 1)
            )
        value = self._known[key] = self._derived(inputs, (bool(count), 0, 0), latency)
        value.linear &= (
            op in ("+", "-", "*", "<<", "Cast", "<", "<=", ">", ">=", "!=") and kind == "integer"
        )
        value.folded = bool(inputs) and all(map(_is_fixed, inputs))
        value.product = op == "*" and kind in ("float", "double")
        if isinstance(expr.type, Pointer) and inputs:
            value.base = inputs[0].base
        self._charge(kind, count, value)
        if count and (isinstance(expr, ir.Cast) or op.startswith("convert_")):
            self._costs.totals["conversions"] += self._paid(value) * count
        return value

    def _derived(self, inputs: Sequence[_Value], adds: tuple[float, ...], latency: float) -> _Value:
        level = max((value.level for value in inputs), default=0)
        linear = all(value.linear or value.level < level for value in inputs)
        uniform = all(value.uniform for value in inputs)
        if level == _CONSTANT or level < len(self._nests):
            return _Value(level, linear, uniform=uniform)
        near = [value for value in inputs if value.run == self._run]
        depths = tuple(
            max((v.depths[i] for v in near), default=0) + add for i, add in enumerate(adds)
        )
        carried = max((value.carried for value in near), default=-1)
        carried += latency * (carried >= 0)
        self._deepest = list(map(max, self._deepest, (*depths, 0)))
        return _Value(level, linear, None, self._run, depths, carried, uniform=uniform)

    def _paid(self, value: _Value) -> np.ndarray:
        """How often a value is computed."""
        if _is_fixed(value):
            return _NOTHING
        hoisted = value.level < len(self._nests)
        return (
            np.minimum(self._weight, self._nests[value.level].entries) if hoisted else self._weight
        )

    def _charge(self, kind: str, count: float, value: _Value) -> None:
        if 0 < value.level <= len(self._nests) and value.linear and kind in ("integer", "branch"):
            count *= not self._nests[value.level - 1].unrolled  # it becomes an offset
            kind = "index" if value.level == len(self._nests) else kind
        if count:
            paid = self._paid(value) * count
            self._costs.totals[kind] += paid
            if value.uniform and kind in ("integer", "index", "branch"):
                self._costs.totals["uniform"] += paid * (INDEX_SLOTS if kind == "index" else 1)
            if self._nests and kind in ("float", "double", "integer"):
                self._costs.totals["looped"] += paid

    def _address(self, place: ir.Expr) -> _Value:
        if isinstance(place, ir.Deref):
            return self._value(place.pointer)
        if isinstance(place, ir.Member | ir.Swizzle):
            whole = self._address(place.base)
            part = place.field if isinstance(place, ir.Member) else place.indices
            return self._known.setdefault((part, whole), replace(whole))
        if isinstance(place, ir.Ref):
            return self._known.setdefault(
                ("&", place.variable), _Value(base=("in", place.variable))
            )
        return self._value(place)

    def _load(self, place: ir.Expr, address: _Value | None = None) -> _Value:
        space = _space(place)
        if not space:
            assert isinstance(place, ir.Member | ir.Swizzle)
            whole = self._value(place.base)
            part = place.field if isinstance(place, ir.Member) else place.indices
            return self._known.setdefault(("part", part, whole), replace(whole, product=False))
        address = address or self._address(place)
        inputs = [
            address,
            *(self._variables.setdefault(k, _Value()) for k in (address.base, "memory")),
        ]
        key = ("load", place.type, *inputs)
        paid = _NOTHING
        if key not in self._known:
            adds = (0, space in ("global", "constant", "generic"), space == "local")
            value = self._known[key] = self._derived(inputs, adds, CPU_LATENCY["load"])
            value.linear, value.level = False, max(value.level, 0)
            paid = self._paid(value)
        kept = float(paid[0] / self._weight[0]) if self._weight[0] else 1.0
        self._note_access(place, kept, len(self._nests) - max(v.level for v in inputs[1:]))
        return self._known[key]

    def _note_access(self, node: ir.Node, kept: float = 1.0, unchanged: int = 0) -> None:
        unrolled = len(self._unrolled_nests())
        seen = Seen(kept, bool(self._nests), unrolled, max(min(unchanged, unrolled), 0))
        self._costs.accesses[node, self._calls] = seen

    def _assign(self, expr: ir.Assign) -> _Value:
        place, value = expr.target, self._value(expr.value)
        address = self._address(place) if _space(place) else None
        old = value
        if expr.op:
            old = self._load(place, address) if address else self._value(place)
            value = self._apply(expr, expr.op, [old, value])
        if address is not None:
            if not expr.op:
                self._note_access(place)
            self._costs.guards_results |= self._guarded and _space(place) == "global"
            contents = self._variables[address.base] = self._fresh()
            memory = self._variables.setdefault("memory", _Value())
            self._known["load", place.type, address, contents, memory] = value
        elif (variable := root(place)) is not None:
            self._variables[variable] = (
                value if isinstance(uncast(place), ir.Ref) else self._fresh()
            )
            if value.run == self._run:
                self._deepest[3] = max(self._deepest[3], value.carried)
        return old if expr.gives_old else value

    def _call(self, call: ir.Call) -> _Value:
        inputs = [self._value(arg) for arg in call.args]
        if is_barrier(call):
            self._costs.totals["barrier"] += self._weight
            self._end_run()
        elif call.function:
            if (result := self._inline(call, inputs)) is not None:
                return result
        elif call.name.startswith("get_"):
            return self._known.setdefault(
                (call.name, *inputs), _Value(uniform=call.name not in _OWN_IDS)
            )
        elif not _takes_pointers(call) and "_image" not in call.name:
            return self._apply(call, call.name, inputs)
        self._note_access(call)
        reads = not call.function and call.name.startswith(("vload", "read_image", "atom"))
        if is_barrier(call) or (_takes_pointers(call) and not call.name.startswith("vload")):
            self._forget({"memory"})
        near = any(getattr(arg.type, "space", "") == "local" for arg in call.args)
        return self._derived([*inputs, self._fresh()], (0, reads and not near, reads and near), 0)

    def _inline(self, call: ir.Call, inputs: Sequence[_Value]) -> _Value | None:
        callee = self._module.functions.get(call.function)
        self._inlined += 1
        if callee not in self._ran or call in self._calls or self._inlined > _MOST_INLINED:
            return None
        assert callee is not None
        outer, entries = (self._share, self._calls, self._result, self._weight), self._ran[callee]
        self._share = self._weight / np.where(entries > 0, entries, 1)
        self._calls, self._result = (*self._calls, call), None
        self._variables.update(zip(callee.params, inputs, strict=False))
        self._statement(callee.body)
        result = self._result or self._fresh()
        self._share, self._calls, self._result, self._weight = outer
        return result


def _is_fixed(value: _Value) -> bool:
    return value.folded or value.level == _CONSTANT


def _takes_pointers(call: ir.Call) -> bool:
    return any(isinstance(arg.type, Pointer) for arg in call.args)


def _space(place: ir.Expr) -> str:
    """Empty for a place that is a variable, or part of one."""
    while isinstance(place, ir.Member | ir.Swizzle):
        place = place.base
    return getattr(place.pointer.type, "space", "generic") if isinstance(place, ir.Deref) else ""
