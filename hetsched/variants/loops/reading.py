"""From a C function and its integer arguments to the tree of loops, or to a refusal."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from hetsched.kernel import ir
from hetsched.kernel.affine import Linear, combined, constant, less, may_hold, unknowns
from hetsched.kernel.loops import uncast
from hetsched.kernel.types import INT, ArrayOf, Pointer, Scalar
from hetsched.variants.loops import integers
from hetsched.variants.loops.dependence import pivot_of
from hetsched.variants.loops.function import CFunction, element_of, shape_of
from hetsched.variants.loops.integers import NotAffine
from hetsched.variants.loops.normal_form import copied
from hetsched.variants.loops.tree import ONCE, Access, Item, Loop, Statement, accesses_of, domain_of
from hetsched.variants.plain_c import as_written, math_name
from hetsched.variants.printing import Printer

MAX_ACCESSES = 400
MAX_DEPTH = 12
_MOST_REPEATED = 120
"""Accesses, up to which a loop may be read again in three parts."""


def subscripts_of(element: ir.Deref) -> tuple[ir.Variable, list[ir.Expr]] | None:
    pointer, offset = element.pointer, None
    while isinstance(pointer, ir.Cast | ir.Binary):
        if isinstance(pointer, ir.Cast) and not pointer.written:
            pointer = pointer.operand
        elif isinstance(pointer, ir.Binary) and pointer.op in ("+", "-"):
            term = pointer.right
            term = term if pointer.op == "+" else ir.Unary(term.type, "-", term)
            offset = term if offset is None else ir.Binary(term.type, "+", term, offset)
            pointer = pointer.left
        else:
            return None
    base, last = (
        pointer.place if isinstance(pointer, ir.AddressOf) else pointer,
        offset or ir.Const(INT, 0),
    )
    if isinstance(base, ir.Ref) and isinstance(base.type, Pointer | ArrayOf):
        return base.variable, [last]
    outer = (
        subscripts_of(base)
        if isinstance(base, ir.Deref) and isinstance(base.type, ArrayOf)
        else None
    )
    return outer and (outer[0], [*outer[1], last])


def _used(variables: list[ir.Variable], items: Sequence[Item]) -> list[ir.Variable]:
    accessed = {access.variable for access in accesses_of(items)}
    return [variable for variable in variables if variable in accessed]


def _once(test: ir.Expr, body: ir.Node, line: int) -> ir.Loop:
    counter = ir.Ref(INT, ir.Variable(ONCE, INT))
    zero, one = ir.Const(INT, 0), ir.Const(INT, 1)
    condition = ir.Binary(INT, "&&", ir.Binary(INT, "<", counter, one), test)
    start = ir.Block((ir.Declare(counter.variable, zero),))
    return ir.Loop(start, condition, ir.Assign(INT, "+", counter, one, gives_old=True), body, line)


def _starting(node: ir.Loop, counter: ir.Variable, start: ir.Expr) -> ir.Loop:
    return replace(node, start=ir.Block((ir.Declare(counter, start),)))


class Reading:
    def __init__(self, function: CFunction, values: Mapping[ir.Variable, int]) -> None:
        self.function = function
        self.inlined: dict[ir.Variable, ir.Expr] = dict(function.constants)
        """Variables that stand for an expression."""
        self.headers: dict[ir.Node, Loop] = {}
        self.shapes: dict[ir.Variable, list[int | None]] = {}
        self.own: list[ir.Variable] = []
        """Variables that live outside all loops."""
        self._known = {variable: constant(value) for variable, value in values.items()}
        self._loops: list[Loop] = []
        self._guards: tuple[Linear, ...] | None = None
        self._found: list[Access] = []
        self._hidden: set[ir.Variable] = set()
        self._line, self._count = function.line, 0
        nodes = [node for statement in function.body for node in statement.walk()]
        self._assigned = {
            getattr(n.target, "variable", None) for n in nodes if isinstance(n, ir.Assign)
        }
        self._counters = {
            getattr(getattr(n.step, "target", None), "variable", None)
            for n in nodes
            if isinstance(n, ir.Loop)
        }
        for variable, value in function.constants.items():
            self._inline(variable, value)
        for array, extents in function.extents.items():
            with self._affine(f"an extent of '{array.name}'"):
                self.shapes[array] = [
                    integers.value(e, self._known) if e else None for e in extents
                ]
        self.body = self._items(function.body, self.own)
        self.own = _used(self.own, self.body)

    def _refuse(self, why: str) -> NoReturn:
        self.function.refuse(self._line, why)

    @contextlib.contextmanager
    def _affine(self, what: str) -> Iterator[None]:
        try:
            yield
        except NotAffine:
            self._refuse(f"{what} is not affine in the loop counters and integer parameters")

    # Statements

    def _items(self, nodes: Sequence[ir.Node], own: list[ir.Variable]) -> list[Item]:
        items: list[Item] = []
        for node in nodes:
            self._line = next((n.line for n in node.walk() if hasattr(n, "line")), self._line)
            if isinstance(node, ir.Block):
                items += self._items(node.body, own)
            elif isinstance(node, ir.Loop):
                items += self._loop(node)
            elif isinstance(node, ir.If) and (taken := self._decided(node.condition)) is not None:
                items += self._items(
                    list(filter(None, [node.then if taken else node.otherwise])), own
                )
            elif isinstance(node, ir.If) and (arms := self._as_loops(node)):
                items += self._items(arms, own)
            elif isinstance(node, ir.Binary) and node.op == ",":
                items += self._items([node.left, node.right], own)
            elif not isinstance(node, ir.Declare):
                items.append(self._statement(node))
            elif self._declare(node):
                own.append(variable := node.variable)
                if isinstance(variable.type, ArrayOf) and node.value is not None:
                    self._refuse(f"set the elements of '{variable.name}' in a loop, or pass it in")
                if node.value is not None:
                    target = ir.Ref(variable.type, variable)
                    items.append(self._statement(ir.Assign(variable.type, "", target, node.value)))
        return items

    def _loop(self, node: ir.Loop, may_split: bool = True) -> list[Item]:
        count, node = self._count, self._with_plain_start(node)
        with self._inside(node) as loop:
            loop.body = self._items([node.body], loop.own)
        loop.own = _used(loop.own, loop.body)
        small = may_split and self._count <= _MOST_REPEATED
        if not small or (pivot := pivot_of(loop, self._loops)) is None:
            return [loop]
        # Only the round of the pivot stands between the others, so it becomes a loop of its own.
        self._count, counter = count, ir.Ref(loop.counter.type, loop.counter)
        at = ir.Ref(pivot.counter.type, pivot.counter)
        parts = [
            replace(node, condition=ir.Binary(INT, "<", counter, at)),
            replace(_starting(node, loop.counter, at), condition=ir.Binary(INT, "<=", counter, at)),
            _starting(node, loop.counter, ir.Binary(at.type, "+", at, ir.Const(INT, 1))),
        ]
        return [item for part in parts for item in self._loop(copied(part), may_split=False)]

    def _with_plain_start(self, node: ir.Loop) -> ir.Loop:
        """From `max(a, b)`, a loop starts at a, and skips the rounds before b."""
        self._line = node.line
        counter, start, amount, sign = self._header(node)
        kind, *both = integers.extreme_of(start, self._known) or ("",)
        with contextlib.suppress(NotAffine):
            if kind and sign * integers.value(amount, self._known) == (1 if kind == "max" else -1):
                other, first = sorted(both, key=self._variety)
                test = ir.Binary(
                    INT, ">=" if kind == "max" else "<=", ir.Ref(counter.type, counter), other
                )
                body = ir.Block((ir.If(test, node.body, None, node.line),))
                return self._with_plain_start(replace(_starting(node, counter, first), body=body))
        return node

    def _variety(self, expr: ir.Expr) -> int:
        """How many counters it depends on. The start that moves most wastes the fewest rounds."""
        with contextlib.suppress(NotAffine):
            return len(unknowns(integers.affine(expr, self._known)))
        return 0

    def _as_loops(self, node: ir.If) -> list[ir.Node]:
        """Its arms as loops of one round or none, if counters alone decide between them."""
        arms = [
            (node.condition, node.then),
            (ir.Unary(INT, "!", copied(node.condition)), node.otherwise),
        ]
        loops: list[ir.Node] = []
        with contextlib.suppress(NotAffine):
            for test, arm in arms:
                if arm is not None:
                    integers.implied(test, True, self._known, exact=True)
                    loops.append(_once(test, arm, node.line))
            if len(self._loops) < MAX_DEPTH // 2 and not self._may_wrap(node.condition):
                return loops
        return []

    def _decided(self, test: ir.Expr) -> bool | None:
        with contextlib.suppress(NotAffine):
            return bool(integers.value(test, self._known))
        return None

    def _declare(self, node: ir.Declare) -> bool:
        """Whether the variable needs storage."""
        variable = node.variable
        plain = isinstance(element_of(variable.type), Scalar) and variable.space == "private"
        if isinstance(variable.type, Pointer) or not plain:
            self._refuse(
                f"'{variable.name}' is a pointer, a struct or static; subscript the arrays "
                "themselves"
            )
        self.shapes[variable] = list(shape_of(variable.type))
        inlined = node.value is not None and self._inline(variable, node.value)
        return not inlined and variable not in self._counters

    def _inline(self, variable: ir.Variable, value: ir.Expr) -> bool:
        with contextlib.suppress(NotAffine):
            if variable not in self._assigned:
                self._known[variable] = integers.affine(value, self._known)
                self.inlined[variable] = value
                return True
        return False

    def _statement(self, node: ir.Node) -> Statement:
        line, self._found = self._line, []
        self._visit(node)
        return Statement(node, self._found, line)

    @contextlib.contextmanager
    def _inside(self, node: ir.Loop) -> Iterator[Loop]:
        self._line = node.line
        if len(self._loops) == MAX_DEPTH:
            self._refuse(f"its loops nest deeper than the limit of {MAX_DEPTH}")
        counter, start, amount, sign = self._header(node)
        with self._affine("the loop's bound or step"):
            first, step = (
                integers.affine(start, self._known),
                sign * integers.value(amount, self._known),
            )
            assert node.condition is not None
            self._known[counter] = first
            if self._may_wrap(node.condition):
                self._refuse("the loop's test takes a negative number as unsigned")
            self._known[counter] = combined(first, {node: 1}, step)
            limits = integers.implied(node.condition, True, self._known, exact=True)
        if counter.name == ONCE:
            limits = [{**limit, node: -1} for limit in limits]
        if not all(limit.get(node, 0) < 0 for limit in limits):
            self._refuse("the loop's counter does not move towards its bound")
        loop = self.headers[node] = Loop(node, counter, start, first, step, limits)
        if getattr(counter.type, "kind", "") == "u" and step < 0:
            after = combined(self._known[counter], constant(step))
            if may_hold([*domain_of([*self._loops, loop]), less(after, {})]):
                self._refuse("its unsigned counter would go below zero")
        self._loops.append(loop)
        yield loop
        self._loops.pop()
        del self._known[counter]

    def _header(self, node: ir.Loop) -> tuple[ir.Variable, ir.Expr, ir.Expr, int]:
        match node.start, node.step:
            case (
                ir.Block(body=(ir.Declare(variable=counter, value=ir.Expr() as start),))
                | ir.Block(body=(ir.Assign(op="", target=ir.Ref(variable=counter), value=start),)),
                ir.Assign(target=ir.Ref(variable=stepped), op=op, value=amount),
            ) if stepped is counter and node.condition and counter not in self._known:
                total = uncast(amount)
                if (
                    not op
                    and isinstance(total, ir.Binary)
                    and getattr(uncast(total.left), "variable", None) is counter
                ):
                    op, amount = total.op, total.right
                if op in ("+", "-") and counter not in self.function.params:
                    return counter, start, amount, int(f"{op}1")
        self._refuse("a loop must have the form 'for (i = start; i < end; i += step)'")

    def _may_wrap(self, test: ir.Expr) -> bool:
        """Whether C compares otherwise than arithmetic does."""
        domain = [*domain_of(self._loops), *(self._guards or ())]
        forms = integers.compared_as_unsigned(test, self._known)
        return any(may_hold([*domain, less(form, {})]) for form in forms)

    # What a statement touches

    @contextlib.contextmanager
    def _under(self, test: ir.Expr, holds: bool) -> Iterator[None]:
        before = self._guards
        if self._may_wrap(test):
            self._guards = before or ()
            yield
            self._guards = before
            return
        rows = [*(before or ()), *integers.implied(test, holds, self._known)]
        # `i != 0` means `i > 0` where i cannot be negative.
        for form in integers.differences(test, holds, self._known):
            sides = [less(form, {}), less({}, form)]
            open_ = [side for side in sides if may_hold([*domain_of(self._loops), *rows, side])]
            rows += open_ if len(open_) == 1 else [] if open_ else sides
        self._guards = tuple(rows)
        yield
        self._guards = before

    def _visit(self, node: ir.Node | None) -> None:
        self._line = getattr(node, "line", self._line)
        match node:
            case ir.If(test, then, otherwise) | ir.Select(_, test, then, otherwise):
                self._visit(test)
                for holds, branch in ((True, then), (False, otherwise)):
                    with self._under(test, holds):
                        self._visit(branch)
            case ir.Binary(op="&&" | "||"):
                self._visit(node.left)
                with self._under(node.left, node.op == "&&"):
                    self._visit(node.right)
            case ir.Call(name="min" | "max", function=""):
                for arg in node.args:
                    self._visit(arg)
            case ir.Loop():
                with self._inside(node):
                    self._visit(node.body)
            case ir.Declare():
                self._declare(node)
                self._hidden.add(node.variable)
                self._visit(node.value)
            case ir.Assign():
                self._visit(node.value)
                if node.op:
                    self._touch(node.target, False)
                self._touch(node.target, True)
            case ir.Ref() | ir.Deref():
                self._touch(node, False)
            case ir.Call() if not math_name(node) and (
                not node.function or not all(isinstance(a.type, Scalar) for a in node.args)
            ):
                self._refuse(
                    f"the call to {node.name} cannot be translated; only this file's functions "
                    "of numbers can, and those of math.h that take no pointer"
                )
            case ir.Jump() | ir.Return() | ir.Label() | ir.Switch():
                self._refuse("break, continue, goto, switch and an early return are not affine")
            case ir.AddressOf() | ir.Member():
                self._refuse("it uses a pointer or a struct; subscript the arrays themselves")
            case ir.Node():
                for child in node.children():
                    self._visit(child)

    def _touch(self, node: ir.Expr, written: bool) -> None:
        place = subscripts_of(node) if isinstance(node, ir.Deref) else None
        found = (node.variable, []) if isinstance(node, ir.Ref) else place
        if not isinstance(node.type, Scalar) or found is None:
            self._refuse("it uses a pointer or a struct; subscript the arrays themselves")
        variable, indices = found
        name = as_written(variable.name)
        if not place and (
            variable in self._known or variable in self.inlined or variable in self.function.params
        ):
            if written:
                self._refuse(f"it assigns to '{name}', a loop counter, a parameter or a constant")
            return
        if variable in self._counters:
            self._refuse(f"the counter '{name}' is used outside its loop")
        if variable not in self.shapes and variable is not self.function.result:
            self._refuse(f"'{name}' is not declared in the function; pass it as an argument")
        subscripts, flat = [], constant(0)
        for index, extent in zip(indices, self.shapes.get(variable, []), strict=True):
            with self._affine(f"the subscript '{Printer().text(index)}' of '{name}'"):
                subscripts.append(integers.affine(index, self._known))
            flat = combined(flat, subscripts[-1], times_a=extent or 0)
        self._count += 1
        if self._count > MAX_ACCESSES:
            self._refuse(f"it is over the limit of {MAX_ACCESSES} accesses; split the function")
        if variable not in self._hidden:
            loops = tuple(self._loops)
            self._found.append(
                Access(
                    node,
                    variable,
                    written,
                    tuple(subscripts),
                    flat,
                    loops,
                    self._guards,
                    self._line,
                )
            )
