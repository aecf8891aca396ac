"""StarPU's dmda beside hetsched, in one process: starpu_side.py task | tiny | batch

It needs a C compiler and StarPU 1.3 with OpenCL (Debian's libstarpu-dev).
"""

import ctypes
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import BED, interleaved, report, scratch_home, timed
from mixed import SOURCE, make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched

TINY = "kernel void k(global float *a, float s) { a[get_global_id(0)] += s; }"
LAUNCHES = 5000
WARM_UP = 4


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("dimensions", ctypes.c_size_t),
        ("global_size", ctypes.c_size_t * 3),
        ("local_size", ctypes.c_size_t * 3),
        ("count", ctypes.c_size_t),
        ("handles", ctypes.c_void_p * 8),
        ("scalars", ctypes.c_uint * 8),
    )


def load(home, source):
    """With a source, its only workers are the bed's devices, whose threads are pinned already."""
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "starpu-1.3"], text=True)
    built, code = Path(home, "starpu.so"), Path(__file__).with_name("starpu.c")
    compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", built, code]
    subprocess.run([*compiler, *flags.split(), "-lOpenCL"], check=True)
    (vendors := Path(home, "vendors")).mkdir()
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for i, name in enumerate(("libintelocl.so", "libpocl.so")):
        (vendors / f"{i}.icd").write_text(next(p for p in loaded if Path(p).name.startswith(name)))
    workers = {"NCPU": "0", "NOPENCL": "2"} if source else {"NCPU": "1", "NOPENCL": "0"}
    settings = {"SCHED": "dmda", "HOME": home, "OPENCL_ON_CPUS": "1", "SILENT": "1"} | workers
    os.environ |= {f"STARPU_{name}": value for name, value in settings.items()}
    os.environ |= {"OCL_ICD_VENDORS": str(vendors), "OCL_ICD_PLATFORM_SORT": "none"}
    starpu, cores = ctypes.CDLL(built), os.sched_getaffinity(0)
    starpu.new_kernel.restype = starpu.new_array.restype = ctypes.c_void_p
    assert starpu.start(source and source.encode()) == int(workers["NOPENCL"])
    os.sched_setaffinity(0, cores)
    starpu.starpu_pause()  # or its idle workers would spin while hetsched is timed
    return starpu


def resumed(starpu, action):
    starpu.starpu_resume()
    seconds = timed(lambda: (action(), starpu.starpu_task_wait_for_all()))
    starpu.starpu_pause()
    return seconds


def handle_of(starpu, array):
    return starpu.new_array(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))


def launch_of(kernel, global_size, local_size, args):
    """Arrays are given as handles, in one-element lists."""
    launch = Launch(kernel, len(global_size), global_size, local_size or (), len(args))
    for i, arg in enumerate(args):
        if isinstance(arg, list):
            launch.handles[i] = arg[0]
        else:
            launch.scalars[i] = np.array(arg, "f" if isinstance(arg, float) else "i").view("I")
    return launch


def task(rt, home):
    starpu = load(home, None)
    for wait, mode in ((0, "streamed"), (1, "waited for")):
        run = partial(resumed, starpu, partial(starpu.empty_tasks, LAUNCHES, wait))
        report(
            f"StarPU, an empty C task, {mode}",
            interleaved({0: run})[0] / LAUNCHES * 1e6,
            unit=" us",
        )


def tiny(rt, home):
    starpu, array = load(home, TINY), np.zeros(256, np.float32)
    launch = launch_of(starpu.new_kernel(b"k"), (256,), None, [[handle_of(starpu, array)], 1.0])
    kernel, own = rt.program(TINY).k, rt.array(array)

    def theirs(wait):
        for _ in range(LAUNCHES):
            starpu.submit(ctypes.byref(launch))
            if wait:
                starpu.starpu_task_wait_for_all()

    def ours(wait):
        for _ in range(LAUNCHES):
            job = kernel((256,), None, own, 1.0)
            if wait:
                job.result()
        rt.wait()

    for wait, mode in ((False, "streamed"), (True, "waited for")):
        sides = {
            "StarPU": partial(resumed, starpu, partial(theirs, wait)),
            "hetsched": partial(timed, partial(ours, wait)),
        }
        for name, seconds in interleaved(sides).items():
            report(f"{name}, a tiny kernel, {mode}", seconds / LAUNCHES * 1e6, unit=" us")


def batch(rt, home):
    starpu, cases = load(home, SOURCE.read_text()), make_cases()
    kernels = {case.kernel: starpu.new_kernel(case.kernel.encode()) for case in cases}
    jobs = shuffled_batch(cases, 120)

    def theirs():
        arrays = {id(x): x for case in cases for x in case.inputs if isinstance(x, np.ndarray)}
        outputs = [np.full(c.expected.shape, 0, c.expected.dtype) for c in jobs]
        handles = {id(x): [handle_of(starpu, x)] for x in (*arrays.values(), *outputs)}
        launches = [
            launch_of(
                kernels[case.kernel],
                case.global_size,
                case.local_size,
                [handles.get(id(x), x) for x in (out, *case.inputs)],
            )
            for case, out in zip(jobs, outputs, strict=True)
        ]
        seconds = resumed(starpu, lambda: [starpu.submit(ctypes.byref(x)) for x in launches])
        release = starpu.starpu_data_unregister
        resumed(starpu, lambda: [release(ctypes.c_void_p(h)) for (h,) in handles.values()])
        assert all(case.matches(out) for case, out in zip(jobs, outputs, strict=True))
        return seconds

    with hetsched.Runtime(BED, home=home, zero_copy=False) as copying:
        sides = {
            "StarPU": theirs,
            "hetsched": lambda: run_batch(rt, jobs).seconds,
            "hetsched with separate buffers, as StarPU has": lambda: (
                run_batch(copying, jobs).seconds
            ),
        }
        for runtime in (rt, copying):
            compile_everywhere(runtime, cases)
        for side in [*sides.values()] * WARM_UP:
            side()
        for name, seconds in interleaved(sides).items():
            report(f"the mixed batch, {name}", seconds, unit=" s")


with scratch_home() as folder, hetsched.Runtime(BED, home=folder) as runtime:
    {"task": task, "tiny": tiny, "batch": batch}[sys.argv[1]](runtime, folder)
