"""Rewrites of a function's tree that free its loops from false dependences and hidden bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hetsched.kernel import ir
from hetsched.kernel.types import Scalar

_Live = frozenset[ir.Variable]


def copied(node: Any, changes: Mapping[ir.Variable, ir.Expr] = {}) -> Any:
    """With new nodes throughout, and these expressions in place of variables."""
    if isinstance(node, ir.Ref) and node.variable in changes:
        return copied(changes[node.variable])
    return node.rebuilt(lambda child: copied(child, changes))


def with_integer_helpers_inlined(node: Any, module: ir.Module) -> Any:
    """A function such as `min` hides a bound. One that returns an integer formula is opened."""
    node = node.rebuilt(lambda child: with_integer_helpers_inlined(child, module))
    if not isinstance(node, ir.Call) or (callee := module.functions.get(node.function)) is None:
        return node
    match callee.body.body:
        case (ir.Return(value=ir.Expr(type=Scalar(kind="i" | "u")) as value),):
            parts = (part for tree in (value, *node.args) for part in tree.walk())
            if not any(
                isinstance(part, ir.Assign | ir.Call | ir.Deref | ir.AddressOf) for part in parts
            ):
                # Conversions that the call made must now be written.
                args = (
                    replace(a, written=True) if isinstance(a, ir.Cast) else a for a in node.args
                )
                value = replace(value, written=True) if isinstance(value, ir.Cast) else value
                return copied(value, dict(zip(callee.params, args, strict=True)))
    return node


def with_private_scalars(body: Sequence[ir.Node]) -> list[ir.Node]:
    """A loop gets its own copy of each scalar that each round sets first and none reads later."""
    block = ir.Block(tuple(body))
    counters = {
        getattr(getattr(n.step, "target", None), "variable", None)
        for n in block.walk()
        if isinstance(n, ir.Loop)
    }
    declared = {n.variable for n in block.walk() if isinstance(n, ir.Declare)}
    scalars = frozenset(v for v in declared - counters if isinstance(v.type, Scalar))
    return list(_privatised(block, frozenset(), scalars).body)


def _privatised(node: Any, after: _Live, scalars: _Live) -> Any:
    match node:
        case ir.Block():
            parts = []
            for part in reversed(node.body):
                parts.append(_privatised(part, after, scalars))
                after = _live_before(part, after)
            return ir.Block(tuple(reversed(parts)))
        case ir.If():
            return node.rebuilt(lambda child: _privatised(child, after, scalars))
        case ir.Loop():
            carried = _live_before(replace(node, start=None), after)
            body = _privatised(node.body, carried, scalars)
            inside = {n.variable for n in body.walk() if isinstance(n, ir.Declare)}
            own = {v: replace(v) for v in _named(body) if v in scalars - carried - inside}
            body = copied(body, {v: ir.Ref(new.type, new) for v, new in own.items()})
            return replace(
                node, body=ir.Block((*(ir.Declare(v, None) for v in own.values()), *body.body))
            )
    return node


def _named(node: ir.Node | None) -> list[ir.Variable]:
    return [n.variable for n in node.walk() if isinstance(n, ir.Ref)] if node else []


def _live_before(node: ir.Node | None, live: _Live) -> _Live:
    """The variables whose present value may yet be read."""
    match node:
        case ir.Block():
            for part in reversed(node.body):
                live = _live_before(part, live)
            return live
        case ir.If():
            either = _live_before(node.then, live) | _live_before(node.otherwise, live)
            return _live_before(node.condition, either)
        case ir.Loop():
            live |= _live_before(node.body, frozenset()) | {
                *_named(node.step),
                *_named(node.condition),
            }
            return _live_before(node.start, live)
        case (
            ir.Declare(variable=variable, value=value)
            | ir.Assign(op="", target=ir.Ref(variable=variable), value=value)
        ):
            return _live_before(value, live - {variable})
    return live | {*_named(node)}
