"""Kernels that keep a sequential loop inside: wavefronts, and one work-group with barriers."""

from collections.abc import Sequence

from hetsched.variants.loops.group_kernels import tree
from hetsched.variants.loops.schedule import Host, Nest, hosts_in, nests_in
from hetsched.variants.loops.tree import Loop
from hetsched.variants.loops.writing import Names, Writer, folded, identity
from hetsched.variants.plans import OWN_VECTORS
from hetsched.variants.printing import braced
from hetsched.variants.vectors import NotVector

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"


def wave_loops(nest: Nest) -> tuple[Loop, Loop]:
    outer = nest.body[0]
    assert isinstance(outer, Loop) and isinstance(outer.body[0], Loop)
    return outer, outer.body[0]


def wavefront(writer: Writer, nest: Nest, name: str, rows: int, span: int, shared: bool) -> str:
    """A tile has so many rows, and `span` fronts. Those of one launch lie on a diagonal.

    The points of a front are independent. If `shared`, each has a work-item of the group. If not,
    one work-item does them in turn, which lets a core overlap their chains of arithmetic.
    """
    outer, inner = wave_loops(nest)
    assert inner.node.condition is not None
    test = f"_row < _rows && _column >= 0 && {writer.printer({}).text(inner.node.condition, 5)}"
    point = [
        f"const long _column = _front - _row * {nest.skew};",
        writer.set_counter(outer, "_row"),
        writer.set_counter(inner, "_column"),
        *braced(f"if ({test})", writer.declarations(inner.own) + writer.lines(inner.body, {})),
    ]
    if shared:
        front = [f"const long _row = _tile * {rows} + get_local_id(0);", *point, _BARRIER]
    else:
        front = braced(
            f"for (long _row = _tile * {rows}; _row < (_tile + 1) * {rows}; _row++)", point
        )
    body = [
        f"const long _tile = _top + get_group_id(0), _begin = (_diagonal - _tile) * {span};",
        *braced(f"for (long _front = _begin; _front < _begin + {span}; _front++)", front),
    ]
    text = writer.kernel(name, nest, ["long _rows", "long _top", "long _diagonal"], body)
    return text if shared else f"{OWN_VECTORS}\n{text}"


def one_group(writer: Writer, nest: Nest, name: str, lanes: int) -> str:
    """What would be many small launches, with a barrier in place of each."""
    totals = {str(r.access.node.type) for part in nests_in(nest.inside) for r in part.totals}
    if any(len(part.totals) > 1 or part.skew is not None for part in nests_in(nest.inside)):
        raise NotVector
    shared = dict.fromkeys(variable for loop in hosts_in(nest.inside) for variable in loop.own)
    body = [
        *(f"local {line}" for line in writer.declarations(shared)),
        *(f"local {type} _all_{type}[{lanes}];" for type in sorted(totals)),
        "const int _lane = get_local_id(0), _slot = _lane;",
        *_together(writer, nest.inside, lanes),
    ]
    return writer.kernel(name, nest, [], body)


def _together(writer: Writer, parts: Sequence[Host | Nest], lanes: int) -> list[str]:
    lines, printer = [], writer.printer({})
    for part in parts:
        if isinstance(part, Host):
            lines += braced(writer.head(part.loop, printer), _together(writer, part.parts, lanes))
        elif part.totals:
            (loop,), (total,) = part.body, part.totals
            assert isinstance(loop, Loop)
            type = total.access.node.type
            names: Names = dict.fromkeys(total.mentions, "_part0")
            inner = writer.declarations(loop.own) + writer.lines(loop.body, names)
            fold = folded(total, printer.text(total.access.node), "_all0[0]")
            assert loop.node.condition is not None
            ran = [
                writer.set_counter(loop, "0"),
                f"if (!_lane && {printer.text(loop.node.condition, 5)}) {fold}",
            ]
            start = [f"local {type} *_all0 = _all_{type};", f"{type} _part0 = {identity(total)};"]
            lines += braced(
                "", [*start, *_shared_out(writer, loop, inner, lanes), *tree([total], lanes), *ran]
            )
        elif part.grid:
            names, loads, stores = writer.holding(part)
            inner = [*loads, *writer.lines(part.body, names), *stores]
            for loop in reversed(part.grid):
                inner = (
                    _shared_out(writer, loop, inner, lanes)
                    if loop is part.dims[0]
                    else braced(writer.head(loop, printer), inner)
                )
            lines += inner
        else:
            lines += braced("if (!_lane)", writer.lines(part.body, {}))
        lines += [_BARRIER] * isinstance(part, Nest)
    return lines


def _shared_out(writer: Writer, loop: Loop, body: list[str], lanes: int) -> list[str]:
    """Work-items take its rounds in turn."""
    assert loop.node.condition is not None
    counter, test = writer.name(loop.counter), writer.printer({}).text(loop.node.condition)
    if getattr(loop.counter.type, "kind", "") == "u" and loop.step < 0:
        raise NotVector  # a stride could take it below zero
    start = f"{loop.counter.type} {counter} = {writer.at_round(loop, '_lane')}"
    return braced(f"for ({start}; {test}; {counter} += {loop.step * lanes})", body)
