"""Stencil kernels in which a work-group shares a tile: plain, marching, and with ghost zones."""

import itertools
import math
from collections.abc import Sequence

from hetsched.variants.plans import BARRIER
from hetsched.variants.stencils.cells import Cells, plus
from hetsched.variants.stencils.formulas import Read
from hetsched.variants.stencils.pipeline import Pipeline, name_and_age, version


def _one_stage_head(cells: Cells, f: int) -> str:
    out, move_out = cells.pointers("out", [cells.p.stages[f].target])
    inputs, move_in = cells.pointers("in", cells.p.inputs(f))
    return f"kernel void formula{f}({out}{inputs}{cells.tail_params}) {{\n{move_out}\n{move_in}"


def _here(cells: Cells, f: int) -> str:
    return f"out_{cells.p.stages[f].target}[{cells.index(cells.p.axes)}]"


def plain(cells: Cells, f: int) -> str:
    """A work-item for each cell."""
    ids = ", ".join(f"{a} = get_global_id({d})" for d, a in enumerate(reversed(cells.p.axes)))
    return f"""{_one_stage_head(cells, f)}
        const int {ids};
        if ({" && ".join(f"{a} < n{a}" for a in cells.p.axes)}) {{
            {cells.store(f, _here(cells, f), cells.from_grid)}
        }}
    }}
    """


def copy(p: Pipeline) -> str:
    pointers = f"global {p.type} *out, long to, global const {p.type} *in, long from"
    return f"""kernel void copy({pointers}, long n) {{
        if (get_global_id(0) < n) out[to + get_global_id(0)] = in[from + get_global_id(0)];
    }}
    """


def _planes(p: Pipeline, f: int) -> dict[str, int]:
    """How many planes of each array marching keeps in local memory."""
    counts: dict[str, int] = {}
    for array, (dz, dy, dx) in p.reads(f):
        if dy or dx:
            counts[array] = max(counts.get(array, 1), 2 * p.radii[f][0] + 1 if dz else 1)
    return counts


def march_bytes(p: Pipeline, height: int, width: int) -> int:
    return p.itemsize * max(
        sum(_planes(p, f).values()) * (height + 2 * ry) * (width + 2 * rx)
        for f, (_, ry, rx) in enumerate(p.radii)
    )


def march(cells: Cells, f: int, height: int, width: int) -> str:
    """Zhang and Mueller's form: a group owns a tile of y and x, and walks `run` planes of z."""
    p = cells.p
    (rz, ry, rx), planes = p.radii[f], _planes(p, f)
    window = 2 * rz + 1
    columns = [
        array
        for array in dict.fromkeys(read.array for read in p.reads(f) if read.offsets[0])
        if planes.get(array, 1) == 1
    ]

    def fetch(array: str, *at: str) -> str:
        """What lies beyond the grid is made here, or masked by the cell."""
        inside = [
            f"wrap({c}, n{a})" if p.boundary[a] == "periodic" else f"clamp({c}, 0, n{a} - 1)"
            for c, a in zip(at, "zyx", strict=True)
        ]
        return f"in_{array}[{cells.index(inside)}]"

    def slot(array: str, dz: int) -> str:
        return f"({plus('z - first', dz + rz)}) % {window}" if planes[array] > 1 else "0"

    def load(read: Read) -> str:
        array, (dz, dy, dx) = read
        if array in columns and not (dy or dx):
            return f"column_{array}[{rz + dz}]"
        if array in planes:
            return f"planes_{array}[{slot(array, dz)}][ly + {ry + dy}][lx + {rx + dx}]"
        return cells.from_grid(read)

    declared, fills = [], []
    for array in columns:
        declared.append(f"{p.type} column_{array}[{window}] = {{0}};")
        fills.append(
            f"for (int i = 0; i < {2 * rz}; i++) column_{array}[i] = column_{array}[i + 1];"
        )
        fills.append(f"column_{array}[{2 * rz}] = {fetch(array, f'z + {rz}', 'y', 'x')};")
    for array, count in planes.items():
        rows, row, ahead = height + 2 * ry, width + 2 * rx, rz * (count > 1)
        declared.append(f"local {p.type} planes_{array}[{count}][{rows}][{row}];")
        source = fetch(array, plus("z", ahead), f"y - ly + j - {ry}", f"x - lx + i - {rx}")
        fills.append(f"""for (int j = ly; j < {rows}; j += {height}) {{
            for (int i = lx; i < {row}; i += {width}) {{
                planes_{array}[{slot(array, ahead)}][j][i] = {source};
            }}
        }}""")
    start, fill = "\n".join(declared), "\n".join(fills)
    return f"""{_one_stage_head(cells, f)}
        {start}
        const int x = get_global_id(0), y = get_global_id(1);
        const int lx = get_local_id(0), ly = get_local_id(1);
        const int run = (nz + get_num_groups(2) - 1) / get_num_groups(2);
        const int begin = get_group_id(2) * run, first = begin - {2 * rz};
        for (int z = first; z < begin + run; z++) {{
            {fill}
            {BARRIER}
            if (z >= begin && z < nz && y < ny && x < nx) {{
                {cells.store(f, _here(cells, f), load)}
            }}
            {BARRIER}
        }}
    }}
    """


def ghost_extents(p: Pipeline, core: Sequence[int], depth: int) -> list[int]:
    return [size + 2 * depth * radius for size, radius in zip(core, p.radius, strict=True)]


def _tiles(p: Pipeline) -> list[str]:
    """Each level of each grid, the one being made, and a spare where several stages make it."""
    versions = [version(name, age) for name in p.targets for age in range(p.levels[name] + 1)]
    return versions + [f"spare_{name}" for name in p.targets if len(p.writers(name)) > 1]


def ghost_bytes(p: Pipeline, core: Sequence[int], depth: int) -> int:
    return len(_tiles(p)) * p.itemsize * math.prod(ghost_extents(p, core, depth))


def ghost(cells: Cells, core: Sequence[int], depth: int) -> str:
    """Up to `depth` steps of all formulas on a tile in local memory, which shrinks as it goes."""
    p = cells.p
    extents, dims = ghost_extents(p, core, depth), range(len(p.axes) - 1, -1, -1)

    def over(halos: Sequence[str], body: str, clipped: bool = False) -> str:
        for a, d, size, halo in reversed(list(zip(p.axes, dims, core, halos, strict=True))):
            low, high = f"{a}0 - ({halo})", f"{a}0 + {size} + {halo}"
            if clipped or p.boundary[a] != "periodic":
                low, high = f"max({low}, 0)", f"min({high}, n{a})"
            start, step = f"{low} + (int)get_local_id({d})", f"(int)get_local_size({d})"
            body = f"for (int {a} = {start}; {a} < {high}; {a} += {step}) {{\n{body}\n}}"
        return body

    def in_tile(offsets: Sequence[int]) -> str:
        text = ""
        coordinates = cells.coordinates(offsets, wraps=False)
        for a, at, extent, r in zip(p.axes, coordinates, extents, p.radius, strict=True):
            text = f"({text}) * {extent} + " * bool(text) + plus(f"{at} - {a}0", depth * r)
        return text

    def load(read: Read) -> str:
        tiled = name_and_age(read.array)[1] is not None
        return f"now_{read.array}[{in_tile(read.offsets)}]" if tiled else cells.from_grid(read)

    def rotated(*names: str) -> str:
        """Each takes the next one's tile, and the last the first's."""
        chain = ["swap", *(f"now_{name}" for name in names), "swap"]
        return " ".join(f"{to} = {source};" for to, source in itertools.pairwise(chain))

    here, stages = in_tile(p.centre), []
    for f, stage in enumerate(p.stages):
        halos = [plus(f"left * {r}", rest) for r, rest in zip(p.radius, p.later[f], strict=True)]
        new = version(stage.target, 0)
        to = f"spare_{stage.target}" if p.writers(stage.target, f) else new
        stages += [over(halos, cells.store(f, f"now_{to}[{here}]", load)), BARRIER]
        stages += [rotated(new, to)] * (to != new)
    stages += [rotated(*(version(n, age) for age in range(p.levels[n], -1, -1))) for n in p.fields]
    tiles = "\n".join(
        f"local {p.type} tile_{name}[{math.prod(extents)}], *now_{name} = tile_{name};"
        for name in _tiles(p)
    )
    corner = ", ".join(
        f"{a}0 = get_group_id({d}) * {n}" for a, d, n in zip(p.axes, dims, core, strict=True)
    )
    loads = "\n".join(
        f"now_{v}[{here}] = {cells.from_grid(Read(v, p.centre))};" for v in p.ages(p.history)
    )
    stores = "\n".join(
        f"if (steps >= {name_and_age(v)[1]}) out_{v}[{cells.index(p.axes)}] = now_{v}[{here}];"
        for v in p.ages(p.levels)
    )
    outputs, move_out = cells.pointers("out", p.ages(p.levels))
    inputs, move_in = cells.pointers("in", p.ages(p.history) + p.coefficients)
    step = "\n".join(stages)
    return f"""kernel void advance({outputs}{inputs}int steps, {cells.tail_params}) {{
        {tiles}
        {move_out}{move_in}
        local {p.type} *swap;
        const int {corner};
        {over([f"steps * {radius}" for radius in p.radius], loads)}
        {BARRIER}
        for (int left = steps - 1; left >= 0; left--{", tick++" * cells.has_time}) {{
            {step}
        }}
        {over(["0"] * len(core), stores, clipped=True)}
    }}
    """
