"""One form of a kernel: how its source is made, and how a launch's shape carries over to it."""

import functools
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, NamedTuple

import msgspec

from hetsched.errors import VariantError
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.source import Source, load_source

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

    def program(self, original: ProgramInfo, kernel: str) -> ProgramInfo:
        """Raises `VariantError` if the kernel has no such form."""
        return _made(self.code, original.source, kernel)


@functools.lru_cache(maxsize=128)
def _made(form: Form, source: Source, kernel: str) -> ProgramInfo:
    # The history imports this module, and these load libclang.
    from hetsched.kernel.analysis import read_program
    from hetsched.variants.coarsening import coarsened
    from hetsched.variants.staging import staged

    if fixed := source.header_macros.intersection(name for name, _ in form.macros):
        raise VariantError(f"The macro {min(fixed)} names a header, so it cannot be tuned.")
    names = {f"-D{name}" for name, _ in form.macros}
    options = [word for word in source.options if word.partition("=")[0] not in names]
    options += [f"-D{name}={value}" for name, value in form.macros]
    program = read_program(replace(source, options=tuple(options)))
    flags = [word for word in options if not word.startswith(("-D", "-I", "-U"))]
    for dim, factor in enumerate(form.factors):
        if factor > 1:
            text = coarsened(program, kernel, factor, dim, 1 if dim else form.stride)
            program = read_program(load_source(text, flags))
    if form.tile:
        program = read_program(
            load_source(staged(program, kernel, form.local or (), form.tile), flags)
        )
    return program
