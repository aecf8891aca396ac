"""Stream programs, after Adaptic: actors, their fused kernels, and the forms of those."""
