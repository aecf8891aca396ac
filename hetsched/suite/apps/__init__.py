"""Twelve applications on the public interface. Each module has:

`SIZES`, three values of `n`; `inputs(n, rng)`; `run(rt, *inputs)`; and `reference(*inputs)`,
which gives the same array without OpenCL.
"""
