"""What the stencil forms gain: stencils.py eight | devito

`devito` needs Devito and a C compiler with OpenMP. All cores are used, by both sides.
"""

import itertools
import os
import statistics
import sys
from functools import partial

import numpy as np
from common import interleaved, kernel_seconds, report, scratch_home, timed

import hetsched

STEPS = 32


def at(name, *offsets):
    return f"{name}[{','.join(map('{}{:+}'.format, 'ijk', offsets))}]"


def shell(rank, moved, distance=1):
    """The sum of the neighbours that are away along exactly `moved` axes."""
    points = itertools.product((-distance, 0, distance), repeat=rank)
    return f"({' + '.join(at('u', *p) for p in points if np.count_nonzero(p) == moved)})"


def himeno():
    e, s = np.eye(3, dtype=int), "src[i,j,k]"
    for m, (v, w) in enumerate(zip(e, np.roll(e, -1, 0), strict=True)):
        cross = f"{at('u', *v + w)} - {at('u', *v - w)} - {at('u', *w - v)} + {at('u', *-v - w)}"
        s += f" + a{m}[i,j,k]*{at('u', *v)} + c{m}[i,j,k]*{at('u', *-v)} + b{m}[i,j,k]*({cross})"
    return f"u[i,j,k] = u[i,j,k] + 0.8 * (({s}) * a3[i,j,k] - u[i,j,k]) * bnd[i,j,k]"


CENTRE = "u[i,j,k] = 0.4*u[i,j,k]"
FIVE, SEVEN = f"u[i,j] = 0.25*{shell(2, 1)}", f"{CENTRE} + 0.1*{shell(3, 1)}"
SQUARE, CUBE = (4096, 4096), (256, 256, 256)
EIGHT = {
    "3-point": (f"u[i] = 0.5*u[i] + 0.25*{shell(1, 1)}", (1 << 24,)),
    "5-point": (FIVE, SQUARE),
    "9-point": (f"u[i,j] = 0.2*u[i,j] + 0.15*{shell(2, 1)} + 0.05*{shell(2, 2)}", SQUARE),
    "HotSpot": (
        f"u[i,j] = u[i,j] + 0.1*(power[i,j] + {shell(2, 1)} - 4*u[i,j] + 0.01*(80 - u[i,j]))",
        SQUARE,
    ),
    "7-point": (SEVEN, CUBE),
    "13-point": (f"{CENTRE} + 0.07*{shell(3, 1)} + 0.03*{shell(3, 1, 2)}", CUBE),
    "27-point": (
        f"{CENTRE} + 0.05*{shell(3, 1)} + 0.02*{shell(3, 2)} + 0.0075*{shell(3, 3)}",
        CUBE,
    ),
    "Himeno": (himeno(), (128, 128, 256)),
}
rng = np.random.default_rng(0)


def compare(rt, name, formula, shape):
    stencil, device = rt.stencil(formula), rt.devices[0]
    arrays = [rt.array(0.1 + 0.1 * rng.random(shape, np.float32)) for _ in stencil.arrays]

    def seconds(variant, steps=STEPS):
        return kernel_seconds(stencil(*arrays, steps=steps, device=device, variant=variant))

    names = stencil.variants(*arrays, steps=STEPS, device=device)
    trials = stencil.tune(*arrays, steps=STEPS, device=device, budget_seconds=15).best.trials
    times = {trial["variant"]: trial["seconds"] for trial in trials}
    best = {"tuned": None}
    for form in ("overlapped", "hierarchical"):
        own = [n for n in names if n.startswith(form)]
        times |= {n: seconds(n) for n in own[:4] if n not in times}
        best[form] = min((n for n in own if n in times), key=times.get)
    plain = [n for n in names if n.startswith(("plain", "tiles"))]
    best["plain"] = min(plain, key=lambda n: min(seconds(n, 2) for _ in range(2)))
    taken = interleaved({form: partial(seconds, variant) for form, variant in best.items()})
    gains = {form: taken["plain"] / taken[form] for form in ("tuned", "overlapped", "hierarchical")}
    print(f"{name}: {', '.join(f'{form} {gain:.2f}x' for form, gain in gains.items())}")

    guess = next(n for n in names if n.startswith(("overlapped", "tiles")))
    depths = [n for n in names if tile_of(n) == tile_of(guess) and not n.startswith("ghost")]
    rivals = sorted(depths, key=seconds)[:2]
    taken = interleaved({n: partial(seconds, n) for n in {guess, *rivals}})
    share = min(taken.values()) / taken[guess]
    report(f"  the model's {guess}", share, 0.85, at_least=True)
    return gains


def tile_of(name):
    return [part for part in name.split(", ")[1:] if not part.startswith("depth")]


def eight(rt):
    gains = [compare(rt, name, *case) for name, case in EIGHT.items()]
    for form in gains[0]:
        mean = statistics.geometric_mean(gain[form] for gain in gains)
        target = 1.37 if form == "tuned" else None
        report(f"{form} over the best plain tiling, geometric mean", mean, target, at_least=True)


def devito(rt):
    os.environ |= {"DEVITO_LANGUAGE": "openmp", "DEVITO_LOGGING": "ERROR"}
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    from devito import Eq, Grid, Operator, TimeFunction

    for formula, shape, weights, target in (
        (FIVE, (8192,) * 2, (0, 0.25), 2),
        (SEVEN, (384,) * 3, (0.4, 0.1), 1.2),
    ):
        grid, start = Grid(shape), rng.random(shape, np.float32)
        theirs = TimeFunction(name="u", grid=grid, space_order=1)
        near = sum(theirs.subs(d, d + s * d.spacing) for d in grid.dimensions for s in (-1, 1))
        update = weights[0] * theirs + weights[1] * near
        operator = Operator(Eq(theirs.forward, update, subdomain=grid.interior))
        operator.apply(time_M=STEPS - 1, autotune=("aggressive", "preemptive"))
        blocks = operator._state.get("autotuning", [{}])[-1].get("tuned", {})
        theirs.data[:] = start
        stencil, ours = rt.stencil(formula), rt.array(start)
        best = stencil.tune(ours, steps=STEPS, budget_seconds=30).best
        runs = {
            "Devito": partial(operator.apply, time_M=STEPS - 1, **blocks),
            "hetsched": lambda s=stencil, u=ours, d=best.device: s(
                u, steps=STEPS, device=d
            ).result(),
        }
        times = interleaved({name: partial(timed, run) for name, run in runs.items()})
        assert np.allclose(ours.get(), theirs.data[0], atol=1e-4)
        print(
            {n: f"{start.size * STEPS / t / 1e9:.2f} Gpoint/s" for n, t in times.items()},
            best.variant,
        )
        report(
            f"{shape} on {best.device}, over Devito",
            times["Devito"] / times["hetsched"],
            target,
            at_least=True,
        )


with scratch_home() as home, hetsched.Runtime(home=home) as runtime:
    {"eight": eight, "devito": devito}[sys.argv[1]](runtime)
