"""What a launch on resident arrays costs, against PyOpenCL on the same machine.

Usage: launch_cost.py tiny [SELECTORS] | chain | chains. Time runs until the kernels have ended,
with the history on.
"""

import sys
import warnings
from functools import partial

import numpy as np
from common import BED, interleaved, report, scratch_home, timed

import hetsched
from hetsched.core.bound import lp_bound

TINY = "kernel void k(global float *a, float s) { a[get_global_id(0)] += s; }"
TIMED = """kernel void k(global float *a, int rounds) {
    float x = a[get_global_id(0)];
    for (int i = 0; i < rounds; i++) x = x * x * 0.1f + 0.1f;
    a[get_global_id(0)] = x;
}"""
ITEMS = 256


def ours(rt, kernel, arrays, value, launches, wait=False, device=None):
    for _ in range(launches):
        for a in arrays:
            job = kernel((ITEMS,), None, a, value, device=device)
            if wait:
                job.result()
    rt.wait()


def theirs(queue, kernel, buffer, value, launches, wait=False):
    for _ in range(launches):
        event = kernel(queue, (ITEMS,), None, buffer, value)
        if wait:
            event.wait()
    queue.finish()


def pyopencl_forms(rt, device, source, dtype):
    """A plain kernel, and one with `set_scalar_arg_dtypes`."""
    import pyopencl as cl

    warnings.simplefilter("ignore", cl.CompilerWarning)
    context = rt.submit(lambda queue: queue.context, device=device).result()
    program = cl.Program(context, source).build()
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(ITEMS, np.float32))
    plain, typed = cl.Kernel(program, "k"), cl.Kernel(program, "k")
    typed.set_scalar_arg_dtypes([None, dtype])
    return [partial(theirs, cl.CommandQueue(context), kernel, buffer) for kernel in (plain, typed)]


def rounds_for(rt, seconds):
    """The argument with which the kernel takes that long on its better device."""
    kernel, a, rounds = rt.program(TIMED).k, rt.zeros(ITEMS, np.float32), 1000
    for _ in range(4):
        jobs = [kernel((ITEMS,), None, a, rounds, device=d) for d in rt.devices for _ in range(30)]
        rt.wait()
        least = min(
            np.median([j.kernel_seconds for j in jobs if j.device == d]) for d in rt.devices
        )
        rounds = max(round(rounds * seconds / least), 1)
    return rounds


def tiny(rt):
    launches, one = 20_000, np.float32(1)
    forms = {("hetsched", ""): partial(ours, rt, rt.program(TINY).k, [rt.zeros(ITEMS, "f")], 1.0)}
    for device in rt.devices:
        plain, typed = pyopencl_forms(rt, device, TINY, np.float32)
        forms["plain", device.id], forms["typed", device.id] = (
            partial(f, one) for f in (plain, typed)
        )
    for form in forms.values():
        form(launches)
    for wait, mode, limit in ((False, "streamed", 1.0), (True, "waited for", 1.5)):
        times = interleaved(
            {n: partial(timed, partial(f, launches, wait)) for n, f in forms.items()}
        )
        own = times["hetsched", ""]
        for form in ("plain", "typed"):
            best = min(seconds for (name, _), seconds in times.items() if name == form)
            detail = f"{own / launches * 1e6:.0f} us / {best / launches * 1e6:.0f} us"
            report(
                f"{mode} / {form} PyOpenCL ({detail})",
                own / best,
                limit if form == "plain" else None,
            )


def chain(rt):
    _, typed = pyopencl_forms(rt, rt.devices[0], TIMED, np.int32)
    own = partial(ours, rt, rt.program(TIMED).k, [rt.zeros(ITEMS, np.float32)])
    for seconds, limit in ((25e-6, 1.25), (100e-6, 1.1), (1e-3, 1.03)):
        rounds, launches = rounds_for(rt, seconds), round(0.5 / seconds)
        forms = {
            "hetsched": partial(own, rounds, launches),
            "typed": partial(typed, rounds, launches),
        }
        times = interleaved({name: partial(timed, form) for name, form in forms.items()})
        each = " / ".join(f"{times[name] / launches * 1e6:.0f} us" for name in forms)
        report(
            f"a chain of {seconds * 1e6:.0f} us kernels / typed PyOpenCL ({each})",
            times["hetsched"] / times["typed"],
            limit,
        )


def chains(rt):
    count, length, rounds = 16, 300, rounds_for(rt, 200e-6)
    kernel, arrays = rt.program(TIMED).k, [rt.zeros(ITEMS, np.float32) for _ in range(count)]

    def bound(together):
        """From each device's kernel time: alone, or while the other works too."""
        jobs = {device: [] for device in rt.devices}
        for group in [rt.devices] if together else [[device] for device in rt.devices]:
            for _ in range(length):
                for device in group:
                    a = arrays[rt.devices.index(device)]
                    jobs[device].append(kernel((ITEMS,), None, a, rounds, device=device))
            rt.wait()
        # Only while both were at work, if they were to be.
        until = min(own[-1].ended for own in jobs.values()) if together else np.inf
        times = {
            d.id: np.mean([j.kernel_seconds for j in own if j.started < until])
            for d, own in jobs.items()
        }
        return lp_bound([times] * (count * length), rt.devices)

    run = partial(timed, partial(ours, rt, kernel, arrays, rounds, length))
    times = interleaved({"run": run, "busy": partial(bound, True), "plain": partial(bound, False)})
    report(
        f"{count} chains of 200 us kernels / the bound with both busy",
        times["run"] / times["busy"],
        1.3,
    )
    report("  the same / the plain bound", times["run"] / times["plain"])


mode, *selectors = sys.argv[1:] or ["tiny"]
devices = {"tiny": selectors or None, "chain": BED.partition(",")[0], "chains": BED}[mode]
with scratch_home() as home, hetsched.Runtime(devices, home=home) as runtime:
    {"tiny": tiny, "chain": chain, "chains": chains}[mode](runtime)
