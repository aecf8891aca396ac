"""An ordinary PyOpenCL simulation with one kernel and one queue. It knows nothing of hetsched.

hetsched run --per-launch -v -- python demos/n_body.py [STEPS]
"""

import sys
import time
import warnings

import numpy as np
import pyopencl as cl

SOURCE = """
kernel void advance(global float4 *next, global float4 *speed, global const float4 *now, int n) {
    int i = get_global_id(0);
    float4 pull = 0;
    for (int j = 0; j < n; j++) {
        float4 apart = now[j] - now[i];
        float near = rsqrt(dot(apart, apart) + 0.01f);
        pull += apart * near * near * near;
    }
    speed[i] += pull * 1e-6f;
    next[i] = now[i] + speed[i];
}
"""
warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler logs every build
steps, n = int(sys.argv[1]) if sys.argv[1:] else 3, 4096
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
advance = cl.Program(context, SOURCE).build("-w").advance
places = np.random.default_rng(0).normal(size=(n, 4)).astype(np.float32)
now, later, speed = (
    cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    for values in (places, places, 0 * places)
)

began = time.perf_counter()
for _ in range(steps):
    advance(queue, (n,), None, later, speed, now, np.int32(n))
    now, later = later, now
cl.enqueue_copy(queue, places, now)
print(f"The cloud's radius is {places.std():.4f}, on {context.devices[0].name}.")
print(f"The launches took {time.perf_counter() - began:.3f} s.")
