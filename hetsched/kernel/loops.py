"""What can be told of a loop without running it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hetsched.kernel import ir
from hetsched.kernel.types import Pointer, Scalar

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!="}
_NESTED_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Count:
    """The loop runs while `value op bound`, and only `variable` changes `value`."""

    variable: ir.Variable
    value: ir.Expr
    op: str
    bound: ir.Expr
    ahead: int = 0
    """By how many steps the value tested is ahead of the variable's before the test."""


@dataclass(frozen=True, slots=True)
class LoopFacts:
    assigned: frozenset[ir.Variable]
    inductions: dict[ir.Variable, tuple[int, ir.Expr]]
    """Variables that change by the same amount each round, as a sign and that amount."""
    stepped_in_test: frozenset[ir.Variable]
    counter: Count | None
    picks_rounds: bool
    """It branches on an induction variable, so its rounds may differ."""
    exits: bool
    """It has a `break`, `return` or `goto`."""
    straight: bool
    """It has no branch, inner loop, barrier or call to the program's own functions."""
    even: bool
    """Its rounds do the same work, and leave behind only floats: one can stand for them all."""
    size: int
    """A rough cost of interpreting one round."""


def root(place: ir.Expr) -> ir.Variable | None:
    """The variable that a place is part of, if no pointer stands between."""
    while isinstance(place, ir.Member | ir.Swizzle):
        place = place.base
    return place.variable if isinstance(place, ir.Ref) else None


def changes(node: ir.Node) -> Iterator[ir.Variable]:
    """Each variable that is assigned, declared or pointed to, once for each time."""
    for part in node.walk():
        if isinstance(part, ir.Declare):
            yield part.variable
        elif (isinstance(part, ir.Assign) and (variable := root(part.target))) or (
            isinstance(part, ir.AddressOf) and (variable := root(part.place))
        ):
            yield variable


def uncast(expr: ir.Expr) -> ir.Expr:
    while isinstance(expr, ir.Cast) and not expr.bits:
        expr = expr.operand
    return expr


def is_barrier(node: ir.Node) -> bool:
    return isinstance(node, ir.Call) and node.name in ("barrier", "work_group_barrier")


class LoopReader:
    """Remembers what it has found in one module."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._facts: dict[ir.Loop, LoopFacts] = {}
        self._sizes: dict[ir.Node, int] = {}
        self._even: dict[ir.Function, bool] = {}

    def __call__(self, loop: ir.Loop) -> LoopFacts:
        if loop not in self._facts:
            self._facts[loop] = self._read(loop)
        return self._facts[loop]

    def _read(self, loop: ir.Loop) -> LoopFacts:
        whole = ir.Block(tuple(p for p in (loop.condition, loop.body, loop.step) if p is not None))
        times = Counter(changes(whole))
        jumps = set(_jumps(loop.body))
        always = [] if "continue" in jumps else list(unconditional(loop.body))
        inductions = {}
        for node in [*always, *unconditional(loop.step), *unconditional(loop.condition)]:
            if (found := _increment(node)) and times[found[0]] == 1 and _steady(found[2], times):
                inductions[found[0]] = found[1:]
        breaks_flow = (ir.If, ir.Loop, ir.Switch, ir.Jump, ir.Return)
        straight = not any(
            isinstance(n, breaks_flow) or is_barrier(n) or (isinstance(n, ir.Call) and n.function)
            for n in whole.walk()
        )
        counter = _counter(loop.condition, inductions, times)
        for node in loop.body.body if isinstance(loop.body, ir.Block) else ():
            if counter is None and isinstance(node, ir.If) and _only_leaves(node.then):
                counter = _counter(_negated(node.condition), inductions, times)
        in_test = frozenset(changes(loop.condition) if loop.condition else ())
        tests = [n.condition for n in loop.body.walk() if isinstance(n, ir.If)]
        picks = any(
            isinstance(n, ir.Ref) and n.variable in inductions for t in tests for n in t.walk()
        )
        exits = bool(jumps - {"continue"})
        return LoopFacts(
            frozenset(times),
            inductions,
            in_test,
            counter,
            picks,
            exits,
            straight,
            counter is not None and self._is_even(whole, set(inductions), set(times)),
            self._size(whole),
        )

    def _is_even(self, body: ir.Node, own: set[ir.Variable], varying: set[ir.Variable]) -> bool:
        """`own` may be assigned, and `varying` differ from round to round."""
        nodes = list(body.walk())
        own = own | {node.variable for node in nodes if isinstance(node, ir.Declare)}
        for node in nodes:
            if isinstance(node, ir.If | ir.Switch | ir.Select | ir.Jump | ir.Unknown):
                return False
            if isinstance(node, ir.Assign) and root(node.target) not in own:
                if getattr(getattr(node.type, "element", node.type), "kind", "") != "f":
                    return False
            elif isinstance(node, ir.Loop):
                header = ir.Block(tuple(filter(None, (node.start, node.condition, node.step))))
                named = {n.variable for n in header.walk() if isinstance(n, ir.Ref)}
                loads = any(isinstance(n, ir.Deref) for n in header.walk())
                if loads or not self(node).even or (named - set(changes(header))) & varying:
                    return False
            elif isinstance(node, ir.Call) and (
                callee := self._module.functions.get(node.function)
            ):
                if callee not in self._even:
                    self._even[callee] = False  # should it call itself
                    everything = {*callee.params, *changes(callee.body)}
                    self._even[callee] = self._is_even(callee.body, set(callee.params), everything)
                if not self._even[callee]:
                    return False
        return True

    def _size(self, node: ir.Node) -> int:
        if node not in self._sizes:
            self._sizes[node] = 1
            size = 1 + sum(map(self._size, node.children()))
            if isinstance(node, ir.Call) and node.function in self._module.functions:
                size += self._size(self._module.functions[node.function].body)
            self._sizes[node] = size * (_NESTED_ROUNDS if isinstance(node, ir.Loop) else 1)
        return self._sizes[node]


def _only_leaves(node: ir.Node) -> bool:
    last = node.body[-1] if isinstance(node, ir.Block) and node.body else node
    return isinstance(last, ir.Return) or (isinstance(last, ir.Jump) and last.kind != "continue")


def _negated(test: ir.Expr) -> ir.Expr | None:
    if isinstance(test, ir.Binary) and test.op in _OPPOSITE:
        return ir.Binary(test.type, _OPPOSITE[test.op], test.left, test.right)
    return None


def _jumps(node: ir.Node, captured: frozenset[str] = frozenset()) -> Iterator[str]:
    if isinstance(node, ir.Return):
        yield "return"
    elif isinstance(node, ir.Jump) and node.kind not in captured:
        yield node.kind
    elif not isinstance(node, ir.Expr):
        if isinstance(node, ir.Loop | ir.Switch):
            captured |= {"break", "continue"} if isinstance(node, ir.Loop) else {"break"}
        for child in node.children():
            yield from _jumps(child, captured)


def unconditional(node: ir.Node | None) -> Iterator[ir.Node]:
    """The nodes that run whenever `node` does."""
    if isinstance(node, ir.Block | ir.Declare | ir.Expr):
        yield node
        lazy = isinstance(node, ir.Select) or getattr(node, "op", "") in ("&&", "||")
        for child in () if lazy else node.children():
            yield from unconditional(child)


def _increment(node: ir.Node) -> tuple[ir.Variable, int, ir.Expr] | None:
    if not (isinstance(node, ir.Assign) and isinstance(node.target, ir.Ref)):
        return None
    variable, op, amount = node.target.variable, node.op, node.value
    total = uncast(amount)
    if (
        not op
        and isinstance(total, ir.Binary)
        and getattr(uncast(total.left), "variable", 0) is variable
    ):
        op, amount = total.op, total.right
    linear = op in ("+", "-") and isinstance(variable.type, Scalar | Pointer)
    return (variable, 1 if op == "+" else -1, amount) if linear else None


def _steady(expr: ir.Expr, changed: Counter[ir.Variable]) -> bool:
    return not any(
        isinstance(n, ir.Assign)
        or (isinstance(n, ir.Ref) and n.variable in changed)
        or (isinstance(n, ir.Call) and n.name.startswith("atom"))
        for n in expr.walk()
    )


def _counter(
    condition: ir.Expr | None,
    inductions: dict[ir.Variable, tuple[int, ir.Expr]],
    changed: Counter[ir.Variable],
) -> Count | None:
    if condition is not None and isinstance(uncast(condition), ir.Ref | ir.Assign):
        condition = ir.Binary(condition.type, "!=", condition, ir.Const(condition.type, 0))
    if not isinstance(condition, ir.Binary):
        return None
    if condition.op == "&&":
        parts = (_counter(part, inductions, changed) for part in (condition.left, condition.right))
        return next(filter(None, parts), None)
    if condition.op not in _MIRRORED:
        return None
    for value, op, bound in (
        (condition.left, condition.op, condition.right),
        (condition.right, _MIRRORED[condition.op], condition.left),
    ):
        moving = uncast(value)
        if isinstance(moving, ir.Assign) and isinstance(target := moving.target, ir.Ref):
            steady = target.variable in inductions and _steady(bound, changed)
            return (
                Count(target.variable, target, op, bound, not moving.gives_old) if steady else None
            )
        while isinstance(moving, ir.Binary) and moving.op in ("+", "-"):
            if _steady(moving.right, changed):
                moving = uncast(moving.left)
            elif moving.op == "+" and _steady(moving.left, changed):
                moving = uncast(moving.right)
            else:
                break
        if isinstance(moving, ir.Ref) and moving.variable in inductions and _steady(bound, changed):
            return Count(moving.variable, value, op, bound)
    return None
