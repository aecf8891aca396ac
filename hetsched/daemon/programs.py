"""The programs of the platform's clients, and what their launches' times are filed under."""

import math
import re
from concurrent.futures import Future

import numpy as np

from hetsched.broker import protocol
from hetsched.core.values import Work
from hetsched.daemon.reader import Kernel, Kernels, Reader

_CACHE_DEFEATER = re.compile(r"__constant int pyopencl_defeat_cache_\w+ = 0;")
"""PyOpenCL adds this, with a new name each time."""
_MOST_ITEMS = 2.0**63


def from_bytes(text: str) -> str:
    """The platform sends a character for each byte."""
    return text.encode("latin-1", "replace").decode(errors="replace")


class Program:
    """Its kernels get the library's identities once it is read. Until then, and if it cannot be,
    they are known by its text.
    """

    def __init__(self, message: protocol.Program, reader: Reader | None) -> None:
        source, options, folder = map(from_bytes, (message.source, message.options, message.folder))
        source = _CACHE_DEFEATER.sub("", source)
        self.id = message.id
        self._digest = protocol.named_kernel(f"{message.digest} {options} {source.strip()}")
        self.reading: Future[Kernels] | None = (
            reader.read(source, options, folder) if reader and source.strip() else None
        )
        self.kernels: Kernels = {}
        self.busy_seconds = self.waited_seconds = 0.0
        self.earlier_gains: dict[tuple[str, str], float] = {}
        """By two devices' keys: what the second would have saved of the runs in the history."""

    @property
    def is_portable(self) -> bool:
        return all(kernel.portable for kernel in self.kernels.values())

    def work(self, launched: protocol.Launched) -> Work:
        kernel = self.kernels.get(launched.name) or Kernel(
            protocol.named_kernel(f"{self._digest} {launched.name}")
        )
        found: dict[str, list[float]] = {"loop": [], "branch": []}
        for position, role, dtype in kernel.steering:
            bits = (launched.scalars.get(position, 0) % 2**64).to_bytes(8, "little")
            value = float(np.frombuffer(bits, dtype, 1)[0])
            found[role].append(value if math.isfinite(value) else 0.0)
        items = min(math.prod(launched.global_size), _MOST_ITEMS)
        sizes = (
            tuple(found["loop"]),
            tuple(found["branch"]),
            launched.global_size,
            launched.local_size,
        )
        return Work(kernel.key, launched.name[:256], items, launched.nbytes, *sizes)
