"""What the generators of loops, streams and stencils have in common.

A generator holds one call's sizes. It offers choices, prices each, and turns one into a plan:
a program, and the launches that together do the call.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from hetsched.errors import ArgumentError
from hetsched.predict.profiles import CpuProfile, GpuProfile, Profile
from hetsched.variants.forms import Shape

Choice = dict[str, int | str]
MAX_LAUNCHES = 1_000_000
RESERVED_NAMES = ("device", "priority", "variant", "budget_seconds")
"""Options of every call."""
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
OWN_VECTORS = "__attribute__((vec_type_hint(float4)))"
"""Tells a CPU runtime not to vectorise a kernel across work-items as well."""


class Target(NamedTuple):
    profile: Profile
    max_group: int
    local_bytes: int
    vector_bytes: int = 32

    @classmethod
    def of_profile(cls, profile: Profile) -> "Target":
        if isinstance(profile, GpuProfile):
            return cls(profile, profile.max_group_size, profile.local_per_group)
        return cls(profile, 1024, 32 << 10)

    @property
    def is_cpu(self) -> bool:
        return isinstance(self.profile, CpuProfile)

    @property
    def units(self) -> int:
        return self.profile.cores if isinstance(self.profile, CpuProfile) else self.profile.sms

    @property
    def bytes_per_second(self) -> float:
        """Read and written together."""
        gbs = self.profile.bandwidth_gbs
        if isinstance(self.profile, CpuProfile):
            gbs = min(gbs, self.profile.cores * self.profile.core_bandwidth_gbs)
        return 1e9 * gbs

    def lanes(self, itemsize: int) -> int:
        """Elements in one vector register."""
        return min(max(self.vector_bytes // itemsize, 2), 16)


class Step(NamedTuple):
    kernel: str
    shape: Shape
    args: tuple[int | bytes, ...]
    """A scalar's bytes, or a position among the call's arguments followed by the scratch."""


class Plan(NamedTuple):
    name: str
    text: str
    steps: Sequence[Step]
    scratch: tuple[int, ...] = ()
    """The bytes of each buffer. Their contents are undefined at the start."""
    redundancy: float = 1.0
    """Work done over useful work."""
    notes: tuple[str, ...] = ()

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(step.kernel for step in self.steps))


class Generator(Protocol):
    def choices(self, target: Target) -> list[Choice]:
        """Never empty. All give the same result, apart from rounding."""

    def seconds(self, choice: Choice, target: Target) -> float: ...

    def plan(self, choice: Choice, target: Target) -> Plan: ...


def ints(*values: int) -> tuple[bytes, ...]:
    return tuple(struct.pack("=i", value) for value in values)


def longs(*values: int) -> tuple[bytes, ...]:
    return tuple(struct.pack("=q", value) for value in values)


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def covering(sizes: Sequence[int], local: Sequence[int]) -> Shape:
    """Whole work-groups, enough for `sizes`."""
    whole = (pieces(size, n) * n for size, n in zip(sizes, local, strict=True))
    return Shape(tuple(whole), tuple(local))


def check_launches(name: str, count: int) -> None:
    if count > MAX_LAUNCHES:
        raise ArgumentError(
            f"This call of {name} would take over the limit of {MAX_LAUNCHES:,} launches. "
            "Split it into several calls."
        )


def preamble(doubles: bool) -> str:
    return "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * doubles


def loose_vectors(code: str) -> str:
    """The types that `vector_at` uses in the code. PoCL's `vload` is much slower than they are."""
    used = sorted(
        set(re.findall(r"\(global _(u?(?:char|short|int|long)|float|double)(\d+) \*\)", code))
    )
    lines = [
        f"typedef {type}{n} _{type}{n} __attribute__((aligned(sizeof({type}))));\n"
        for type, n in used
    ]
    quiet = '#ifdef __clang__\n#pragma clang diagnostic ignored "-Weverything"\n#endif\n'
    return quiet + "".join(lines)


def vector_at(type: str, width: int, address: str) -> str:
    """A vector at any address, for reading or assigning."""
    return f"*(global _{type}{width} *)({address})"
