"""Submit independent launches and let hetsched spread them over the devices.

Run it twice: the second run places by what the first one measured.
"""

import numpy as np

import hetsched

SOURCE = """
kernel void smooth(global float *out, global const float *x, int width) {
    int i = get_global_id(0);
    float sum = 0;
    for (int k = 0; k < width; k++) sum += x[i + k];
    out[i] = sum / width;
}
kernel void gaussian(global float *out, global const float *x) {
    out[get_global_id(0)] = exp(-x[get_global_id(0)] * x[get_global_id(0)]);
}
"""
n, width = 1 << 18, 32
signals = np.random.default_rng(0).random((8, n + width), np.float32)
smoothed, bells = np.zeros((2, 8, n), np.float32)

with hetsched.Runtime() as rt:
    prog = rt.program(SOURCE)
    jobs = []
    for i, signal in enumerate(signals):
        jobs.append(prog.smooth((n,), None, smoothed[i], signal, width))
        jobs.append(prog.gaussian((n,), None, bells[i], signal))

assert np.allclose(smoothed[:, 0], signals[:, :width].mean(axis=1))
assert np.allclose(bells, np.exp(-(signals[:, :n] ** 2)))
for job in jobs:
    print(f"{job.name:8} {job.seconds * 1e3:6.2f} ms  {job.reason}")
