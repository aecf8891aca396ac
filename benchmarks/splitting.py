"""One launch on both devices: splitting.py warm | suite | stencil EDGE | first

The ideal is 1 / (1/t1 + 1/t2), from the whole launch's time on each device alone.
"""

import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean, median

import numpy as np
from common import BED, CLOSE_REPEATS, REPEATS, interleaved, report, scratch_home, timed
from mixed import MAKERS, SOURCE

import hetsched
from hetsched.suite.cases import SIZES, make_cases
from hetsched.suite.watching import Watcher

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
    close = []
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
        report(f"{name} ({', '.join(f'{t * 1e3:.0f} ms' for t in times)}) / the ideal", ratio)
    report(f"the {len(close)} within 3x, geometric mean", geometric_mean(close), 1.15)


def suite(rt):
    """Each kernel's largest launch in each application, at each size."""
    ratios, were_split = {}, set()
    for case in make_cases(sizes=SIZES):
        launches = []
        case.run(Watcher(rt, launches.append))
        launches.sort(key=lambda launch: np.prod(launch.global_size))
        for name, launch in {launch.kernel: launch for launch in launches}.items():
            kernel = rt.program(launch.source, launch.options)[name]
            args = (launch.global_size, launch.local_size, *launch.args)
            # Enough launches that the clock and the machine's noise do not decide.
            count = max(round(0.02 / min(waited(kernel, *args) for _ in range(WARM_UP))), 1)

            def run(split, kernel=kernel, args=args, count=count):
                return sum(waited(kernel, *args, split=split) for _ in range(count))

            times = interleaved(
                {split: partial(run, split) for split in (None, False)}, CLOSE_REPEATS
            )
            ratios[label := f"{case.name} {case.size} {name}"] = times[None] / times[False]
            (job := kernel(*args)).result()
            were_split.update([label] * (len(job.parts) > 1))
    worst, best = max(ratios, key=ratios.get), min(ratios, key=ratios.get)
    report(f"{len(ratios)} launches / split=False: geometric mean", geometric_mean(ratios.values()))
    report(f"  the best, {best}", ratios[best])
    report(f"  the worst, {worst}", ratios[worst], 1.05)
    for name, ratio in ratios.items():
        if ratio > 1.05:
            report(f"  {name}, {'split' if name in were_split else 'whole'}", ratio)


def stencil(rt, n):
    steps, heat, moved = 100, rt.program(OWN).heat, []
    grids = {d: [rt.array(np.ones((n, n), np.float32)) for _ in "ab"] for d in (*rt.devices, None)}

    def run(device):
        jobs, own = [], grids[device]

        def launch():
            for step in range(steps):
                jobs.append(heat((n, n), None, own[step % 2], own[1 - step % 2], n, device=device))
            rt.wait()

        seconds = timed(launch)
        if device is None:
            moved[:] += [sum(p.moved_bytes for p in j.parts) for j in jobs if len(j.parts) > 1]
        return seconds

    ratio, times = against_ideal(rt, run, 1)
    each = ", ".join(f"{seconds / steps * 1e3:.0f} ms" for seconds in times)
    report(f"{steps} steps of {n} x {n} ({each} a step) / the ideal", ratio, 1.25)
    report("  steps that were split", 100 * len(moved) / steps / (1 + REPEATS), unit="%")
    if not moved:
        return
    # Each device needs one row of the other's, which goes down to the host and up again.
    halos = 2 * 2 * 4 * n
    report("  bytes moved in a step / the halos: the median", median(moved) / halos, 1)
    report("  the mean, with the steps in which the cut moved", fmean(moved) / halos)


def first(home):
    """No timings, and binaries that have been built."""
    source = """kernel void k(global float *a, int rounds) {
        float x = a[get_global_id(0)];
        for (int i = 0; i < rounds; i++) x = erf(x) + exp(-x) * 0.5f;
        a[get_global_id(0)] = x;
    }"""
    size = (1 << 18,)

    def launch(rt, rounds, **how):
        job = rt.program(source).k(size, None, rt.zeros(size, np.float32), rounds, **how)
        job.result()
        return job

    with hetsched.Runtime(BED, home=home) as rt:
        launch(rt, 1, split=True)
        times = [launch(rt, 30, device=device).seconds for device in rt.devices * 2][2:]
        better, rounds = rt.devices[times.index(min(times))], round(30 / min(times))

    def cold(device):
        with scratch_home() as scratch:
            fresh = Path(scratch, "home")
            shutil.copytree(home, fresh, ignore=shutil.ignore_patterns("history.*"))
            with hetsched.Runtime(BED, home=fresh) as rt:
                job = launch(rt, rounds, device=device)
                return job.ended - job.started

    seconds = interleaved({device: partial(cold, device) for device in (better, None)})
    what = (
        f"a first launch of {seconds[better]:.1f} s, {max(times) / min(times):.0f}x slower on one"
    )
    report(f"{what} / the better device", seconds[None] / seconds[better], 1.3)


mode = sys.argv[1] if sys.argv[1:] else "warm"
with scratch_home() as folder:
    if mode == "first":
        first(folder)
    else:
        with hetsched.Runtime(BED, home=folder, zero_copy=mode != "stencil") as runtime:
            {"warm": warm, "suite": suite, "stencil": stencil}[mode](
                runtime, *map(int, sys.argv[2:])
            )
