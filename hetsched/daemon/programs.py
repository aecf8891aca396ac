"""The programs of the platform's clients, and what their launches' times are filed under."""

import math
from collections.abc import Mapping

import numpy as np

from hetsched.broker import protocol
from hetsched.core.values import Work

_MOST_ITEMS = 2.0**63


class Program:
    """Its kernels get the library's identities once its user's planner has described it. Until
    then, and if it cannot be read, they are known by its digest.
    """

    def __init__(
        self, id: int, digest: str, descriptions: Mapping[str, protocol.Described]
    ) -> None:
        self.id, self.digest, self._descriptions = id, digest, descriptions
        self._kernels: dict[str, protocol.Kernel] | None = None if digest else {}
        self.busy_seconds = self.waited_seconds = self.build_seconds = 0.0
        self.left_out: dict[str, dict[str, str]] = {}
        """Why, by a kernel's name and then by device. The empty name stands for all."""
        self.earlier: dict[Work, dict[str, tuple[int, float]]] | None = None
        """From the history, by device key: how often each shape has run, and its least time."""

    @property
    def kernels(self) -> dict[str, protocol.Kernel] | None:
        if self._kernels is None and (description := self._descriptions.get(self.digest)):
            self._kernels = description.kernels
        return self._kernels

    def kernel(self, name: str) -> protocol.Kernel:
        known = (self.kernels or {}).get(name)
        return known or protocol.Kernel(protocol.named_kernel(f"{self.digest} {name}"))

    def work(self, launched: protocol.Launched) -> Work:
        """A launch that has tuned forms is other work, on every device."""
        kernel, scalars = (
            self.kernel(launched.name),
            dict(zip(launched.positions, launched.scalars, strict=False)),
        )
        found: dict[str, list[float]] = {"loop": [], "branch": []}
        for position, role, dtype in kernel.steering:
            bits = (scalars.get(position, 0) % 2**64).to_bytes(8, "little")
            value = float(np.frombuffer(bits, dtype, 1)[0])
            found[role].append(value if math.isfinite(value) else 0.0)
        return Work(
            tuned_key(kernel.key) if launched.tuned_on else kernel.key,
            launched.name[:256],
            min(math.prod(launched.global_size), _MOST_ITEMS),
            launched.nbytes,
            tuple(found["loop"]),
            tuple(found["branch"]),
            launched.global_size,
            launched.local_size,
        )

    def reasons(self, name: str) -> str:
        """Why devices were left out for this kernel, as the end of a sentence."""
        reasons = self.left_out.get("", {}) | self.left_out.get(name, {})
        return "".join(f"; {id} was left out: {why}" for id, why in reasons.items())


def tuned_key(key: str) -> str:
    return protocol.named_kernel(f"{key} tuned")
