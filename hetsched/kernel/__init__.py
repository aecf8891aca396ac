"""OpenCL C to an immutable IR, and what can be read from it. Needs no driver."""
