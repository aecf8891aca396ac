"""Stencil kernels in which a work-group shares a tile: plain, marching, and with ghost zones."""

import math
from collections.abc import Sequence

from hetsched.variants.plans import BARRIER
from hetsched.variants.stencils.parsing import Read
from hetsched.variants.stencils.pipeline import Pipeline, plus


def _one_formula_head(p: Pipeline, f: int) -> str:
    inputs = p.pointers("in", p.inputs(f))
    return f"kernel void formula{f}(global {p.type} *out, {inputs}{p.tail_params})"


def plain(p: Pipeline, f: int) -> str:
    """A work-item for each cell."""
    ids = ", ".join(f"{a} = get_global_id({d})" for d, a in enumerate(reversed(p.axes)))
    return f"""{_one_formula_head(p, f)} {{
        const int {ids};
        if ({" && ".join(f"{a} < n{a}" for a in p.axes)}) {{
            out[{p.index(p.axes)}] = {p.cell(f, p.from_grid)};
        }}
    }}
    """


def copy(p: Pipeline) -> str:
    return f"""kernel void copy(global {p.type} *out, global const {p.type} *in, long n) {{
        if (get_global_id(0) < n) out[get_global_id(0)] = in[get_global_id(0)];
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


def march(p: Pipeline, f: int, height: int, width: int) -> str:
    """Zhang and Mueller's form: a group owns a tile of y and x, and walks `run` planes of z."""
    (rz, ry, rx), planes = p.radii[f], _planes(p, f)
    window = 2 * rz + 1
    columns = [
        array
        for array in dict.fromkeys(read.array for read in p.reads(f) if read.offsets[0])
        if planes.get(array, 1) == 1
    ]

    def fetch(array: str, *at: str) -> str:
        """What lies beyond the grid is made here, or masked by the cell."""
        rule = "wrap({}, n{})" if p.boundary == "periodic" else "clamp({}, 0, n{} - 1)"
        return f"in_{array}[{p.index([rule.format(c, a) for c, a in zip(at, 'zyx', strict=True)])}]"

    def slot(array: str, dz: int) -> str:
        return f"({plus('z - first', dz + rz)}) % {window}" if planes[array] > 1 else "0"

    def load(read: Read) -> str:
        array, (dz, dy, dx) = read
        if array in columns and not (dy or dx):
            return f"column_{array}[{rz + dz}]"
        if array in planes:
            return f"planes_{array}[{slot(array, dz)}][ly + {ry + dy}][lx + {rx + dx}]"
        return p.from_grid(read)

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
    return f"""{_one_formula_head(p, f)} {{
        {start}
        const int x = get_global_id(0), y = get_global_id(1);
        const int lx = get_local_id(0), ly = get_local_id(1);
        const int run = (nz + get_num_groups(2) - 1) / get_num_groups(2);
        const int begin = get_group_id(2) * run, first = begin - {2 * rz};
        for (int z = first; z < begin + run; z++) {{
            {fill}
            {BARRIER}
            if (z >= begin && z < nz && y < ny && x < nx) {{
                out[{p.index(p.axes)}] = {p.cell(f, load)};
            }}
            {BARRIER}
        }}
    }}
    """


def ghost_extents(p: Pipeline, core: Sequence[int], depth: int) -> list[int]:
    return [size + 2 * depth * radius for size, radius in zip(core, p.radius, strict=True)]


def ghost_bytes(p: Pipeline, core: Sequence[int], depth: int) -> int:
    return 2 * len(p.targets) * p.itemsize * math.prod(ghost_extents(p, core, depth))


def ghost(p: Pipeline, core: Sequence[int], depth: int) -> str:
    """Up to `depth` steps of all formulas on a tile in local memory, which shrinks as it goes."""
    extents, dims = ghost_extents(p, core, depth), range(len(p.axes) - 1, -1, -1)

    def over(halos: Sequence[str], body: str, clipped: bool = p.boundary != "periodic") -> str:
        for a, d, size, halo in reversed(list(zip(p.axes, dims, core, halos, strict=True))):
            low, high = f"{a}0 - ({halo})", f"{a}0 + {size} + {halo}"
            low, high = (f"max({low}, 0)", f"min({high}, n{a})") if clipped else (low, high)
            start, step = f"{low} + (int)get_local_id({d})", f"(int)get_local_size({d})"
            body = f"for (int {a} = {start}; {a} < {high}; {a} += {step}) {{\n{body}\n}}"
        return body

    def in_tile(offsets: Sequence[int]) -> str:
        text = ""
        coordinates = p.coordinates(offsets, wraps=False)
        for a, at, extent, r in zip(p.axes, coordinates, extents, p.radius, strict=True):
            text = f"({text}) * {extent} + " * bool(text) + plus(f"{at} - {a}0", depth * r)
        return text

    def load(read: Read) -> str:
        tiled = read.array in p.targets
        return f"now_{read.array}[{in_tile(read.offsets)}]" if tiled else p.from_grid(read)

    here, stages = in_tile(p.centre), []
    for f, formula in enumerate(p.formulas):
        name, later = formula.target, zip(p.radius, p.later(f), strict=True)
        halos = [plus(f"left * {radius}", rest) for radius, rest in later]
        stages += [over(halos, f"next_{name}[{here}] = {p.cell(f, load)};"), BARRIER]
        stages.append(f"swap = now_{name}; now_{name} = next_{name}; next_{name} = swap;")
    tiles = "\n".join(
        f"local {p.type} tiles_{name}[2][{math.prod(extents)}];\n"
        f"local {p.type} *now_{name} = tiles_{name}[0], *next_{name} = tiles_{name}[1];"
        for name in p.targets
    )
    corner = ", ".join(
        f"{a}0 = get_group_id({d}) * {n}" for a, d, n in zip(p.axes, dims, core, strict=True)
    )
    loads = "\n".join(f"now_{n}[{here}] = {p.from_grid(Read(n, p.centre))};" for n in p.fields)
    stores = "\n".join(f"out_{n}[{p.index(p.axes)}] = now_{n}[{here}];" for n in p.fields)
    arrays = p.pointers("out", p.fields, False) + p.pointers("in", p.fields + p.coefficients)
    step = "\n".join(stages)
    return f"""kernel void advance({arrays}int steps, {p.tail_params}) {{
        {tiles}
        local {p.type} *swap;
        const int {corner};
        {over([f"steps * {radius}" for radius in p.radius], loads)}
        {BARRIER}
        for (int left = steps - 1; left >= 0; left--) {{
            {step}
        }}
        {over(["0"] * len(core), stores, clipped=True)}
    }}
    """
