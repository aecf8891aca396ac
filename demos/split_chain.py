"""A plain chain of launches, on each device alone and then split between them.

Without a GPU, give two CPU runtimes a core each: HETSCHED_DEVICES=intel@0,pocl@1
"""

import time

import numpy as np

import hetsched

SOURCE = """
kernel void smooth(global float *out, global const float *in, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            sum += in[clamp(y + dy, 0, n - 1) * n + clamp(x + dx, 0, n - 1)];
    out[y * n + x] = sum / 9;
}"""
N, STEPS = 2048, 8


def chain(rt, image, device):
    smooth, a, b = rt.program(SOURCE).smooth, rt.array(image), rt.empty(image.shape, image.dtype)
    began = time.perf_counter()
    for _ in range(STEPS):
        job = smooth((N, N), None, b, a, N, device=device)
        a, b = b, a
    job.result()
    return time.perf_counter() - began, job, a.get()


with hetsched.Runtime() as rt:
    image, results = np.random.default_rng(0).random((N, N), np.float32), []
    for device in (*rt.devices, None):
        chain(rt, image, device)  # compiles, and times the kernel
        seconds, job, result = chain(rt, image, device)
        results.append(result)
        print(f"{device.id if device else 'left to hetsched':>16}: {seconds:.2f} s")
    assert all(np.allclose(result, results[0], atol=1e-5) for result in results)
    print(job.reason)
