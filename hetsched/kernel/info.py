"""What analysis finds out about a program. Importing this does not load libclang."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.errors import BuildError, UnknownKernelError
from hetsched.kernel import ir
from hetsched.kernel.source import Source
from hetsched.kernel.types import Image, Pointer, Type


@dataclass(frozen=True, slots=True)
class Param:
    name: str
    type: Type
    read: bool = False
    written: bool = False
    steers: str = ""
    """`loop` for an integer that reaches a loop's condition, `branch` for other conditions."""
    indexes: bool = False
    """It is a number that reaches an address."""
    pixel_calls: frozenset[str] = frozenset()
    """For an image: the suffixes (`f`, `i`, `ui`, `h`) of the calls that access it."""

    @property
    def is_memory(self) -> bool:
        """Whether it takes a buffer or an image."""
        if isinstance(self.type, Pointer):
            return self.type.space != "local"
        return isinstance(self.type, Image)


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    params: tuple[Param, ...]
    needs_doubles: bool
    data_dependent: bool
    """Whether the contents of a buffer reach a loop's condition."""
    estimate_registers: Callable[[], int] = field(repr=False, compare=False)
    varying: str = ""
    """How the signature depends on the device, if it does."""
    why_whole: str = "it was not analysed"
    """Why a launch cannot be split between devices; empty if it can."""
    queries: frozenset[str] = frozenset()
    """The built-in functions that its pieces need replaced."""
    sees_groups: bool = True
    """Its results can depend on its local size."""
    why_fixed: str = ""
    """Why all its launches must run on one device; empty if they need not."""
    is_one_tree: bool = False
    """Every device compiles the very code that was analysed."""
    requires_size: bool = False
    """It has a `reqd_work_group_size`."""

    @property
    def splittable(self) -> bool:
        """Whether a launch can be split between devices. If not, `why_whole` gives the cause."""
        return not self.why_whole

    @property
    def registers(self) -> int:
        """Per work-item on a GPU, estimated from the source."""
        return self.estimate_registers()

    def takes_the_arguments_of(self, other: "KernelInfo") -> bool:
        """Whether it can stand in: the same types, and it writes nothing that `other` does not."""
        return len(self.params) == len(other.params) and all(
            _plain(p.type) == _plain(q.type) and p.written <= q.written
            for p, q in zip(self.params, other.params, strict=True)
        )

    @property
    def reads(self) -> frozenset[str]:
        """Names of the arguments that the kernel may read."""
        return frozenset(param.name for param in self.params if param.read)

    @property
    def writes(self) -> frozenset[str]:
        """Names of the arguments that the kernel may write."""
        return frozenset(param.name for param in self.params if param.written)


class Parsed(NamedTuple):
    module: ir.Module
    text: bytes


@dataclass(frozen=True, slots=True)
class ProgramInfo:
    source: Source
    kernels: dict[str, KernelInfo]
    digest: str
    """Of the text, the includes and the options. Comments and paths do not count."""
    errors: tuple[str, ...]
    varies: bool
    """Devices may see different texts."""
    parse: Callable[[], Parsed] = field(repr=False, compare=False)
    """If the rest came from the cache, this reads the tree at its first call."""

    @property
    def module(self) -> ir.Module:
        return self.parse().module

    @property
    def text(self) -> bytes:
        """With its macros expanded."""
        return self.parse().text


def short_name(kernel: str) -> str:
    """Without a CUDA kernel's namespaces and template arguments."""
    return kernel.partition("<")[0].rpartition("::")[2]


def choose_kernel(
    kernels: Mapping[str, KernelInfo], name: str | None, unread: Mapping[str, str] | None = None
) -> KernelInfo:
    """A short name will do if it names only one. `unread` is the module's."""
    if name is not None and name in kernels:
        return kernels[name]
    every = [*kernels, *(unread := unread or {})]
    found = [key for key in every if key == name]
    found = found or [key for key in every if name in (None, short_name(key))]
    if len(found) == 1 and found[0] in unread:
        raise BuildError(f"{found[0]} cannot be read.\n{unread[found[0]]}")
    if len(found) != 1:
        problem = (
            "Name a kernel." if found or name is None else f"The program has no kernel {name!r}."
        )
        raise UnknownKernelError(f"{problem} It has: {', '.join(every) or 'none'}.")
    return kernels[found[0]]


def kernel_key(digest: str, name: str) -> str:
    """What a kernel's times are filed under."""
    return hashlib.sha256(f"{digest} {name}".encode()).hexdigest()[:16]


def _plain(type: Type) -> object:
    return (type.target, type.space == "local") if isinstance(type, Pointer) else type
