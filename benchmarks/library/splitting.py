"""One launch on both devices.

The ideal is 1 / (1/t1 + 1/t2), from the whole launch's time on each device alone.
"""

from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import hetsched
from benchmarks.common import PAIR, interleaved, report, scratch_home, timed
from benchmarks.library.mixed import MAKERS, SOURCE

OWN = Path(__file__).with_name("splitting.cl")
WARM_UP = 4


def waited(kernel, *args, **options):
    return timed(lambda: kernel(*args, **options).result())


def against_ideal(rt, run, warm_up=WARM_UP):
    """`run(device)` gives seconds. Return the split's over the ideal, and the devices' own."""
    forms = {device: partial(run, device) for device in (*rt.devices, None)}
    for form in forms.values():
        for _ in range(warm_up):
            form()
    times = interleaved(forms)
    split = times.pop(None)
    return split * sum(1 / seconds for seconds in times.values()), list(times.values())


def mixed_launch(rt, name, scale):
    make = next(make for make in MAKERS if make.__name__ == f"_{name}")
    case = make(np.random.default_rng(0), scale)
    inputs = (rt.array(x) if isinstance(x, np.ndarray) else x for x in case.inputs)
    out = rt.zeros(case.expected.shape, case.expected.dtype)
    return rt.program(SOURCE)[name], (case.global_size, case.local_size, out, *inputs)


def own_launch(rt, name, scale):
    if name == "mandelbrot":
        n = 64 * round(8 * scale**0.5)
        return rt.program(OWN)[name], ((n, n), None, rt.zeros((n, n), np.int32), n)
    n = 256 * round(16 * scale**0.5)
    matrix = rt.array(np.ones((n, n), np.float32))
    return rt.program(OWN)[name], ((n,), None, rt.zeros(n, np.float32), matrix, n)


def warm(rt):
    """Every kernel that can be split is tried. Those within 3x on the two devices count."""
    names = [name for name, info in hetsched.analyze(SOURCE).items() if info.splittable]
    close, every = [], []
    for name in (*names, "mandelbrot", "triangle"):
        make, scale = partial(mixed_launch if name in names else own_launch, rt, name), 1.0
        while True:
            kernel, args = make(scale)
            least = min(waited(kernel, *args, device=d) for d in rt.devices for _ in range(2))
            if least > 0.05:
                break
            scale *= min(max(0.06 / least, 1.3), 8)
        ratio, times = against_ideal(rt, lambda device: waited(kernel, *args, device=device))  # noqa: B023
        close += [ratio] * (max(times) < 3 * min(times))
        every.append(ratio)
    report(
        f"The {len(close)} kernels within 3x on the two devices: geometric mean",
        geometric_mean(close),
    )
    report(f"The worst of all {len(every)}", max(every))


with scratch_home() as folder, hetsched.Runtime(PAIR, home=folder) as runtime:
    warm(runtime)
