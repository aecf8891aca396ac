"""Registers per work-item, estimated from the source.

A compiler's count follows the words that are live at once only loosely, since it unrolls
and hoists until it nears an occupancy step. So liveness is one term of a small fit, made
against ptxas for sm_90. Private arrays are added to that: one whose
subscripts are all constants, once loops are unrolled, has a register for each word.
"""

import functools
import math

from hetsched.kernel import ir
from hetsched.kernel.loops import changes, root
from hetsched.kernel.types import ArrayOf, Image, Opaque, Pointer, Type

WEIGHTS = (2.397, 0.026, 0.084, 0.754)
"""Of `features`, for the logarithm of the count."""
_RESERVED = 8
_MAX_ARRAY_WORDS = 512
"""A larger private array goes to memory."""
_Live = frozenset[ir.Variable]


def estimate_registers(module: ir.Module, kernel: ir.Function) -> int:
    log = sum(w * x for w, x in zip(WEIGHTS, features(module, kernel), strict=True))
    return max(round(math.exp(log)), least_registers(module, kernel)) + array_words(module, kernel)


def array_words(module: ir.Module, kernel: ir.Function) -> int:
    functions = module.reachable(kernel)
    in_memory = _indexed_at_run_time(module, functions)
    sizes = [
        sum(
            -(-node.variable.type.size // 4)
            for node in function.body.walk()
            if isinstance(node, ir.Declare)
            and isinstance(node.variable.type, ArrayOf)
            and node.variable.space == "private"
            and node.variable.type.size <= 4 * _MAX_ARRAY_WORDS
            and node.variable not in in_memory
        )
        for function in functions
    ]
    return sizes[0] + max(sizes[1:], default=0)


def _indexed_at_run_time(module: ir.Module, functions: list[ir.Function]) -> set[ir.Variable]:
    """Arrays and pointers with a subscript that unrolling does not make a constant."""
    found: set[ir.Variable] = set()
    for function in reversed(functions):  # callees first, as far as that order goes
        fixed: set[ir.Variable] = set()

        def is_fixed(node: ir.Node, fixed: set[ir.Variable] = fixed) -> bool:
            return all(
                n.variable in fixed
                if isinstance(n, ir.Ref)
                else not isinstance(n, ir.Deref | ir.Call)
                for n in node.walk()
            )

        nodes = list(function.body.walk())
        assigned = {root(node.target) for node in nodes if isinstance(node, ir.Assign)}
        for node in nodes:
            if (
                isinstance(node, ir.Loop)
                and node.start
                and node.condition
                and node.unroll is not False
            ):
                counters = set(changes(node.start))
                if is_fixed(ir.Block((node.start, node.condition)), fixed | counters):
                    fixed |= counters
            elif isinstance(node, ir.Declare) and node.value and node.variable not in assigned:
                fixed |= {node.variable} if is_fixed(node.value) else set()
            elif isinstance(node, ir.Binary) and isinstance(node.type, Pointer):
                found |= set() if is_fixed(node.right) else _named(node.left)
            elif isinstance(node, ir.Call) and (callee := module.functions.get(node.function)):
                for param, arg in zip(callee.params, node.args, strict=False):
                    found |= _named(arg) if param in found else set()
    return found


def _named(pointer: ir.Expr) -> set[ir.Variable]:
    return {
        n.variable
        for n in pointer.walk()
        if isinstance(n, ir.Ref) and isinstance(n.type, Pointer | ArrayOf)
    }


def least_registers(module: ir.Module, kernel: ir.Function) -> int:
    """What a loop carries from round to round cannot be scheduled away."""
    return _RESERVED + carried_words(module, kernel)


def carried_words(module: ir.Module, kernel: ir.Function) -> int:
    liveness = _liveness(kernel, tuple(module.functions.items()))
    carried = (live & set(changes(loop.body)) for loop, live in liveness.in_loop.items())
    return max((sum(_words(v.type) for v in live) for live in carried), default=0)


def features(module: ir.Module, kernel: ir.Function) -> tuple[float, ...]:
    nodes = [node for function in module.reachable(kernel) for node in function.body.walk()]
    accesses = sum(isinstance(node, ir.Deref) for node in nodes)
    loops = [node for node in nodes if isinstance(node, ir.Loop)]
    unrollable = any(isinstance(n, ir.Deref) for loop in loops for n in loop.body.walk())
    live = live_words(module, kernel)
    return (1.0, math.log1p(live), math.log1p(accesses), float(unrollable))


def live_words(module: ir.Module, kernel: ir.Function) -> int:
    """The most 32-bit words that are live at once. A kernel's arguments take none."""
    return _liveness(kernel, tuple(module.functions.items())).of(kernel)


@functools.lru_cache(maxsize=1)
def _liveness(kernel: ir.Function, functions: tuple[tuple[str, ir.Function], ...]) -> "_Liveness":
    (liveness := _Liveness(dict(functions), {}, frozenset(kernel.params))).of(kernel)
    return liveness


def _words(type: Type) -> int:
    return 0 if isinstance(type, Image | Opaque | ArrayOf) else -(-type.size // 4)


class _Liveness:
    """Backwards over the tree. All that a loop reads before writing is live throughout it."""

    def __init__(
        self, functions: dict[str, ir.Function], done: dict[ir.Function, int], free: _Live
    ) -> None:
        self._functions, self._done, self._free = functions, done, free
        self._temporaries = functools.cache(self._needs)
        self._peak = 0
        self.in_loop: dict[ir.Loop, _Live] = {}

    def of(self, function: ir.Function) -> int:
        if function not in self._done:
            self._done[function] = 0
            self._before(function.body, frozenset())
            self._done[function] = self._peak
        return self._done[function]

    def _before(self, node: ir.Node | None, live: _Live) -> _Live:
        match node:
            case None:
                return live
            case ir.Block():
                for part in reversed(node.body):
                    live = self._before(part, live)
                return live
            case ir.If():
                either = self._before(node.then, live) | self._before(node.otherwise, live)
                return self._before(node.condition, either)
            case ir.Switch():
                return self._before(node.value, live | self._before(node.body, live))
            case ir.Loop():
                round = ir.Block(tuple(filter(None, (node.condition, node.body, node.step))))
                if node not in self.in_loop:
                    self.in_loop[node] = self._before(round, frozenset())
                live |= self.in_loop[node]
                return self._before(node.start, live | self._before(round, live))
            case ir.Declare():
                return self._before(node.value, live - {node.variable})
            case ir.Assign(op="", target=ir.Ref(variable=variable)):
                return self._before(node.value, live - {variable})
        used = (root(n) for n in node.walk() if isinstance(n, ir.Ref))
        live |= {v for v in used if v is not None and v.space == "private" and v not in self._free}
        held = sum(_words(variable.type) for variable in live)
        self._peak = max(self._peak, held + self._temporaries(node))
        return live

    def _needs(self, node: ir.Node) -> int:
        """The Sethi-Ullman number, in words."""
        if isinstance(node, ir.Ref | ir.Const):
            return 0
        needs = sorted(filter(None, map(self._temporaries, node.children())), reverse=True)
        own = (
            _words(node.type)
            if isinstance(node, ir.Expr) and not isinstance(node.type, ArrayOf)
            else 0
        )
        if isinstance(node, ir.Call) and (callee := self._functions.get(node.function)):
            own += _Liveness(self._functions, self._done, frozenset()).of(callee)
        return max([own, *(need + i for i, need in enumerate(needs))])
