"""The cost of a tiny launch on resident arrays, against raw PyOpenCL on its quicker device.

Usage: launch_cost.py [SELECTORS]. Time runs until the kernels have ended, with history on.
"""

import sys
import warnings
from functools import partial

import numpy as np
from common import interleaved, report, scratch_home, timed

import hetsched

LAUNCHES = 20_000
SOURCE = "kernel void add(global float *a, float s) { a[get_global_id(0)] += s; }"


def ours(rt, kernel, a, wait):
    for _ in range(LAUNCHES):
        job = kernel((64,), None, a, 1.0)
        if wait:
            job.result()
    rt.wait()


def raw(queue, kernel, buffer, wait):
    one = np.float32(1)
    for _ in range(LAUNCHES):
        event = kernel(queue, (64,), None, buffer, one)
        if wait:
            event.wait()
    queue.finish()


with scratch_home() as home, hetsched.Runtime(sys.argv[1:] or None, home=home) as rt:
    import pyopencl as cl

    warnings.simplefilter("ignore", cl.CompilerWarning)
    forms = {("hetsched", ""): partial(ours, rt, rt.program(SOURCE).add, rt.zeros(64, np.float32))}
    for device in rt.devices:
        context = rt.submit(lambda queue: queue.context, device=device).result()
        program, buffer = cl.Program(context, SOURCE).build(), cl.Buffer(context, 1, 256)
        plain, typed = cl.Kernel(program, "add"), cl.Kernel(program, "add")
        typed.set_scalar_arg_dtypes([None, np.float32])
        forms["raw", device.id] = partial(raw, cl.CommandQueue(context), plain, buffer)
        forms["set_scalar_arg_dtypes", device.id] = partial(
            raw, cl.CommandQueue(context), typed, buffer
        )
    for form in forms.values():
        form(False)
    for wait, mode in ((False, "streamed"), (True, "waited for")):
        times = interleaved(
            {name: partial(timed, partial(form, wait)) for name, form in forms.items()}
        )
        own = times["hetsched", ""]
        for form, limit in (("raw", 4), ("set_scalar_arg_dtypes", None)):
            best = min(seconds for (name, _), seconds in times.items() if name == form)
            detail = f"{own / LAUNCHES * 1e6:.0f} us / {best / LAUNCHES * 1e6:.0f} us"
            report(f"{mode}: hetsched / {form} ({detail})", own / best, limit)
