"""Which arguments a kernel may read and write, and which steer its control flow.

Each value carries the set of parameters that it may derive from. The sets ignore the
order of statements and the fields of aggregates, so they cover every path. A buffer is
unwritten only if every use of its pointer is understood: one that goes where it cannot be
followed counts as read and written.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from hetsched.kernel import ir
from hetsched.kernel.types import Image, Pointer, Scalar, Struct, could_hold_pointer

_Origins = frozenset[int]
_NONE: _Origins = frozenset()
LOADED = -1
"""Stands among the parameters' positions for a value that was read from a buffer."""

_READS_ONLY = re.compile(r"vloada?(_half)?\d*|prefetch|printf|read_image\w+|get_image_\w+")
_WRITES_ONLY = re.compile(r"vstorea?(_half)?\d*(_rt[ezpn])?|write_image\w+")
_SAME_POINTER = re.compile(r"to_(global|local|private)|__builtin_assume_aligned")
_PIXEL_CALL = re.compile(r"(?:read|write)_image(f|i|ui|h)")


@dataclass
class Effects:
    """Sets of positions in a function's parameter list."""

    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    loops: set[int] = field(default_factory=set)
    """What reaches a loop's condition."""
    branches: set[int] = field(default_factory=set)
    addresses: set[int] = field(default_factory=set)
    """What is added to a pointer."""
    result: set[int] = field(default_factory=set)
    pixels: set[tuple[int, str]] = field(default_factory=set)
    """Images, each with the suffix of a `read_image` or `write_image` used on it."""
    exposed: set[int] = field(default_factory=set)
    """Pointers whose address was taken as a number."""
    wild: set[str] = field(default_factory=set)
    """`reads` or `writes`, if done through a pointer that may have been made from a number."""


def effects_of(module: ir.Module, function: ir.Function) -> Effects:
    effects = _Analysis(module, {}).run(function)
    effects.reads |= effects.exposed if "reads" in effects.wild else set()
    effects.writes |= effects.exposed if "writes" in effects.wild else set()
    return effects


class _Analysis:
    def __init__(self, module: ir.Module, done: dict[ir.Function, Effects]) -> None:
        self._module = module
        self._done = done
        self._holds: defaultdict[ir.Variable, _Origins] = defaultdict(frozenset)
        self._effects = Effects()
        self._changed = True

    def run(self, function: ir.Function) -> Effects:
        if function not in self._done:
            # OpenCL forbids recursion; should it occur, the inner call does its worst.
            every = set(range(len(function.params)))
            self._done[function] = Effects(every, every, result=every)
            for position, param in enumerate(function.params):
                self._holds[param] = frozenset([position])
            while self._changed:
                self._changed = False
                self._visit(function.body)
            self._done[function] = self._effects
        return self._done[function]

    def _visit(self, node: ir.Node | None) -> _Origins:
        """Note what `node` does, and return what its value may derive from."""
        effects = self._effects
        match node:
            case None:
                return _NONE
            case ir.Ref():
                return self._holds[node.variable]
            case ir.Deref() | ir.Member() | ir.Swizzle():
                return self._load(node)
            case ir.AddressOf():
                return self._locate(node.place)[1]
            case ir.Binary():
                left, right = self._visit(node.left), self._visit(node.right)
                if node.op == ",":
                    return right
                if isinstance(node.left.type, Pointer) and isinstance(node.type, Scalar):
                    if node.op == "-" and not left & right:
                        self._escape(left | right)  # `b[a - b]` is `a[0]`
                    return _NONE
                if isinstance(node.left.type, Pointer):
                    effects.addresses |= right
                    return left
                return left | right
            case ir.Cast():
                value = self._visit(node.operand)
                if isinstance(node.operand.type, Pointer) and not isinstance(node.type, Pointer):
                    effects.exposed |= value
                return value
            case ir.Assign():
                value = self._visit(node.value)
                if node.op and isinstance(node.type, Pointer):
                    effects.addresses |= value
                    value = _NONE
                self._store(node.target, value)
                return value | self._load(node.target) if node.op else value
            case ir.Declare():
                self._add(node.variable, self._visit(node.value))
            case ir.Select():
                condition = self._visit(node.condition)
                either = self._visit(node.if_true) | self._visit(node.if_false)
                pointers = isinstance(node.type, Pointer) or isinstance(
                    node.condition.type, Pointer
                )
                effects.addresses |= condition if isinstance(node.type, Pointer) else _NONE
                return either if pointers else either | condition
            case ir.Call():
                return self._call(node)
            case ir.If():
                effects.branches |= self._visit(node.condition)
                self._visit(node.then)
                self._visit(node.otherwise)
            case ir.Switch():
                effects.branches |= self._visit(node.value)
                self._visit(node.body)
            case ir.Loop():
                effects.loops |= self._visit(node.condition)
                for part in (node.start, node.step, node.body):
                    self._visit(part)
            case ir.Return():
                effects.result |= self._visit(node.value)
            case ir.Unknown():
                below = [n.variable for n in node.walk() if isinstance(n, ir.Ref)]
                for part in node.parts:
                    self._visit(part)
                return self._escape(_NONE.union(*(self._holds[v] for v in below)))
            case _:
                return _NONE.union(*(self._visit(child) for child in node.children()))
        return _NONE

    def _locate(self, place: ir.Expr) -> tuple[ir.Variable | str, _Origins]:
        """The variable that `place` is part of, else its address space; and its origins.

        A pointer to a variable carries the origins of that variable's contents.
        """
        while isinstance(place, ir.Member | ir.Swizzle):
            place = place.base
        if isinstance(place, ir.Ref):
            return place.variable, self._holds[place.variable]
        if not isinstance(place, ir.Deref):
            return "private", self._visit(place)
        pointer = place.pointer
        while isinstance(pointer, ir.Binary) and pointer.op in ("+", "-"):
            self._effects.addresses |= self._visit(pointer.right)
            pointer = pointer.left
        if isinstance(pointer, ir.AddressOf):
            return self._locate(pointer.place)
        space = pointer.type.space if isinstance(pointer.type, Pointer) else "generic"
        return space, self._visit(pointer)

    def _load(self, place: ir.Expr) -> _Origins:
        where, origins = self._locate(place)
        if isinstance(where, ir.Variable) or where == "private":
            return origins
        self._effects.reads |= origins
        self._note_wild("reads", where, origins)
        # A generic pointer may point to a variable that holds other pointers.
        kept = origins if where == "generic" and could_hold_pointer(place.type) else _NONE
        return kept | {LOADED}

    def _store(self, place: ir.Expr, value: _Origins) -> None:
        where, origins = self._locate(place)
        if isinstance(where, ir.Variable):
            self._add(where, value)
            if where.space == "private":
                return
        elif where != "private":
            self._effects.writes |= origins
            self._note_wild("writes", where, origins)
        if could_hold_pointer(place.type):
            self._escape(value)

    def _note_wild(self, access: str, space: str, origins: _Origins) -> None:
        if space in ("global", "generic") and (not origins or LOADED in origins):
            self._effects.wild.add(access)

    def _add(self, variable: ir.Variable, origins: _Origins) -> None:
        if not origins <= self._holds[variable]:
            self._holds[variable] |= origins
            self._changed = True

    def _escape(self, origins: _Origins) -> _Origins:
        self._effects.reads |= origins
        self._effects.writes |= origins
        return origins

    def _call(self, call: ir.Call) -> _Origins:
        effects = self._effects
        args = [self._visit(arg) for arg in call.args]
        callee = self._module.functions.get(call.function)
        if callee is None:
            return self._built_in(call, args)
        inner = _Analysis(self._module, self._done).run(callee)

        def outer(positions: set[int]) -> _Origins:
            known = (args[p] for p in positions if 0 <= p < len(args))
            return frozenset(positions & {LOADED}).union(*known)

        effects.reads |= outer(inner.reads)
        effects.writes |= outer(inner.writes)
        effects.exposed |= outer(inner.exposed)
        effects.wild |= inner.wild
        for position, arg in enumerate(call.args[: len(callee.params)]):
            for access, through in (("reads", inner.reads), ("writes", inner.writes)):
                if position in through and isinstance(arg.type, Pointer):
                    self._note_wild(access, arg.type.space, args[position])
        effects.loops |= outer(inner.loops)
        effects.addresses |= outer(inner.addresses)
        effects.branches |= outer(inner.branches)
        effects.pixels |= {(p, kind) for at, kind in inner.pixels for p in outer({at})}
        return outer(inner.result)

    def _built_in(self, call: ir.Call, args: list[_Origins]) -> _Origins:
        effects = self._effects
        result = _NONE
        for position, (arg, origins) in enumerate(zip(call.args, args, strict=True)):
            is_number = not isinstance(arg.type, Pointer | Image | Struct)
            if is_number or _SAME_POINTER.fullmatch(call.name):
                result |= origins
                if call.name.startswith(("vload", "vstore", "async_")):
                    effects.addresses |= origins
                continue
            if pixel := _PIXEL_CALL.fullmatch(call.name):
                effects.pixels |= {(p, pixel[1]) for p in origins}
            copies = call.name.startswith("async_work_group")
            if _READS_ONLY.fullmatch(call.name) or (copies and position == 1):
                accesses = ["reads"]
            elif _WRITES_ONLY.fullmatch(call.name) or copies:
                accesses = ["writes"]
            else:
                accesses = ["reads", "writes"]
            for access in accesses:
                getattr(effects, access).update(origins)
                self._note_wild(access, getattr(arg.type, "space", ""), origins)
            result |= {LOADED} | (origins if isinstance(call.type, Pointer) else _NONE)
        return result


def keeps_const(module: ir.Module, function: ir.Function) -> bool:
    """Whether nothing in the code could turn a pointer to const into one that can write."""
    for node in (n for f in module.reachable(function) for n in f.body.walk()):
        if isinstance(node, ir.Unknown):
            return False
        if (
            isinstance(node, ir.Member)
            and isinstance(node.base.type, Struct)
            and node.base.type.union
        ):
            return False
        if isinstance(node, ir.Cast) and isinstance(source := node.operand.type, Pointer):
            still_const = isinstance(node.type, Pointer) and node.type.const
            if (source.const and not still_const) or source.space in (
                "private",
                "local",
                "generic",
            ):
                return False
    return True
