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
from hetsched.variants.stencils.cells import Cells, plus
from hetsched.variants.stencils.formulas import Patch, Read
from hetsched.variants.stencils.pipeline import OWN_VALUE, Pipeline, name_and_age, version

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
    """The most rows or planes between one being made and the oldest that is still to be read."""
    slots = 1
    for f in p.each if len(p.axes) > 1 else ():
        for read in p.reads(f):
            name, age = name_and_age(read.array)
            if age is not None:
                writer = p.writers(name, None if age else f)[-1]
                behind = age * p.radius[0] + p.later[writer][0] - p.later[f][0]
                slots = max(slots, behind + abs(read.offsets[0]) + 1)
    return slots


def _ring_levels(p: Pipeline, depth: int) -> int:
    """In one dimension a step is done before the next begins, so a few rings take turns."""
    return depth if len(p.axes) > 1 else min(depth, max(p.history.values()) + 1)


def room(p: Pipeline, tiling: Tiling, shape: Sequence[int]) -> Room:
    def layout(core: Sequence[int], depth: int) -> tuple[int, int, int]:
        sizes = [n + 2 * depth * r for n, r in zip(core, p.radius, strict=True)]
        limits = zip(sizes, shape, p.boundary.values(), strict=True)
        sizes = [size if kind == "periodic" else min(size, n) for size, n, kind in limits]
        # An odd number of cache lines keeps neighbouring rows and planes out of one cache set.
        row = (pieces(sizes[-1], _ALIGN) + 1 | 1) * _ALIGN
        return row, row * (math.prod(sizes[1:-1]) | 1), sizes[0] if len(sizes) > 1 else 1

    ring_row, ring_plane, _ = layout(tiling.inner, tiling.inner_depth)
    rings = _ring_levels(p, tiling.inner_depth) * len(p.stages) * ring_slots(p) * ring_plane
    row, plane, planes = layout(tiling.outer, tiling.depth)
    tile = plane * planes * (tiling.depth > tiling.inner_depth)
    return Room(ring_row, ring_plane, rings, row, plane, tile, rings + 2 * len(p.fields) * tile)


def source(cells: Cells, width: int) -> str:
    formulas = (_formula(cells, f, width) for f in cells.p.each)
    text = "\n".join(
        [_views(cells.p), *formulas, _keep(cells.p, width), _sweep(cells), _kernel(cells)]
    )
    return f"{loose_vectors(text)}\n{text}"


def _each(axes: str, template: str, joint: str = ", ", **columns: Sequence[object]) -> str:
    return joint.join(
        template.format(a=axis, **{name: values[i] for name, values in columns.items()})
        for i, axis in enumerate(axes)
    )


def _views(p: Pipeline) -> str:
    outer = p.axes[:-1]
    rules = {
        "periodic": "if (v.kind == GRID) {a} = wrap({a}, n{a});",
        "clamp": "{a} = clamp({a}, 0, n{a} - 1);",
    }
    inside = "\n".join(rules.get(p.boundary[a], "").format(a=a) for a in outer)
    slow = f"v.kind == RING ? (uint)({outer[:1]} - v.first) % {ring_slots(p)}u : (long){outer[:1]}"
    offset = f" + ({slow}) * v.plane" * bool(outer) + " + y * v.row" * (len(outer) == 2)
    grown = ", ".join(
        f"b.{a}0 - {a}, b.{a}1 + {a}"
        if kind == "periodic"
        else f"max(b.{a}0 - {a}, 0), min(b.{a}1 + {a}, n{a})"
        for a, kind in p.boundary.items()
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
        const Box wide = {{{grown}}};
        return wide;
    }}

    {_INLINE} global {p.type} *row_of(View v{_each(outer, ", int {a}, int n{a}", "")}) {{
        {inside}
        return v.p + (v.at{offset});
    }}
    """


def _row_of(p: Pipeline, view: str, offsets: Sequence[int]) -> str:
    at = "".join(f", {plus(a, d)}, n{a}" for a, d in zip(p.axes[:-1], offsets, strict=False))
    return f"row_of({view}{at})"


def _over_rows(p: Pipeline, body: str) -> str:
    return f"for (int y = b.y0; y < b.y1; y++) {{\n{body}\n}}" if len(p.axes) == 3 else body


def _formula(cells: Cells, f: int, width: int) -> str:
    """One row or plane. Cells near an edge go one by one, and the rest in vectors."""
    p = cells.p
    outer, (before, after), type = p.axes[:-1], p.margins[f][-1], str(p.type)
    keys = dict.fromkeys((read.array, read.offsets[:-1]) for read in p.reads(f))
    rows = {key: f"row{i}" for i, key in enumerate(keys)}

    def one(read: Read) -> str:
        at = cells.coordinates(read.offsets, wraps=False)[-1]
        if p.boundary["x"] == "periodic":
            at = f"in_{read.array}.kind == GRID ? wrap({at}, nx) : {at}"
        return f"{rows[read.array, read.offsets[:-1]]}[{at}]"

    def many(read: Read) -> str:
        row = rows[read.array, read.offsets[:-1]]
        return vector_at(type, width, plus(f"{row} + x", read.offsets[-1]))

    def patched(patch: Patch) -> str:
        along = "x = b.x0; x < b.x1; x++"
        if patch.at[-1] is not None:
            ahead = f"({cells.position(patch.at[-1], 'x')} - b.x0 % nx + nx) % nx"
            along = f"x = b.x0 + {ahead}; x < b.x1; x += nx"
        return f"""if ({cells.is_at(patch, outer)}) for (int {along}) {{
            {type} {OWN_VALUE} = to[x];
            {cells.patch(patch, one)}
            to[x] = {OWN_VALUE};
        }}"""

    pointers = "\n".join(
        f"global const {type} *{name} = {_row_of(p, f'in_{array}', offsets)};"
        for (array, offsets), name in rows.items()
    )
    edge = cells.interior(f, outer, ("fixed", "zero"))
    vector = f"{vector_at(type, width, 'to + x')} = {cells.vector(f, many, width)};"
    patches = "\n".join(map(patched, p.stages[f].patches))
    body = f"""global {type} *to = {_row_of(p, "out", p.centre)};
        {pointers}
        int first = max(b.x0, {before}), last = min(b.x1, nx - {after});
        if (last - first < {width} || !({edge})) first = last = b.x1;
        #pragma unroll 1
        for (int x = first == b.x0 ? last : b.x0; x < b.x1; x = x + 1 == first ? last : x + 1) {{
            to[x] = {cells.value(f, one)};
        }}
        #pragma unroll 1
        for (long x = (first + {width - 1}) & -{width}; x <= last - {width}; x += {width}) {{
            {vector}
        }}
        #pragma unroll 1
        for (int end = 0; end < 2 && first < last; end++) {{
            const int x = end ? last - {width} : first;
            if (x % {width}) {vector}
        }}
        {patches}"""
    views = "".join(f"View in_{name}, " for name in p.inputs(f))
    at = f"int {outer[:1]}, " * bool(outer)
    return f"""{_INLINE} void formula{f}(View out, {views}Box b, {at}{cells.tail_params}) {{
        {_over_rows(p, body)}
    }}
    """


def _keep(p: Pipeline, width: int) -> str:
    """Copies a row or plane that later steps need too, from its ring to the result."""
    to, source = (vector_at(str(p.type), width, f"{row} + x") for row in ("to", "from"))
    body = f"""global {p.type} *to = {_row_of(p, "out", p.centre)};
        global {p.type} *from = {_row_of(p, "in", p.centre)};
        long x = b.x0;
        for (; x <= b.x1 - {width}; x += {width}) {to} = {source};
        for (; x < b.x1; x++) to[x] = from[x];"""
    at = f"int {p.axes[0]}, " * (len(p.axes) > 1)
    return f"""{_INLINE} void keep(View out, View in, Box b, {at}{_each(p.axes, "int n{a}")}) {{
        {_over_rows(p, body)}
    }}
    """


def _sweep(cells: Cells) -> str:
    p = cells.p
    count, slots, sizes = len(p.stages), ring_slots(p), _each(p.axes, "n{a}")
    slow, lag = (p.axes[0], p.radius[0]) if len(p.axes) > 1 else ("", 0)
    at = f"{slow}, " * bool(slow)

    def ring(step: str, f: int) -> str:
        level = f"({step})" if slow else f"({step}) % {max(p.history.values()) + 1}"
        place = f"rings + ({level} * {count} + {f}) * {slots} * plane"
        return f"view({place}, all, plane, row, RING)"

    def latest(array: str, f: int) -> str:
        name, age = name_and_age(array)
        if not age:
            return f"in_{array}" if age is None else ring("step", p.writers(name, f)[-1])
        given = "".join(f"step == {s} ? in_{version(name, age - s)} : " for s in range(age))
        return given + ring(f"step - {age}", p.writers(name)[-1])

    stages = []
    for f, stage in enumerate(p.stages):
        name, later, out, kept = stage.target, p.later[f], ring("step", f), ""
        if name in p.fields and f == p.writers(name)[-1]:
            # The last step writes straight to the result, unless a later stage reads it.
            direct = not any(version(name, 0) in p.inputs(g) for g in p.each[f + 1 :])
            out = f"left ? {out} : out_{version(name, 1)}" if direct else out
            if steps_left := range(direct, p.levels[name]):
                result = "".join(
                    f"left == {n} ? out_{version(name, n + 1)} : " for n in steps_left[:-1]
                )
                result += f"out_{version(name, p.levels[name])}"
                kept = f"if (left >= {steps_left[0]} && left <= {steps_left[-1]}) "
                kept += f"{_within('core', slow)}keep({result}, out, core, {at}{sizes});"
        halos = ", ".join(
            plus(f"left * {r}", rest) for r, rest in zip(p.radius, later, strict=True)
        )
        inputs = "".join(f"const View now_{n} = {latest(n, f)};\n" for n in p.inputs(f))
        views = "".join(f"now_{n}, " for n in p.inputs(f))
        place = f"const int {slow} = front - step * {lag} - {lag - later[0]};" * bool(slow)
        stages.append(f"""{{
            const Box b = grown(core, {halos}, {sizes});
            {place}
            {inputs}const View out = {out};
            {_within("b", slow)}formula{f}(out, {views}b, {at}{cells.tail_args("step")});
            {kept}
        }}""")
    step = "\n".join(stages)
    body = f"for (int step = 0, left = steps - 1; step < steps; step++, left--) {{\n{step}\n}}"
    if slow:
        end = f"core.{slow}1 + steps * {lag}"
        body = f"for (int front = all.{slow}0; front < {end}; front++) {{\n{body}\n}}"
    views = "".join(f"View out_{v}, " for v in p.ages(p.levels))
    views += "".join(f"View in_{v}, " for v in p.ages(p.history) + p.coefficients)
    rings = f"global {p.type} *rings, long plane, long row"
    return f"""void sweep({views}Box core, int steps, {rings}, {cells.tail_params}) {{
        const Box all = grown(core, {", ".join(f"steps * {r}" for r in p.radius)}, {sizes});
        {body}
    }}
    """


def _within(box: str, axis: str) -> str:
    return f"if ({axis} >= {box}.{axis}0 && {axis} < {box}.{axis}1) " * bool(axis)


def _kernel(cells: Cells) -> str:
    p = cells.p
    sizes, rank = _each(p.axes, "n{a}"), len(p.axes)
    outputs, move_out = cells.pointers("out", p.ages(p.levels))
    inputs, move_in = cells.pointers("in", p.ages(p.history) + p.coefficients)
    numbers = f"global {p.type} *scratch, {_each(p.axes, 'int outer_{a}')}, "
    numbers += f"{_each(p.axes, 'int inner_{a}')}, int inner_steps"
    numbers += "".join(f", long {name}" for name in Room._fields)
    plane = "(long)ny * nx" if rank == 3 else "nx"

    def grid(name: str) -> str:
        return f"view((global {p.type} *){name}, whole, {plane}, nx, GRID)"

    def tile(array: str, side: str) -> str:
        """Between phases. There are two levels of tiles only where no grid has two of time."""
        at = 2 * p.fields.index(name_and_age(array)[0])
        return f"view(own + rings + ({at} + {side}) * tile, all, tile_plane, tile_row, TILE)"

    views = [f"left ? {tile(v, 'side')} : {grid(f'out_{v}')}" for v in p.ages(p.levels)]
    views += [f"done ? {tile(v, '!side')} : {grid(f'in_{v}')}" for v in p.ages(p.history)]
    views += [grid(f"in_{name}") for name in p.coefficients]
    counts = [f"tiles_{a}" for a in p.axes]
    places = [" / ".join(["t", *counts[i + 1 :]]) for i in range(rank)]
    given = ",\n".join(views)
    inner = f"""const Box part = {{{_each(p.axes, "{a}, min({a} + inner_{a}, b.{a}1)")}}};
        sweep({given},
        part, now, own, ring_plane, ring_row, {cells.tail_args("done")});"""
    for a in reversed(p.axes):
        inner = f"for (int {a} = b.{a}0; {a} < b.{a}1; {a} += inner_{a}) {{\n{inner}\n}}"
    return f"""{OWN_VECTORS}
    kernel void advance({outputs}{inputs}int steps, {numbers}, {cells.tail_params}) {{
        {move_out}{move_in}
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
