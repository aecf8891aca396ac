"""Registers per work-item, estimated from the source.

A compiler's count follows the words that are live at once only loosely, since it unrolls
and hoists until it nears an occupancy step. So liveness is one term of a small fit, made
by `benchmarks/registers.py` against ptxas for sm_90.
"""

import math

from hetsched.kernel import ir
from hetsched.kernel.loops import changes, root
from hetsched.kernel.types import ArrayOf, Image, Opaque, Type

WEIGHTS = (2.397, 0.026, 0.084, 0.754)
"""Of `features`, for the logarithm of the count."""
MAX_REGISTERS = 255
_RESERVED = 8
_MAX_ARRAY_WORDS = 64
"""A larger private array goes to memory."""
_Live = frozenset[ir.Variable]


def estimate_registers(module: ir.Module, kernel: ir.Function) -> int:
    log = sum(w * x for w, x in zip(WEIGHTS, features(module, kernel), strict=True))
    return min(max(round(math.exp(log)), least_registers(module, kernel)), MAX_REGISTERS)


def least_registers(module: ir.Module, kernel: ir.Function) -> int:
    """What a loop carries from round to round cannot be scheduled away."""
    return _RESERVED + carried_words(module, kernel)


def carried_words(module: ir.Module, kernel: ir.Function) -> int:
    liveness = _Liveness(module, {}, frozenset(kernel.params))
    liveness.of(kernel)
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
    return _Liveness(module, {}, frozenset(kernel.params)).of(kernel)


def _words(type: Type) -> int:
    words = 0 if isinstance(type, Image | Opaque) else -(-type.size // 4)
    return 0 if isinstance(type, ArrayOf) and words > _MAX_ARRAY_WORDS else words


class _Liveness:
    """Backwards over the tree. All that a loop reads before writing is live throughout it."""

    def __init__(self, module: ir.Module, done: dict[ir.Function, int], free: _Live) -> None:
        self._module, self._done, self._free = module, done, free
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

    def _temporaries(self, node: ir.Node) -> int:
        """The Sethi-Ullman number, in words."""
        if isinstance(node, ir.Ref | ir.Const):
            return 0
        needs = sorted(filter(None, map(self._temporaries, node.children())), reverse=True)
        own = (
            _words(node.type)
            if isinstance(node, ir.Expr) and not isinstance(node.type, ArrayOf)
            else 0
        )
        if isinstance(node, ir.Call) and (callee := self._module.functions.get(node.function)):
            own += _Liveness(self._module, self._done, frozenset()).of(callee)
        return max([own, *(need + i for i, need in enumerate(needs))])
