"""Real kernels with NumPy references, for the demo and the benchmarks."""
