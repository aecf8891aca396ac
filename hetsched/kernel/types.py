"""The types of OpenCL C, with typedefs resolved. Sizes and offsets are in bytes."""

from dataclasses import dataclass, field
from typing import Literal

Space = Literal["private", "global", "local", "constant", "generic"]


@dataclass(frozen=True, slots=True)
class Scalar:
    name: str
    kind: Literal["i", "u", "f", "b"]
    """As in NumPy: signed, unsigned, floating-point, boolean."""
    size: int
    spelled: str = field(default="", compare=False)
    """In CUDA, which tells `long` from `long long`, and an enumeration from its integers."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Vector:
    element: Scalar
    count: int

    @property
    def size(self) -> int:
        """Three elements take the room of four."""
        return self.element.size * (4 if self.count == 3 else self.count)

    def __str__(self) -> str:
        return f"{self.element}{self.count}"


@dataclass(frozen=True, slots=True)
class Pointer:
    target: "Type"
    space: Space
    const: bool = False
    size: int = 8

    def __str__(self) -> str:
        return f"{self.space} {'const ' if self.const else ''}{self.target}*"


@dataclass(frozen=True, slots=True)
class ArrayOf:
    element: "Type"
    count: int

    @property
    def size(self) -> int:
        return self.element.size * self.count

    def __str__(self) -> str:
        return f"{self.element}[{self.count}]"


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: "Type"
    offset: int


@dataclass(frozen=True, slots=True)
class Struct:
    name: str
    fields: tuple[Field, ...]
    size: int
    union: bool = False
    spelled: str = field(default="", compare=False)
    """As a declaration names it."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Image:
    name: str
    access: Literal["read_only", "write_only", "read_write"]
    size: int = 8

    def __str__(self) -> str:
        return f"{self.access} {self.name}"


@dataclass(frozen=True, slots=True)
class Opaque:
    """`void`, `sampler_t`, `event_t` and whatever else has no visible insides."""

    name: str
    size: int = 1

    def __str__(self) -> str:
        return self.name


class Unreadable(Opaque):
    """One that the tree has no form for, such as `long double`."""


Type = Scalar | Vector | Pointer | ArrayOf | Struct | Image | Opaque

INT = Scalar("int", "i", 4)
FLOAT = Scalar("float", "f", 4)
DOUBLE = Scalar("double", "f", 8)


def holds_double(type: Type) -> bool:
    match type:
        case Vector(element) | ArrayOf(element) | Pointer(element):
            return holds_double(element)
        case Struct(_, fields):
            return any(holds_double(part.type) for part in fields)
    return type == DOUBLE


def innermost(type: Type) -> Type:
    """What it points to, or is an array of."""
    while isinstance(type, ArrayOf | Pointer):
        type = type.element if isinstance(type, ArrayOf) else type.target
    return type


def could_hold_pointer(type: Type) -> bool:
    """Whether it has the room for an address, and is not made of floating-point numbers."""
    return type.size >= 8 and getattr(getattr(type, "element", type), "kind", "") != "f"
