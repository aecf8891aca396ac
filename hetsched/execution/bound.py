"""A launch's arguments, once they have been checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetsched.memory.operands import Borrowed, Managed, Operand

EMPTY = object()
"""Stands among the values for an array without elements."""


class Bound:
    # Defaults live on the class, which makes a launch cheaper.
    borrowed: Sequence[Borrowed] = ()
    foreign: Sequence[tuple[Any, np.ndarray]] = ()
    """PyOpenCL arrays that the kernel writes, each with the copy that it really works on."""
    plain = True
    """There are no images, samplers, empty arrays or local memory."""
    local_bytes = 0
    nbytes = 0
    trips: tuple[float, ...] = ()
    scalars: tuple[float, ...] = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.args = args
        """As given. They keep the regions of slices alive."""
        self.values = list(args)
        """For the driver. Those of `operands` are filled in on the chosen device."""
        self.operands: list[tuple[int, Operand]] = []
        self.managed: list[Managed] = []

    def array(self, position: int, use: Operand) -> Any:
        """The managed or NumPy array that an operand stands for."""
        return use.array if isinstance(use, Borrowed) else self.args[position]
