"""Stream programs: the form chosen at each shape, and fusion. All cores, on each runtime."""

from functools import partial

import numpy as np
from common import interleaved, kernel_seconds, report, scratch_home

import hetsched

ITEMS = 1 << 24
rng = np.random.default_rng(0)


def matrix_vector(rt, device):
    """Each row of the matrix times one vector. Every other shape is left untuned."""
    stream, values = rt.stream().zip("x * y").reduce_rows("a + b", 0), rng.random(ITEMS, np.float32)

    def call(rows):
        return rt.array(values.reshape(rows, -1)), rt.array(values[: ITEMS // rows])

    for rows in (4 * 16**i for i in range(6)):
        stream.tune(*call(rows), budget_seconds=8, device=device)
    names, losses, gains = stream.variants(*call(4), device=device), [], {}
    names = [name for name in names if "unfused" not in name]
    for rows in (4**i for i in range(1, 12)):
        args, out = call(rows), rt.empty(rows, np.float32)

        def seconds(variant, args=args, out=out):
            return min(
                kernel_seconds(stream(*args, out=out, device=device, variant=variant))
                for _ in range(3)
            )

        first = {name: seconds(name) for name in names}
        best = min(sorted(names, key=first.get)[:4], key=seconds)
        times = interleaved({name: partial(seconds, name) for name in (None, best)}, 11)
        chosen = stream.generate(*args, device=device).variant
        losses.append(1.0 if chosen == best else times[None] / times[best])
        report(f"{rows} rows: {chosen}, over the best", losses[-1])
        gains = {name: max(gains.get(name, 0), first[name] / times[None]) for name in names}
    report("the worst", max(losses), 1.1)
    print(
        f"{sum(gain >= 2 for gain in gains.values())} of {len(gains)} fixed forms lose 2x somewhere"
    )
    steadiest = min(gains, key=gains.get)
    report(
        f"most gain over the steadiest fixed form, {steadiest}", gains[steadiest], 2, at_least=True
    )


def fusion(rt, device):
    stream = rt.stream().map("x * x").map("2 * x + 1").reduce("a + b", 0)
    x = rt.array(rng.random(ITEMS, np.float32))
    runs = {
        form: lambda form=form: kernel_seconds(stream(x, device=device, variant=form))
        for form in ("fused", "unfused")
    }
    times = interleaved(runs)
    report(
        "map, map, reduce: fused over unfused",
        times["unfused"] / times["fused"],
        1.5,
        at_least=True,
    )


with scratch_home() as home, hetsched.Runtime(home=home) as runtime:
    for each in runtime.devices:
        print(each.id)
        fusion(runtime, each)
        matrix_vector(runtime, each)
