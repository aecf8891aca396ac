"""An ordinary PyOpenCL script with two phases, which knows nothing of hetsched. Run it as

hetsched run --per-launch -v -- python demos/plain_pyopencl.py [ROUNDS]
"""

import sys
import time
import warnings

import numpy as np
import pyopencl as cl
import pyopencl.array

SOURCE = """
kernel void smooth(global float *x) {
    int i = get_global_id(0);
    x[i] = 0.5f + 0.5f * erf(x[i]) * exp(-x[i]);
}

kernel void search(global uint *found) {
    ulong i = get_global_id(0), h = found[i];
    if (i % 64 == 0)
        for (int r = 0; r < 200; r++) h = (h * h + 1) % (1000000007 + i);
    found[i] = h + 1;
}
"""
rounds = int(sys.argv[1]) if sys.argv[1:] else 3
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler logs every build
program = cl.Program(context, SOURCE).build("-w")
smooth, search = program.smooth, program.search
x, found = cl.array.zeros(queue, 1 << 18, np.float32), cl.array.zeros(queue, 1 << 18, np.uint32)

began = time.perf_counter()
for _ in range(8 * rounds):
    smooth(queue, x.shape, None, x.data)
for _ in range(rounds):
    search(queue, found.shape, None, found.data)

assert found.get()[1] == rounds
print(f"x settles at {x.get().mean():.4f}, on {context.devices[0].name}.")
print(f"The launches took {time.perf_counter() - began:.3f} s.")
