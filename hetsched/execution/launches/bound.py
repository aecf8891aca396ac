"""A launch's arguments, once they have been checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetsched.memory.operands import Borrowed, Managed, Operand

EMPTY = object()
"""Stands among the values for an array without elements."""


class Bound:
    __slots__ = ("__dict__", "args", "borrowed", "managed", "nbytes", "operands", "plain", "values")
    foreign: Sequence[tuple[Any, np.ndarray, bool]] = ()
    """PyOpenCL arrays, each with the copy that the kernel works on, and whether it writes that."""
    local_bytes = 0
    copies_an_input = False
    """On the host, as the launch starts, because it overlaps an output."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.args = args
        """As given. They keep the regions of slices alive."""
        self.values = [*args]
        """For the driver. Those of `operands` are None, until a device is chosen."""
        self.operands: list[tuple[int, Operand]] = []
        self.managed: list[Managed] = []
        self.borrowed: Sequence[Borrowed] = ()
        self.nbytes = 0
        self.plain = True
        """There are no images, samplers or empty arrays."""

    def array(self, position: int, use: Operand) -> Any:
        """The managed or NumPy array that an operand stands for."""
        return use.array if isinstance(use, Borrowed) else self.args[position]
