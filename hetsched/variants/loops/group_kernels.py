"""Nests as kernels with a work-item for each point: plain, or sharing tiles in local memory.

After the host loops' rounds, each takes the rounds of its grid loops, in the order of `dims`.
"""

import itertools
from collections.abc import Sequence

from hetsched.kernel.analysis import read_program
from hetsched.kernel.source import load_source
from hetsched.variants.forms import Form
from hetsched.variants.loops.dependence import Reduction, reductions
from hetsched.variants.loops.schedule import Nest
from hetsched.variants.loops.tree import Access, Loop, accesses_of
from hetsched.variants.loops.writing import Names, Writer, folded, identity
from hetsched.variants.making import program_of
from hetsched.variants.plans import BARRIER
from hetsched.variants.printing import braced


def count_params(nest: Nest) -> list[str]:
    return [f"long _count{d}" for d in range(len(nest.dims))]


def box_params(nest: Nest) -> list[str]:
    """Where the box around the grid begins, along each loop whose bounds depend on another."""
    return [f"long _low{d}" for d, loop in enumerate(nest.dims) if not nest.is_uniform(loop)]


def spread(nest: Nest, first: int, index: str) -> dict[Loop, str]:
    """The rounds of the dimensions from `first` on, which share one index."""
    rounds = {}
    for d, loop in list(enumerate(nest.dims))[first:]:
        rounds[loop] = index if d == len(nest.dims) - 1 else f"{index} % _count{d}"
        index += f" / _count{d}"
    return rounds


def _ids(nest: Nest) -> dict[Loop, str]:
    own = {loop: f"(long)get_global_id({d})" for d, loop in enumerate(nest.dims[:2])}
    return own | spread(nest, 2, "(long)get_global_id(2)")


def _counters(writer: Writer, nest: Nest, rounds: dict[Loop, str]) -> tuple[list[str], str]:
    """Their declarations, and the test that they name a real point."""
    tests = [f"{rounds[loop]} < _count{d}" for d, loop in enumerate(nest.dims)]
    text = writer.printer({}).text
    tests += [
        text(g.node.condition, 5) for g in nest.grid if g.node.condition and not nest.is_uniform(g)
    ]
    return [writer.set_counter(loop, rounds[loop]) for loop in nest.grid], " && ".join(
        tests
    ) or "true"


def point(writer: Writer, nest: Nest) -> list[str]:
    names, loads, stores = writer.holding(nest)
    return [*loads, *writer.lines(nest.body, names), *stores]


def plain(writer: Writer, nest: Nest, name: str) -> str:
    """It also takes the round at which each of the first two dimensions starts."""
    rounds = _ids(nest)
    for d, loop in enumerate(nest.dims[:2]):
        rounds[loop] = f"_first{d} + {rounds[loop]}"
    counters, test = _counters(writer, nest, rounds)
    body = [*counters, *braced(f"if ({test})", point(writer, nest))]
    return writer.kernel(name, nest, [*count_params(nest), "long _first0", "long _first1"], body)


def _in_box(
    writer: Writer, nest: Nest, tile: Sequence[int], groups: Sequence[str]
) -> tuple[list[str], str, str]:
    """The counters, and tests: that they name a real point, and that all of their tile's do."""
    ids, ragged = _ids(nest), [loop for loop in nest.grid if not nest.is_uniform(loop)]
    counters = [writer.in_box(nest, loop, ids[loop]) for loop in nest.grid]
    real = " && ".join(
        [*(f"{ids[g]} < _count{d}" for d, g in enumerate(nest.dims)), writer.inside(ragged, [{}])]
    )
    ends, whole = [], []
    for d, (loop, size, group) in enumerate(zip(nest.dims, tile, groups, strict=False)):
        low = writer.at_round(loop, "0") if nest.is_uniform(loop) else f"_low{d}"
        ends.append(
            [(loop.counter, f"({low} + (long){group} * {size} + {far})") for far in (0, size - 1)]
        )
        whole.append(f"((long){group} + 1) * {size} <= _count{d}")
    corners: list[Names] = [dict(corner) for corner in itertools.product(*ends)]
    return counters, real, " && ".join([*whole, writer.inside(ragged, corners)])


def tiled(
    writer: Writer, nest: Nest, name: str, header: str, form: Form, tile: Sequence[int]
) -> str:
    """Coarsened and staged by `form`, for whole tiles only."""
    counters, _, whole = _in_box(writer, nest, tile, ["get_group_id(0)", "get_group_id(1)"])
    lines = point(writer, nest)
    body = counters + (lines if nest.is_box else braced(f"if ({whole})", lines))
    text = header + writer.kernel(name, nest, [*count_params(nest), *box_params(nest)], body)
    program = program_of(form, read_program(load_source(text)), name)
    return program.text[program.module.kernels[name].extent[0] :].decode()


def partial_tiles(writer: Writer, nest: Nest, name: str, tile: Sequence[int]) -> str:
    """The points that `tiled` leaves, of a grid that is no box."""
    groups = [f"(get_global_id({d}) / {size})" for d, size in enumerate(tile)]
    counters, real, whole = _in_box(writer, nest, tile, groups)
    body = [*counters, *braced(f"if ({real} && !({whole}))", point(writer, nest))]
    return writer.kernel(name, nest, [*count_params(nest), *box_params(nest)], body)


def crosswise(nest: Nest) -> list[Access]:
    """Reads that are in order along dimension 1, but jump along dimension 0."""
    if len(nest.dims) < 2 or not nest.is_box:
        return []
    x, y = nest.dims[:2]
    return [
        a
        for a in nest.arrays
        if abs(a.stride(x)) > 1 and a.stride(y) == 1 and nest.only_reads(a.variable)
        if a.guards is None and not nest.inner(a)
    ]


def transposed(writer: Writer, nest: Nest, name: str, tile: int, height: int) -> str:
    """A group of `tile` by `height` reads a square by rows, and uses it by columns."""
    (x, y), outer = nest.dims[:2], spread(nest, 2, "(long)get_global_id(2)")
    text, reads = writer.printer({}).text, crosswise(nest)
    tiles = {
        source: f"_tile{i}" for i, source in enumerate(dict.fromkeys(text(a.node) for a in reads))
    }
    types = {text(access.node): access.node.type for access in reads}

    def over(along_x: str, along_y: str, lines: list[str]) -> list[str]:
        rounds = {
            x: f"(long)get_group_id(0) * {tile} + {along_x}",
            y: f"(long)get_group_id(1) * {tile} + {along_y}",
        }
        counters, test = _counters(writer, nest, rounds | outer)
        head = f"for (int _row = get_local_id(1); _row < {tile}; _row += {height})"
        return braced(head, [*counters, *braced(f"if ({test})", lines)])

    names, loads, stores = writer.holding(nest)
    names |= {access.node: f"{tiles[text(access.node)]}[_lane][_row]" for access in reads}
    body = [
        *(f"local {types[source]} {own}[{tile}][{tile + 1}];" for source, own in tiles.items()),
        "const int _lane = get_local_id(0);",
        *over(
            "_row", "_lane", [f"{own}[_row][_lane] = {source};" for source, own in tiles.items()]
        ),
        BARRIER,
        *over("_lane", "_row", [*loads, *writer.lines(nest.body, names), *stores]),
    ]
    return writer.kernel(name, nest, count_params(nest), body)


def row_sums(nest: Nest) -> tuple[Loop, list[Reduction]] | None:
    """The nest's one inner loop, if it only reduces, and nothing before it writes to memory."""
    loops = [item for item in nest.body if isinstance(item, Loop)]
    if len(loops) != 1 or not nest.grid or loops[0].is_condition:
        return None
    registers = {*nest.own, *(access.variable for access in nest.held)}
    found = reductions(loops[0], [*nest.hosts, *nest.grid]) or []
    changed = {a.variable for a in loops[0].accesses if a.written} - set(loops[0].own)
    sound = changed == {r.access.variable for r in found} and changed <= registers
    scalars = all(r.access.variable not in nest.own or not r.access.subscripts for r in found)
    before = accesses_of(nest.body[: nest.body.index(loops[0])])
    in_memory = {access.variable for access in before if access.written}
    return (loops[0], found) if found and sound and scalars and in_memory <= registers else None


def shared_rows(writer: Writer, nest: Nest, name: str, lanes: int, height: int) -> str:
    """`lanes` neighbouring work-items share each point's inner loop, and then add up."""
    sums = row_sums(nest)
    assert sums is not None
    (loop, totals), at = sums, nest.body.index(sums[0])
    counters, test = _counters(writer, nest, spread(nest, 0, "_point"))
    names, _, stores = writer.holding(nest)
    text = writer.printer({}).text
    parts: Names = {node: f"_part{i}" for i, r in enumerate(totals) for node in r.mentions}
    counter, condition = writer.name(loop.counter), text(loop.node.condition or loop.start)
    head = f"for (long _k = _lane;; _k += {lanes})"
    inner = [f"const {loop.counter.type} {counter} = {writer.at_round(loop, '_k')};"]
    inner += [f"if (!({condition})) break;", *writer.declarations(loop.own)]
    inner += writer.lines(loop.body, {**names, **parts})
    if loop.step == 1:
        start = f"{loop.counter.type} {counter} = {writer.at_round(loop, '_lane')}"
        head = f"for ({start}; {condition}; {counter} += {lanes})"
        inner = inner[2:]
    results = [
        folded(r, writer.printer(names).text(r.access.node), f"_all{i}[_slot]")
        for i, r in enumerate(totals)
    ]
    body = [
        *(f"local {r.access.node.type} _all{i}[{lanes * height}];" for i, r in enumerate(totals)),
        f"const int _lane = get_local_id(0), _slot = get_local_id(1) * {lanes} + _lane;",
        f"const long _point = (long)get_group_id(0) * {height} + get_local_id(1);",
        *counters,
        f"const bool _real = {test};",
        *writer.declarations(nest.own),
        *(f"{a.node.type} {names[a.variable]} = _real ? {text(a.node)} : 0;" for a in nest.held),
        *(f"{r.access.node.type} _part{i} = {identity(r)};" for i, r in enumerate(totals)),
        *braced("if (_real)", [*writer.lines(nest.body[:at], names), *braced(head, inner)]),
        *tree(totals, lanes),
        *braced(
            "if (_real && _lane == 0)",
            [*results, *writer.lines(nest.body[at + 1 :], names), *stores],
        ),
    ]
    return writer.kernel(name, nest, count_params(nest), body)


def tree(totals: Sequence[Reduction], lanes: int) -> list[str]:
    steps = [folded(r, f"_all{i}[_slot]", f"_all{i}[_slot + _half]") for i, r in enumerate(totals)]
    return [
        *(f"_all{i}[_slot] = _part{i};" for i in range(len(totals))),
        "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
        *braced(
            f"for (int _half = {lanes // 2}; _half; _half /= 2)",
            [*braced("if (_lane < _half)", steps), BARRIER],
        ),
    ]


def partial_params(nest: Nest) -> list[str]:
    return [f"global {r.access.node.type} *restrict _partial{i}" for i, r in enumerate(nest.totals)]


def partial_totals(writer: Writer, nest: Nest, name: str, lanes: int) -> str:
    """Work-items take the loop's rounds in turn, and each group leaves its totals."""
    (loop,), totals = nest.body, nest.totals
    assert isinstance(loop, Loop)
    parts: Names = {node: f"_part{i}" for i, r in enumerate(totals) for node in r.mentions}
    inner = [
        writer.set_counter(loop, "_k"),
        *writer.declarations(loop.own),
        *writer.lines(loop.body, parts),
    ]
    body = [
        *(f"local {r.access.node.type} _all{i}[{lanes}];" for i, r in enumerate(totals)),
        "const int _lane = get_local_id(0), _slot = _lane;",
        *(f"{r.access.node.type} _part{i} = {identity(r)};" for i, r in enumerate(totals)),
        *braced("for (long _k = get_global_id(0); _k < _count; _k += get_global_size(0))", inner),
        *tree(totals, lanes),
        *(
            f"if (_lane == 0) _partial{i}[get_group_id(0)] = _all{i}[0];"
            for i in range(len(totals))
        ),
    ]
    return writer.kernel(name, nest, ["long _count", *partial_params(nest)], body)


def merged_totals(writer: Writer, nest: Nest, name: str) -> str:
    text = writer.printer({}).text
    folds = [folded(r, text(r.access.node), f"_partial{i}[_k]") for i, r in enumerate(nest.totals)]
    body = braced("for (int _k = 0; _k < _count; _k++)", folds)
    return writer.kernel(name, nest, ["long _count", *partial_params(nest)], body)
