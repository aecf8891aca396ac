"""Timing candidates in a child process, which is replaced when one crashes or never ends."""

import math
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from hetsched.errors import VariantError
from hetsched.kernel.source import load_source
from hetsched.tuning.space import Candidate
from hetsched.variants.plans import Plan, Step

START_SECONDS = 120.0
BUILD_SECONDS = 30.0


class Buffer(NamedTuple):
    name: str
    data: np.ndarray
    """Its bytes before the launch."""
    dtype: np.dtype
    written: bool
    layout: Any = None
    padded: bool = False
    """Every fourth element is the unused lane of a three-element vector."""


class Setup(NamedTuple):
    selection: str
    folder: str
    args: Sequence[Any]
    """A `Buffer`, a scalar's bytes, the size of local memory, a sampler, or None."""
    expected: list[np.ndarray] | None = None


class Order(NamedTuple):
    text: str
    options: tuple[str, ...]
    steps: Sequence[Step]
    scratch: tuple[int, ...]
    best: float
    """One far slower than this is timed only once."""


class Measurement(NamedTuple):
    status: str
    """`ok`, `wrong`, `failed`, `crashed` or `timed out`."""
    seconds: float = 0.0
    note: str = ""


class Bench:
    """The first candidate that runs gives the outputs that the later ones must match."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._child: subprocess.Popen[bytes] | None = None

    def measure(
        self, candidate: Candidate | Plan, patience: float, best: float = math.inf
    ) -> Measurement:
        if isinstance(candidate, Plan):
            text = load_source(candidate.text).for_driver()
            order = Order(text, (), candidate.steps, candidate.scratch, best)
        else:
            source, args = candidate.program.source, tuple(range(len(self._setup.args)))
            step = Step(candidate.kernel, candidate.shape, args)
            order = Order(source.for_driver(), source.options, [step], (), best)
        if self._child is None:
            self._start()
        self._pipe.send(order)
        status, seconds, extra = self._answer(BUILD_SECONDS) or self._answer(patience)
        if status == "timed out":
            self.close()
        if isinstance(extra, str):
            return Measurement(status, seconds, extra[:500])
        self._setup = self._setup._replace(expected=extra)
        return Measurement(status, seconds)

    def close(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()
            child.wait()
            self._pipe.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._pipe = Connection(ours.detach())
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "hetsched.tuning.child", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        try:
            self._pipe.send(self._setup)
            failure = self._answer(START_SECONDS)
        except OSError as error:
            failure = ("crashed", 0.0, str(error))
        if failure:
            self.close()
            raise VariantError(f"The tuner's process did not start: {failure[2]}")

    def _answer(self, patience: float) -> Any:
        child = self._child
        assert child is not None
        try:
            if self._pipe.poll(patience):
                return self._pipe.recv()
            self.close()
            return "timed out", 0.0, f"it had not ended after {patience:.3g} s"
        except (EOFError, OSError):
            self.close()
            return "crashed", 0.0, f"its process ended with status {child.returncode}"
