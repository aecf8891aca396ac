"""Loops, streams and stencils as callables, and tuning a launch."""
