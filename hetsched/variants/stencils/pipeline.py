"""One step of a stencil as stages: what each reads, and how far values travel between them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hetsched.errors import UsageError
from hetsched.kernel.types import Scalar
from hetsched.variants.stencils.formulas import Formula, Formulas, Lookup, Past, Patch, Piece, Read

BOUNDARIES = ("fixed", "periodic", "clamp", "zero")
OWN_VALUE = "value"
"""In a patch, what its stage has just computed for the cell."""
Reach = list[tuple[int, int]]
"""Before and after a cell, along each axis."""


def checked_boundaries(boundary: object, rank: int) -> tuple[str, ...]:
    kinds = list(boundary) if isinstance(boundary, list | tuple) else [boundary] * rank
    if unknown := [kind for kind in kinds if not isinstance(kind, str) or kind not in BOUNDARIES]:
        raise UsageError(f"Unknown boundary {unknown[0]!r}. Choose from {', '.join(BOUNDARIES)}.")
    if len(kinds) != rank:
        raise UsageError(
            f"Give one boundary, or one for each of the {rank} axes, not {len(kinds)}."
        )
    return tuple(map(str, kinds))


def version(name: str, age: int) -> str:
    """A written grid as it was so many steps ago. At 0, as an earlier stage has just left it."""
    return f"{age}_{name}"


def name_and_age(array: str) -> tuple[str, int | None]:
    """A user's name never starts with a digit."""
    age, _, name = array.partition("_")
    return (name, int(age)) if age.isdecimal() else (array, None)


class Stage(NamedTuple):
    """A formula for all cells, and then its patches. Reads of written grids name a `version`."""

    target: str
    pieces: tuple[Piece, ...]
    patches: tuple[Patch, ...] = ()

    @property
    def all_pieces(self) -> list[Piece]:
        return [*self.pieces, *(piece for patch in self.patches for piece in patch.pieces)]


class Pipeline:
    """A call's arguments are `arrays` and then `scalars`. `slots` counts grids' time levels."""

    def __init__(
        self,
        formulas: Formulas,
        boundaries: Sequence[str],
        arrays: Sequence[str],
        type: Scalar,
        slots: Mapping[str, int],
    ) -> None:
        self.formulas, self.type, self.itemsize = formulas, type, type.size
        self.axes = "zyx"[-formulas.rank :]
        self.boundary = dict(zip(self.axes, boundaries, strict=True))
        self.arrays, self.scalars, self.centre = arrays, formulas.scalars, (0,) * formulas.rank
        targets = (s.target for s in formulas.statements if isinstance(s.target, str))
        self.targets = list(dict.fromkeys(targets))
        self.fields = [name for name in self.targets if name in arrays]
        """Written grids that outlive a step. The other targets are temporaries."""
        self.levels = {name: slots.get(name, 1) * (name in arrays) for name in self.targets}
        self.history = {name: formulas.history(name) for name in self.fields}
        self.tables = list(dict.fromkeys(lookup.array for lookup in formulas.lookups))
        grids = {piece.array for piece in formulas.pieces() if isinstance(piece, Read)}
        self.coefficients = [name for name in arrays if name in grids and name not in self.targets]
        self.stages: list[Stage] = []
        for statement in formulas.statements:
            self._add(statement)
        self.each = range(len(self.stages))
        self.margins: list[Reach] = []
        """For each stage, the cells that count as being at an edge."""
        for f in self.each:
            self.margins.append(self._margin(f))
        self.radii = [tuple(map(max, self._reach(self.reads(f)))) for f in self.each]
        self.later = [list(self.centre) for _ in self.each]
        """How far around a cell the rest of the step needs each stage's result."""
        radius = list(self.centre)
        for f in reversed(self.each):
            for read in self.reads(f):
                name, age = name_and_age(read.array)
                if age is not None:
                    halo = radius if age else self.later[self.writers(name, f)[-1]]
                    needed = zip(halo, self.later[f], read.offsets, strict=True)
                    halo[:] = (max(old, own + abs(offset)) for old, own, offset in needed)
        self.radius = tuple(map(max, radius, *self.later))
        """Of one whole step, along each axis."""

    def writers(self, name: str, before: int | None = None) -> list[int]:
        return [f for f, stage in enumerate(self.stages[:before]) if stage.target == name]

    def reads(self, f: int) -> list[Read]:
        """With the target's old value, where an edge keeps it."""
        own = (piece for piece in self.stages[f].all_pieces if isinstance(piece, Read))
        return list(dict.fromkeys([*own, *filter(None, [self.kept(f)])]))

    def inputs(self, f: int) -> list[str]:
        return list(dict.fromkeys(read.array for read in self.reads(f)))

    def kept(self, f: int) -> Read | None:
        """What a cell at a fixed edge stays. A temporary starts each step as zeros."""
        name, edges = (
            self.stages[f].target,
            zip(self.boundary.values(), self.margins[f], strict=True),
        )
        if not any(kind == "fixed" and any(ends) for kind, ends in edges):
            return None
        earlier = self.writers(name, f)
        return (
            Read(version(name, 0 if earlier else 1), self.centre)
            if earlier or name in self.fields
            else None
        )

    def ages(self, counts: Mapping[str, int]) -> list[str]:
        """So many versions of each field, the newest first."""
        return [version(name, age + 1) for name in self.fields for age in range(counts[name])]

    def offsets(self, piece: Read | Lookup) -> tuple[int, ...]:
        if isinstance(piece, Read):
            return piece.offsets
        moved = dict(zip(piece.axes, piece.offsets, strict=True))
        return tuple(moved.get(axis, 0) for axis in self.axes)

    def _reach(self, pieces: Iterable[Piece]) -> Reach:
        offsets = (self.offsets(piece) for piece in pieces if isinstance(piece, Read | Lookup))
        return [(-min(column), max(column)) for column in zip(self.centre, *offsets, strict=True)]

    def _margin(self, f: int) -> Reach:
        """A stage that reads only its own cell is at an edge wherever its temporaries were."""
        pieces = self.stages[f].pieces
        if any(map(any, margin := self._reach(pieces))):
            return margin
        for name, _ in (name_and_age(piece.array) for piece in pieces if isinstance(piece, Read)):
            if name in self.targets and name not in self.fields:
                theirs = self.margins[self.writers(name, f)[-1]]
                margin = [
                    (max(own[0], other[0]), max(own[1], other[1])) if kind == "fixed" else own
                    for kind, own, other in zip(self.boundary.values(), margin, theirs, strict=True)
                ]
        return margin

    def _versioned(self, piece: Piece) -> Piece:
        if isinstance(piece, Past):
            return Read(version(piece.array, piece.age), piece.offsets)
        if isinstance(piece, Read) and piece.array in self.targets:
            return Read(version(piece.array, 0 if self.writers(piece.array) else 1), piece.offsets)
        return piece

    def _add(self, statement: Formula | Patch) -> None:
        """A patch joins an earlier stage if it can, since a stage is a pass over the grid."""
        pieces = tuple(map(self._versioned, statement.pieces))
        if isinstance(statement, Formula):
            return self.stages.append(Stage(statement.target, pieces))
        reads = [piece for piece in pieces if isinstance(piece, Read)]
        name = statement.target
        if isinstance(name, Lookup):
            name = next(n for n, age in (name_and_age(r.array) for r in reads) if age is not None)
        latest, writers = version(name, 0), self.writers(name)
        since = self.stages[writers[-1] + 1 :] if writers else []
        in_the_way = any(
            version(stage.target, 0) in (read.array for read in reads)
            or (
                statement.target == name
                and any(isinstance(p, Read) and p.array == latest for p in stage.all_pieces)
            )
            for stage in since
        )
        if not writers or in_the_way or any(r.array == latest and any(r.offsets) for r in reads):
            self.stages.append(Stage(name, (self._versioned(Read(name, self.centre)),)))
        f, own = self.writers(name)[-1], Read(latest, self.centre)
        patch = statement._replace(pieces=tuple(OWN_VALUE if p == own else p for p in pieces))
        self.stages[f] = self.stages[f]._replace(patches=(*self.stages[f].patches, patch))
