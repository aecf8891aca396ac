"""Loading a large program and launching it once, in a second process, against PyOpenCL."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from common import interleaved, report, scratch_home

FUNCTIONS = 500
EXTENSIONS = ("fp64", "fp16", "int64_base_atomics", "subgroups")
MEASURE = """
import sys, time, warnings, pathlib, numpy as np, hetsched
side, home, device = sys.argv[1:]
path, a = pathlib.Path(home, "large.cl"), np.zeros(64, np.float32)
with hetsched.Runtime(device, home=home) as rt:
    import pyopencl as cl
    warnings.simplefilter("ignore", cl.CompilerWarning)
    queue = rt.submit(lambda queue: queue).result()
    began = time.perf_counter()
    if side == "hetsched":
        rt.program(path).k(a.shape, None, a).result()
    else:
        buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a)
        cl.Program(queue.context, path.read_text()).build().k(queue, a.shape, None, buffer)
        cl.enqueue_copy(queue, a, buffer)
    print(time.perf_counter() - began)
assert a.all()
"""


def large_program():
    parts = [
        f"#ifdef cl_khr_{name}\n#define HAS_{i} 2\n#else\n#define HAS_{i} 1\n#endif"
        for i, name in enumerate(EXTENSIONS)
    ]
    parts += [
        f"// Step {i}.\nfloat f{i}(float x) {{\n    float y = x * {i + 1}.0f + HAS_{i % 4};\n"
        "    for (int j = 0; j < 3; j++) y = y * 0.5f + x;\n    return y + 1;\n}"
        for i in range(FUNCTIONS)
    ]
    parts.append("kernel void k(global float *a) { a[get_global_id(0)] = f1(f499(a[0] * 0)); }")
    return "\n".join(parts)


def measure(*args):
    return float(subprocess.check_output([sys.executable, "-c", MEASURE, *args]))


with scratch_home() as home:
    Path(home, "large.cl").write_text(large_program())
    for device in sys.argv[1:] or ["intel", "pocl"]:
        sides = {side: partial(measure, side, home, device) for side in ("hetsched", "pyopencl")}
        first = {side: run() for side, run in sides.items()}
        times = interleaved(sides)
        detail = f"{times['hetsched']:.3f} s / {times['pyopencl']:.3f} s"
        report(f"{device}, second process ({detail})", times["hetsched"] / times["pyopencl"], 1.5)
        report(f"{device}, hetsched's first process", first["hetsched"], unit=" s")
