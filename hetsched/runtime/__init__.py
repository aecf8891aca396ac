"""The public face: the runtime, programs, argument binding, futures and leases."""
