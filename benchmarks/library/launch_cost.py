"""What a launch on resident arrays costs, against PyOpenCL on the same machine.

Time runs until the kernels have ended, with the history on.
"""

import warnings
from functools import partial

import numpy as np

import hetsched
from benchmarks.common import PAIR, interleaved, report, scratch_home, timed
from hetsched.core.values import format_seconds

TINY = "kernel void k(global float *a, float s) { a[get_global_id(0)] += s; }"
TIMED = """kernel void k(global float *a, int rounds) {
    float x = a[get_global_id(0)];
    for (int i = 0; i < rounds; i++) x = x * x * 0.1f + 0.1f;
    a[get_global_id(0)] = x;
}"""
ITEMS = 256
COLUMNS = {"plain": "Over PyOpenCL", "typed": "Over PyOpenCL with `set_scalar_arg_dtypes`"}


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
    for wait, mode in ((False, "streamed"), (True, "waited for")):
        times = interleaved(
            {n: partial(timed, partial(f, launches, wait)) for n, f in forms.items()}
        )
        for form, column in COLUMNS.items():
            best = min(seconds for (name, _), seconds in times.items() if name == form)
            report(f"A tiny launch, {mode}", times["hetsched", ""] / best, column=column)


def chain(rt):
    _, typed = pyopencl_forms(rt, rt.devices[0], TIMED, np.int32)
    own = partial(ours, rt, rt.program(TIMED).k, [rt.zeros(ITEMS, np.float32)])
    for seconds in (25e-6, 100e-6, 1e-3):
        rounds, launches = rounds_for(rt, seconds), round(0.5 / seconds)
        forms = {
            "hetsched": partial(own, rounds, launches),
            "typed": partial(typed, rounds, launches),
        }
        times = interleaved({name: partial(timed, form) for name, form in forms.items()})
        what = f"A chain of {format_seconds(seconds)} kernels on one device"
        report(what, times["hetsched"] / times["typed"], column=COLUMNS["typed"])


with scratch_home() as home:
    for measure, devices in ((tiny, PAIR), (chain, PAIR.partition(",")[0])):
        with hetsched.Runtime(devices, home=home) as runtime:
            measure(runtime)
