"""What the tuner tells its child process, and what it hears back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetsched.variants.plans import Step


class Buffer(NamedTuple):
    name: str
    data: np.ndarray
    """Its bytes before the launch."""
    dtype: np.dtype
    written: bool
    layout: Any = None
    padded: bool = False
    """Every fourth element is the unused lane of a three-element vector."""
    read: bool = True

    def values(self, data: np.ndarray) -> np.ndarray:
        """Those that are compared, of some bytes of it."""
        values = data.view(self.dtype)
        return values.reshape(-1, 4)[:, :3] if self.padded else values


class Real(bytes):
    """A floating-point scalar."""


class Setup(NamedTuple):
    selection: str
    folder: str
    args: Sequence[Any]
    """A `Buffer`, a scalar's bytes, the size of local memory, a sampler, or None."""
    expected: list[np.ndarray] | None = None
    offset: tuple[int, ...] = ()


class Order(NamedTuple):
    text: str
    options: tuple[str, ...]
    steps: Sequence[Step]
    scratch: tuple[int, ...]


class Measurement(NamedTuple):
    status: str
    """`ok`, `wrong`, `failed`, `crashed` or `timed out`."""
    seconds: float = 0.0
    note: str = ""
