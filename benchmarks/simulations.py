"""Three simulations: simulations.py devito [NAME...] | first

`devito` times them, tuned, against Devito with OpenMP, which needs a C compiler. `first` times an
untuned first call in a new process with empty caches, over that of the manual's example.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
from common import interleaved, report, scratch_home, timed

import hetsched

STEPS = 32
EIGHTH = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
rng = np.random.default_rng(0)


def shell(name, indices, distance):
    cells = (indices.replace(i, f"{i}{d:+}") for i in indices[::2] for d in (-distance, distance))
    return f"({' + '.join(f'{name}[t,{cell}]' for cell in cells)})"


LAPLACIAN = " + ".join(
    [
        f"{3 * EIGHTH[0]} * u[t,i,j,k]",
        *(f"{EIGHTH[d]} * {shell('u', 'i,j,k', d)}" for d in range(1, 5)),
    ]
)
FORMULAS = {
    "wave": f"""u[t+1,i,j,k] = d[i] * (2 * u[t,i,j,k] - d[i] * u[t-1,i,j,k]
            + c[i,j,k] * ({LAPLACIAN}))
        u[t+1,10,11,12] += src[t]""",
    "gray-scott": f"""u[t+1,i,j] = u[t,i,j] + 0.16 * ({shell("u", "i,j", 1)} - 4 * u[t,i,j])
            - u[t,i,j] * v[t,i,j]**2 + 0.035 * (1 - u[t,i,j])
        v[t+1,i,j] = v[t,i,j] + 0.08 * ({shell("v", "i,j", 1)} - 4 * v[t,i,j])
            + u[t,i,j] * v[t,i,j]**2 - 0.095 * v[t,i,j]""",
    "fdtd": """hx[t+1,i,j] = hx[t,i,j] - 0.5 * (ez[t,i,j+1] - ez[t,i,j])
        hy[t+1,i,j] = hy[t,i,j] + 0.5 * (ez[t,i+1,j] - ez[t,i,j])
        ez[t+1,i,j] = ez[t,i,j]
            + 0.5 * (hy[t+1,i,j] - hy[t+1,i-1,j] - hx[t+1,i,j] + hx[t+1,i,j-1])
        ez[t+1,10,11] += src[t]""",
    "manual": "u[i,j] = 0.25 * (u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1]) + power[i,j]",
}
SHAPES = {"wave": (384,) * 3, "gray-scott": (4096,) * 2, "fdtd": (4096,) * 2}


def arrays_for(stencil, shape):
    shapes = {name: max(stencil._least_shapes(name, shape, STEPS)) for name in stencil.arrays}
    ranges = {"d": (0.98, 1), "c": (0.05, 0.1)}
    return {
        n: rng.uniform(*ranges.get(n, (0.1, 0.4)), own).astype(np.float32)
        for n, own in shapes.items()
    }


def in_devito(name, shape, start):
    """The operator, and the functions that hold its grids. Its edges are fixed like ours."""
    from devito import Eq, Function, Grid, Operator, SubDimension, TimeFunction

    grid = Grid(shape)
    t, time, axes = grid.stepping_dim, grid.time_dim, grid.dimensions
    fields = {
        n: TimeFunction(
            name=n, grid=grid, time_order=len(a), space_order=4 if name == "wave" else 1
        )
        for n, a in start.items()
        if a.ndim > len(shape)
    }

    def given(n, dimensions):
        function = Function(name=n, dimensions=dimensions, shape=start[n].shape)
        function.data[:] = start[n]
        return function

    def moved(f, axis, d):
        return f.subs(axes[axis], axes[axis] + d * axes[axis].spacing)

    def around(f, d):
        return sum(moved(f, axis, step) for axis in range(len(shape)) for step in (-d, d))

    def update(f, value, *margins):
        inner = {
            a: SubDimension.middle(f"{a}{f.name}", a, *m)
            for a, m in zip(axes, margins, strict=True)
        }
        return Eq(f.forward, value).subs(inner)

    def source(f, *cell):
        return Eq(f[(t + 1, *cell)], f[(t + 1, *cell)] + given("src", (time,)))

    if name == "wave":
        u, d = fields["u"], given("d", axes[:1])
        spread = 3 * EIGHTH[0] * u + sum(EIGHTH[r] * around(u, r) for r in range(1, 5))
        value = d * (2 * u - d * u.backward + given("c", axes) * spread)
        equations = [update(u, value, *[(4, 4)] * 3), source(u, 10, 11, 12)]
    elif name == "gray-scott":
        u, v, inner = fields["u"], fields["v"], grid.interior
        equations = [
            Eq(
                u.forward,
                u + 0.16 * (around(u, 1) - 4 * u) - u * v**2 + 0.035 * (1 - u),
                subdomain=inner,
            ),
            Eq(
                v.forward, v + 0.08 * (around(v, 1) - 4 * v) + u * v**2 - 0.095 * v, subdomain=inner
            ),
        ]
    else:
        hx, hy, ez = (fields[n] for n in ("hx", "hy", "ez"))
        curl = hy.forward - moved(hy.forward, 0, -1) - hx.forward + moved(hx.forward, 1, -1)
        equations = [
            update(hx, hx - 0.5 * (moved(ez, 1, 1) - ez), (0, 0), (0, 1)),
            update(hy, hy + 0.5 * (moved(ez, 0, 1) - ez), (0, 1), (0, 0)),
            update(ez, ez + 0.5 * curl, (1, 0), (1, 0)),
            source(ez, 10, 11),
        ]
    return Operator(equations), fields


def against_devito(rt, name):
    stencil, shape = rt.stencil(FORMULAS[name]), SHAPES[name]
    start = arrays_for(stencil, shape)
    for levels in (a for a in start.values() if a.ndim > len(shape)):
        levels[:] = levels[0]  # so that every slot has the same edges
    operator, fields = in_devito(name, shape, start)
    operator.apply(time_m=0, time_M=STEPS - 1, autotune=("aggressive", "preemptive"))
    blocks = operator._state.get("autotuning", [{}])[-1].get("tuned", {})
    for n, field in fields.items():
        field.data[:] = start[n][0]
    ours = {n: rt.array(array) for n, array in start.items()}
    best = stencil.tune(**ours, steps=STEPS, budget_seconds=30, device=rt.devices[0]).best
    runs = {
        "Devito": partial(operator.apply, time_m=0, time_M=STEPS - 1, **blocks),
        "hetsched": lambda: stencil(**ours, steps=STEPS, device=best.device).result(),
    }
    for run in runs.values():
        run()
    for n, field in fields.items():
        np.testing.assert_allclose(
            ours[n].get()[-1], field.data[STEPS % len(field.data)], atol=1e-3
        )
    times = interleaved({side: partial(timed, run) for side, run in runs.items()})
    print(
        {n: f"{np.prod(shape) * STEPS / t / 1e9:.2f} Gpoint/s" for n, t in times.items()},
        best.variant,
    )
    report(
        f"{name}, with the same results, over Devito",
        times["Devito"] / times["hetsched"],
        1.5,
        at_least=True,
    )


def first_call(name, boundary, *shape):
    with scratch_home() as home, hetsched.Runtime(home=home) as rt:
        stencil = rt.stencil(FORMULAS[name], boundary)
        arrays = arrays_for(stencil, tuple(map(int, shape)))
        print(
            max(
                timed(lambda d=d: stencil(**arrays, steps=STEPS, device=d).result())
                for d in rt.devices
            )
        )


def first_calls():
    def seconds(*case):
        with scratch_home() as cache:
            command = [sys.executable, __file__, "one", *map(str, case)]
            return float(
                subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache})
            )

    cases = [
        ("manual", "fixed", 300, 400),
        ("wave", "periodic", 24, 28, 32),
        ("wave", "fixed", 96, 96, 96),
    ]
    cases += [("gray-scott", "periodic", 256, 256), ("fdtd", "zero", 300, 400)]
    times = interleaved({case: partial(seconds, *case) for case in cases}, 3)
    for case in cases[1:]:
        report(
            f"{case}, on the slower device, over {times[cases[0]]:.2f} s",
            times[case] / times[cases[0]],
            5,
        )


if sys.argv[1] == "one":
    first_call(*sys.argv[2:])
elif sys.argv[1] == "first":
    first_calls()
else:
    os.environ |= {"DEVITO_LANGUAGE": "openmp", "DEVITO_LOGGING": "ERROR"}
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    for simulation in sys.argv[2:] or SHAPES:
        with scratch_home() as folder, hetsched.Runtime(home=folder) as runtime:
            against_devito(runtime, simulation)
