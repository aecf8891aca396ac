"""The stencil kernel for CPUs, where one work-item has a core's cache to itself.

It sweeps a tile along the slowest axis. Each step follows the one before at the distance of the
radius, and keeps only the rows or planes still needed, in a small ring. With two levels, an
outer tile advances in phases, each of which sweeps small inner tiles.

Tiles and depths are arguments, so one build serves them all. A one-dimensional grid has only x,
and a two-dimensional one is swept along y.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hetsched.variants.plans import OWN_VECTORS, loose_vectors, pieces, vector_at
from hetsched.variants.stencils.parsing import Read
from hetsched.variants.stencils.pipeline import Pipeline, plus

_INLINE = "__attribute__((always_inline))"
_ALIGN = 16
"""Rows in scratch memory keep the alignment of the grid's x, to this many elements."""


class Tiling(NamedTuple):
    outer: tuple[int, ...]
    depth: int
    inner: tuple[int, ...]
    inner_depth: int
    """With one level, the inner tile and depth are the outer ones."""


class Room(NamedTuple):
    """A work-item's scratch memory, in elements."""

    ring_row: int
    ring_plane: int
    rings: int
    tile_row: int
    tile_plane: int
    tile: int
    total: int


def ring_slots(p: Pipeline) -> int:
    return p.radius[0] + max(r[0] for r in p.radii) + 1 if len(p.axes) > 1 else 1


def room(p: Pipeline, tiling: Tiling, shape: Sequence[int]) -> Room:
    def layout(core: Sequence[int], depth: int) -> tuple[int, int, int]:
        sizes = [n + 2 * depth * r for n, r in zip(core, p.radius, strict=True)]
        sizes = sizes if p.boundary == "periodic" else list(map(min, sizes, shape))
        # An odd number of cache lines keeps neighbouring rows and planes out of one cache set.
        row = (pieces(sizes[-1], _ALIGN) + 1 | 1) * _ALIGN
        return row, row * (math.prod(sizes[1:-1]) | 1), sizes[0] if len(sizes) > 1 else 1

    ring_row, ring_plane, _ = layout(tiling.inner, tiling.inner_depth)
    levels = tiling.inner_depth if ring_slots(p) > 1 else min(tiling.inner_depth, 2)
    rings = levels * len(p.formulas) * ring_slots(p) * ring_plane
    row, plane, planes = layout(tiling.outer, tiling.depth)
    tile = plane * planes * (tiling.depth > tiling.inner_depth)
    return Room(ring_row, ring_plane, rings, row, plane, tile, rings + 2 * len(p.fields) * tile)


def source(p: Pipeline, width: int) -> str:
    formulas = (_formula(p, f, width) for f in range(len(p.formulas)))
    text = "\n".join([_views(p), *formulas, _sweep(p), _kernel(p)])
    return f"{loose_vectors(text)}\n{text}"


def _each(axes: str, template: str, joint: str = ", ", **columns: Sequence[object]) -> str:
    return joint.join(
        template.format(a=axis, **{name: values[i] for name, values in columns.items()})
        for i, axis in enumerate(axes)
    )


def _views(p: Pipeline) -> str:
    outer, periodic = p.axes[:-1], p.boundary == "periodic"
    rule = {
        "periodic": "if (v.kind == GRID) {a} = wrap({a}, n{a});",
        "clamp": "{a} = clamp({a}, 0, n{a} - 1);",
    }.get(p.boundary, "")
    slow = f"v.kind == RING ? (uint)({outer[:1]} - v.first) % {ring_slots(p)}u : (long){outer[:1]}"
    offset = f" + ({slow}) * v.plane" * bool(outer) + " + y * v.row" * (len(outer) == 2)
    grown = (
        "b.{a}0 - {a}, b.{a}1 + {a}"
        if periodic
        else "max(b.{a}0 - {a}, 0), min(b.{a}1 + {a}, n{a})"
    )
    corner = f"-(b.x0 & -{_ALIGN})" + " - b.y0 * row" * (len(outer) == 2)
    shift = f" - (kind == RING ? 0 : b.{outer[:1]}0 * plane)" * bool(outer)
    return f"""enum {{ GRID, TILE, RING }};
    typedef struct {{ global {p.type} *p; long at, plane, row; int first, kind; }} View;
    typedef struct {{ int {_each(p.axes, "{a}0, {a}1")}; }} Box;

    {_INLINE} View view(global {p.type} *p, Box b, long plane, long row, int kind) {{
        const View v = {{p, {corner}{shift}, plane, row, b.{p.axes[0]}0, kind}};
        return v;
    }}

    {_INLINE} Box grown(Box b, {_each(p.axes, "int {a}")}, {_each(p.axes, "int n{a}")}) {{
        const Box wide = {{{_each(p.axes, grown)}}};
        return wide;
    }}

    {_INLINE} global {p.type} *row_of(View v{_each(outer, ", int {a}, int n{a}", "")}) {{
        {_each(outer, rule, chr(10))}
        return v.p + (v.at{offset});
    }}
    """


def _formula(p: Pipeline, f: int, width: int) -> str:
    """One row or plane. Cells near an edge go one by one, and the rest in vectors."""
    outer, (before, after) = p.axes[:-1], p.reach(p.formulas[f])[-1]
    keys = dict.fromkeys((read.array, read.offsets[:-1]) for read in p.reads(f))
    rows = {key: f"row{i}" for i, key in enumerate(keys)}

    def row_of(view: str, offsets: Sequence[int]) -> str:
        at = "".join(f", {plus(a, d)}, n{a}" for a, d in zip(outer, offsets, strict=True))
        return f"row_of({view}{at})"

    def one(read: Read) -> str:
        at = p.coordinates(read.offsets, wraps=False)[-1]
        if p.boundary == "periodic":
            at = f"in_{read.array}.kind == GRID ? wrap({at}, nx) : {at}"
        return f"{rows[read.array, read.offsets[:-1]]}[{at}]"

    def many(read: Read) -> str:
        row = rows[read.array, read.offsets[:-1]]
        return vector_at(p.type, width, plus(f"{row} + x", read.offsets[-1]))

    pointers = "\n".join(
        f"global const {p.type} *{name} = {row_of(f'in_{array}', offsets)};"
        for (array, offsets), name in rows.items()
    )
    edge = f" || !({p.interior(f, outer)})" * (p.boundary in ("fixed", "zero") and bool(outer))
    vector = f"{vector_at(p.type, width, 'to + x')} = {p.expression(f, many, width)};"
    body = f"""global {p.type} *to = {row_of("out", p.centre[:-1])};
        {pointers}
        int first = max(b.x0, {before}), last = min(b.x1, nx - {after});
        if (last - first < {width}{edge}) first = last = b.x1;
        for (int x = first == b.x0 ? last : b.x0; x < b.x1; x = x + 1 == first ? last : x + 1) {{
            to[x] = {p.cell(f, one)};
        }}
        #pragma unroll 1
        for (long x = (first + {width - 1}) & -{width}; x <= last - {width}; x += {width}) {{
            {vector}
        }}
        for (int end = 0; end < 2 && first < last; end++) {{
            const int x = end ? last - {width} : first;
            if (x % {width}) {vector}
        }}"""
    if len(outer) == 2:
        body = f"for (int y = b.y0; y < b.y1; y++) {{\n{body}\n}}"
    views = "".join(f"View in_{name}, " for name in p.inputs(f))
    at = f"int {outer[:1]}, " * bool(outer)
    return f"""{_INLINE} void formula{f}(View out, {views}Box b, {at}{p.tail_params}) {{
        {body}
    }}
    """


def _sweep(p: Pipeline) -> str:
    count, slots, sizes = len(p.formulas), ring_slots(p), _each(p.axes, "n{a}")
    slow, lag = (p.axes[0], p.radius[0]) if len(p.axes) > 1 else ("", 0)

    def ring(step: str, f: int) -> str:
        level = f"({step})" if slots > 1 else f"({step}) % 2"
        place = f"rings + ({level} * {count} + {f}) * {slots} * plane"
        return f"view({place}, all, plane, row, RING)"

    def latest(name: str, f: int) -> str:
        writers = [e for e, formula in enumerate(p.formulas) if formula.target == name]
        if earlier := [e for e in writers if e < f]:
            return ring("step", earlier[-1])
        return f"step ? {ring('step - 1', writers[-1])} : in_{name}" if writers else f"in_{name}"

    stages = []
    for f, formula in enumerate(p.formulas):
        name, later = formula.target, p.later(f)
        halos = ", ".join(
            plus(f"left * {r}", rest) for r, rest in zip(p.radius, later, strict=True)
        )
        inputs = "".join(f"const View now_{n} = {latest(n, f)};\n" for n in p.inputs(f))
        views = "".join(f"now_{n}, " for n in p.inputs(f))
        rest = f"{slow}, " * bool(slow) + p.tail_args
        out = f"left ? {ring('step', f)} : out_{name}" if f == count - 1 else ring("step", f)
        calls = [f"{_within('b', slow)}formula{f}({out}, {views}b, {rest});"]
        if (
            f < count - 1
            and name in p.fields
            and name not in (e.target for e in p.formulas[f + 1 :])
        ):
            calls.append(
                f"if (!left) {_within('core', slow)}formula{f}(out_{name}, {views}core, {rest});"
            )
        place = f"const int {slow} = front - step * {lag} - {lag - later[0]};" * bool(slow)
        both = "\n".join(calls)
        stages.append(f"""{{
            const Box b = grown(core, {halos}, {sizes});
            {place}
            {inputs}{both}
        }}""")
    step = "\n".join(stages)
    body = f"for (int step = 0, left = steps - 1; step < steps; step++, left--) {{\n{step}\n}}"
    if slow:
        end = f"core.{slow}1 + steps * {lag}"
        body = f"for (int front = all.{slow}0; front < {end}; front++) {{\n{body}\n}}"
    views = "".join(f"View out_{n}, " for n in p.fields)
    views += "".join(f"View in_{n}, " for n in p.fields + p.coefficients)
    rings = f"global {p.type} *rings, long plane, long row"
    return f"""void sweep({views}Box core, int steps, {rings}, {p.tail_params}) {{
        const Box all = grown(core, {", ".join(f"steps * {r}" for r in p.radius)}, {sizes});
        {body}
    }}
    """


def _within(box: str, axis: str) -> str:
    return f"if ({axis} >= {box}.{axis}0 && {axis} < {box}.{axis}1) " * bool(axis)


def _kernel(p: Pipeline) -> str:
    sizes, rank = _each(p.axes, "n{a}"), len(p.axes)
    arrays = p.pointers("out", p.fields, False) + p.pointers("in", p.fields + p.coefficients, False)
    numbers = f"{_each(p.axes, 'int outer_{a}')}, {_each(p.axes, 'int inner_{a}')}, int inner_steps"
    numbers += "".join(f", long {name}" for name in Room._fields)
    plane = "(long)ny * nx" if rank == 3 else "nx"

    def grid(name: str) -> str:
        return f"view({name}, whole, {plane}, nx, GRID)"

    def tile(i: int, side: str) -> str:
        return f"view(own + rings + ({2 * i} + {side}) * tile, all, tile_plane, tile_row, TILE)"

    views = [f"left ? {tile(i, 'side')} : {grid(f'out_{n}')}" for i, n in enumerate(p.fields)]
    views += [f"done ? {tile(i, '!side')} : {grid(f'in_{n}')}" for i, n in enumerate(p.fields)]
    views += [grid(f"in_{name}") for name in p.coefficients]
    counts = [f"tiles_{a}" for a in p.axes]
    places = [" / ".join(["t", *counts[i + 1 :]]) for i in range(rank)]
    given = ",\n".join(views)
    inner = f"""const Box part = {{{_each(p.axes, "{a}, min({a} + inner_{a}, b.{a}1)")}}};
        sweep({given},
        part, now, own, ring_plane, ring_row, {p.tail_args});"""
    for a in reversed(p.axes):
        inner = f"for (int {a} = b.{a}0; {a} < b.{a}1; {a} += inner_{a}) {{\n{inner}\n}}"
    return f"""{OWN_VECTORS}
    kernel void advance({arrays}int steps, global {p.type} *scratch, {numbers}, {p.tail_params}) {{
        global {p.type} *own = scratch + get_global_id(0) * total;
        const Box whole = {{{_each(p.axes, "0, n{a}")}}};
        const long {_each(p.axes, "tiles_{a} = (n{a} - 1) / outer_{a} + 1")};
        const long count = {" * ".join(counts)};
        const long item = get_global_id(0), items = get_global_size(0);
        // Neighbouring tiles stay on one core.
        for (long t = count * item / items; t < count * (item + 1) / items; t++) {{
            const int {_each(p.axes, "{a}0 = {t} % tiles_{a} * outer_{a}", t=places)};
            const Box core = {{{_each(p.axes, "{a}0, min({a}0 + outer_{a}, n{a})")}}};
            const Box all = grown(core, {_each(p.axes, "steps * {r}", r=p.radius)}, {sizes});
            for (int done = 0, side = 0; done < steps; done += inner_steps, side = !side) {{
                const int now = min(inner_steps, steps - done), left = steps - done - now;
                const Box b = grown(core, {_each(p.axes, "left * {r}", r=p.radius)}, {sizes});
                {inner}
            }}
        }}
    }}
    """
