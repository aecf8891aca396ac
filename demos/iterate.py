"""Iterate on arrays that stay on the device, reading back one flag, and mix in PyOpenCL code."""

import numpy as np
import pyopencl.array

import hetsched

SOURCE = """
kernel void newton(global float *root, global const float *square, global char *moving) {
    int i = get_global_id(0);
    float next = 0.5f * (root[i] + square[i] / root[i]);
    if (fabs(next - root[i]) > 1e-5f * next) *moving = 1;
    root[i] = next;
}
"""
squares = np.arange(1, 100_001, dtype=np.float32)

with hetsched.Runtime() as rt:
    newton = rt.program(SOURCE).newton
    square, root, moving = rt.array(squares), rt.array(squares), rt.array([True])
    steps = 0
    while moving.get()[0]:
        moving.fill(False)
        newton(squares.shape, None, root, square, moving)
        steps += 1
    largest = rt.submit(lambda queue, root: pyopencl.array.max(root).get(), root)
    assert np.allclose(root.get(), np.sqrt(squares))
    print(f"{steps} steps; the largest root is {largest.result():.2f}")
