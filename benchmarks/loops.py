"""Tuned loop nests against naive kernels, CLBlast, NumPy and a copy. All use every core.

The comparison with CLBlast needs its shared library (libclblast1 on Debian).
"""

import ctypes
import ctypes.util
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import interleaved, kernel_seconds, report, scratch_home, timed

import hetsched

NESTS = Path(__file__).parents[1] / "tests" / "nests.c"
NAIVE = """
kernel void multiply(global const float *a, global const float *b, global float *c, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * n + x];
    c[y * n + x] = sum;
}
kernel void transpose(global const float *in, global float *out, int n) {
    out[get_global_id(0) * n + get_global_id(1)] = in[get_global_id(1) * n + get_global_id(0)];
}
kernel void copy(global const float16 *in, global float16 *out) {
    out[get_global_id(0)] = in[get_global_id(0)];
}"""
rng = np.random.default_rng(0)


def tuned(rt, name, args, budget):
    """The better device, and a function that times the call there."""
    routine = rt.loops(NESTS, function=name)
    best = routine.tune(*args, budget_seconds=budget).best
    print(f"{name} {args[0]} on {best.device}: {best.variant}")
    return best.device, lambda: kernel_seconds(routine(*args, device=best.device))


def clblast(library, queue, a, b, c):
    n, size, handle = a.shape[0], ctypes.c_size_t, ctypes.c_void_p
    a, b, c = ((handle(m.data.int_ptr), size(0), size(n)) for m in (a, b, c))
    row_major, plain, on = 101, 111, ctypes.byref(handle(queue.int_ptr))
    one, zero, start = ctypes.c_float(1), ctypes.c_float(0), time.perf_counter()
    assert not library.CLBlastSgemm(
        row_major, plain, plain, *[size(n)] * 3, one, *a, *b, zero, *c, on, None
    )
    queue.finish()
    return time.perf_counter() - start


def blas(a, b, c):
    seconds = timed(lambda: np.matmul(a, b, out=c))
    time.sleep(0.3)  # its threads spin for a while
    return seconds


def multiply(rt, naive, n):
    host = rng.random((3, n, n), np.float32)
    a, b, c = map(rt.array, host)
    device, ours = tuned(rt, "multiply", (n, n, n, a, b, c), 20)
    ours()
    assert np.allclose(c.get(), host[0] @ host[1], rtol=1e-4)
    # An eighth of the rows, or the naive kernel would take minutes.
    slice_ = partial(naive.multiply, (n, n // 8), None, a, b, c, n, device=device)
    runs = {
        "ours": ours,
        "naive": lambda: 8 * kernel_seconds(slice_()),
        "NumPy": partial(blas, *host),
    }
    if path := ctypes.util.find_library("clblast"):
        call = partial(clblast, ctypes.CDLL(path))
        runs["CLBlast"] = lambda: rt.submit(call, a, b, c, device=device).result()
        runs["CLBlast"]()
    times = interleaved(runs)
    print(f"  {2 * n**3 / times['ours'] / 1e9:.0f} GFLOP/s")
    for other, target in (("naive", 10), ("CLBlast", 0.95), ("NumPy", 0.5)):
        if other in times:
            report(f"  speed over {other}", times[other] / times["ours"], target, at_least=True)


def transpose(rt, naive, n=4096):
    a, b = map(rt.array, rng.random((2, n, n), np.float32))
    device, ours = tuned(rt, "transpose", (n, n, a, b), 30)

    def plain(local):
        return kernel_seconds(naive.transpose((n, n), local, a, b, n, device=device))

    sizes = [
        (x, y) for x in (1, 4, 8, 16, 64) for y in (1, 4, 8, 16, 64, 256) if 16 <= x * y <= 4096
    ]
    best = min([None, *sizes], key=lambda local: min(plain(local), plain(local)))
    times = interleaved({"ours": ours, "naive": partial(plain, best)})
    report(
        f"  speed over naive with the local size {best}",
        times["naive"] / times["ours"],
        1.35,
        at_least=True,
    )


def streaming(rt, naive, n=8192):
    a, b = map(rt.array, rng.random((2, n, n), np.float32))
    x, y = map(rt.array, rng.random((2, n), np.float32))
    for name, args, passes in (
        ("scale", (n, n, 2.0, a, b), 2),
        ("matrix_vector", (n, n, a, x, y), 1),
    ):
        device, ours = tuned(rt, name, args, 12)
        copy = partial(naive.copy, (n * n // 16,), None, a, b, device=device)
        times = interleaved({"ours": ours, "copy": lambda copy=copy: kernel_seconds(copy())})
        share = passes / times["ours"] / (2 / times["copy"])
        report(
            f"  of a copy's {2 * a.nbytes / times['copy'] / 1e9:.0f} GB/s",
            share,
            0.8,
            at_least=True,
        )


with scratch_home() as home, hetsched.Runtime(home=home) as runtime:
    program = runtime.program(NAIVE)
    multiply(runtime, program, 1024)
    multiply(runtime, program, 2048)
    transpose(runtime, program)
    streaming(runtime, program)
