"""Pure generators of other forms of a kernel, as OpenCL C."""
