"""Drives the scheduler and the predictor from a simulated clock. Needs no OpenCL."""

from hetsched.replay.compare import replay
from hetsched.replay.results import PolicyResult, ReplayResult

__all__ = ["PolicyResult", "ReplayResult", "replay"]
