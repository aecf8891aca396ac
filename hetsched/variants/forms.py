"""One form of a kernel: how its source is made, and how a launch's shape carries over to it."""

from fractions import Fraction
from typing import Annotated, NamedTuple

import msgspec

MAX_FACTOR = 64
SPREAD = 0
"""As a stride: the merged work-items lie as far apart as they can."""

Sizes = tuple[int, ...]
_Size = Annotated[int, msgspec.Meta(ge=1)]


class Shape(NamedTuple):
    global_size: Sizes
    local_size: Sizes
    """Empty for the driver's choice."""


class Form(msgspec.Struct, frozen=True, omit_defaults=True):
    """The default is the kernel as written. Forms are stored, so add fields and change none."""

    macros: tuple[tuple[str, str], ...] = ()
    scale: tuple[tuple[_Size, _Size], ...] = ()
    """What the macros do to the global size: a fraction for each dimension."""
    factors: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_FACTOR)], ...] = ()
    stride: int = 1
    """In dimension 0."""
    tile: int = 0
    local: tuple[_Size, ...] | None = None
    """Before coarsening where the kernel minds its group, else after. None keeps the launch's."""
    alternative: str = ""
    choices: tuple[tuple[str, int | str], ...] = ()
    """Of a generator, for loops, streams and stencils."""

    def __str__(self) -> str:
        words = [
            self.alternative.partition(" ")[0],
            *(f"{name}={value}" for name, value in self.macros),
            *(value if isinstance(value, str) else f"{key}={value}" for key, value in self.choices),
        ]
        if self.factors:
            apart = (
                ""
                if self.stride == 1
                else " spread"
                if self.stride == SPREAD
                else f" stride {self.stride}"
            )
            words.append(f"coarsened {'x'.join(map(str, self.factors))}{apart}")
        words += [f"staged {self.tile}"] * bool(self.tile)
        if self.local is not None:
            words.append(f"local {'x'.join(map(str, self.local)) or 'any'}")
        return ", ".join(filter(None, words))

    @property
    def code(self) -> "Form":
        """Equal for forms that have the same source."""
        return msgspec.structs.replace(self, scale=(), local=self.local if self.tile else None)

    def over(self, setting: "Form") -> "Form":
        """This form of the kernel as `setting`'s macros make it."""
        local = setting.local if self.local is None else self.local
        return msgspec.structs.replace(
            self, macros=setting.macros, scale=setting.scale, local=local
        )

    def shape(self, launch: Shape, minds_group: bool) -> Shape | None:
        """The shape to launch it with in place of `launch`, or None where it is not legal."""
        count = len(launch.global_size)
        local = launch.local_size if self.local is None else self.local
        scale, factors = self.scale or ((1, 1),) * count, self.factors or (1,) * count
        if {len(scale), len(factors), len(local) or count} != {count} or (
            minds_group and self.factors and not local
        ):
            return None
        whole = [
            Fraction(size * up, down * f)
            for size, (up, down), f in zip(launch.global_size, scale, factors, strict=True)
        ]
        groups = [
            Fraction(size, f if minds_group else 1) for size, f in zip(local, factors, strict=False)
        ]
        apart = Fraction(groups[0] if minds_group and groups else whole[0], self.stride or 1)
        parts = [
            *whole,
            *groups,
            apart,
            *(size / group for size, group in zip(whole, groups, strict=False)),
        ]
        if any(part.denominator != 1 for part in parts):
            return None
        return Shape(tuple(map(int, whole)), tuple(map(int, groups)))
