"""What a stencil's formulas mean: which names are indices, time, grids, tables and scalars.

Axes are named z, y and x, of which x is the last and runs fastest, and t is the step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hetsched.variants.plans import RESERVED_NAMES
from hetsched.variants.stencils.parsing import (
    MAX_OFFSET,
    Assignment,
    Element,
    Parser,
    Part,
    Subscript,
    Token,
)

MAX_LEVELS = 8


class Read(NamedTuple):
    """Of a grid, as the formulas before this one have left it."""

    array: str
    offsets: tuple[int, ...]


class Past(NamedTuple):
    """Of a grid with time levels. `[t+1]` has the age 0, `[t]` has 1, and so on."""

    array: str
    offsets: tuple[int, ...]
    age: int


class Lookup(NamedTuple):
    """Of a table: an array with only some of the axes, or with a value for each step."""

    array: str
    axes: str
    offsets: tuple[int, ...]


class Named(NamedTuple):
    scalar: str


class Index(NamedTuple):
    axis: str


Piece = str | float | Read | Past | Lookup | Named | Index
Position = int | Named | None
"""Along one axis: a constant, which counts from the end if negative; a scalar; or everywhere."""


class Formula(NamedTuple):
    """Tuning results are filed under its `repr`, so its fields must stay as they are."""

    target: str
    rank: int
    pieces: tuple[Piece, ...]
    """The right-hand side as C text, with the operands left open."""


class Patch(NamedTuple):
    """A formula for some cells only: a source, which sets them, or a receiver, which reads them."""

    target: str | Lookup
    at: tuple[Position, ...]
    pieces: tuple[Piece, ...]


class Formulas:
    def __init__(self, text: str) -> None:
        parser = Parser(text)
        self._fail, found = parser.fail, parser.assignments()
        self._time = _time_index(found)
        grids = [a for a in found if not self._is_receiver(a.target)] or found
        main = max(grids, key=self._wholeness)
        self.rank = len(self._spatial(main.target))
        # Where sources may be placed by scalars, only that formula's names are indices.
        shared = self._time or any(a.updates for a in found)
        self._shared = [s.name for s in self._spatial(main.target)] if shared else None
        self._timed = {a.target.token.text: self._is_timed(a.target) for a in grids}
        self._records = {a.target.token.text for a in found} - self._timed.keys()
        self._is_array: dict[str, bool] = {}
        self._written: set[str] = set()
        self.statements = tuple(map(self._statement, found))
        self.timed = [name for name, timed in self._timed.items() if timed]
        """Grids with time levels."""
        self.written = [*self._timed, *sorted(self._records)]

    def pieces(self) -> Iterator[Piece]:
        for statement in self.statements:
            if isinstance(statement, Patch):
                yield from (at for at in statement.at if isinstance(at, Named))
                yield from [statement.target] if isinstance(statement.target, Lookup) else ()
            yield from statement.pieces

    @property
    def scalars(self) -> list[str]:
        return list(dict.fromkeys(p.scalar for p in self.pieces() if isinstance(p, Named)))

    @property
    def positions(self) -> set[str]:
        """The scalars that place a source or a receiver."""
        patches = (s for s in self.statements if isinstance(s, Patch))
        return {at.scalar for patch in patches for at in patch.at if isinstance(at, Named)}

    @property
    def lookups(self) -> list[Lookup]:
        return list(dict.fromkeys(p for p in self.pieces() if isinstance(p, Lookup)))

    def history(self, name: str) -> int:
        """How many earlier levels of a grid are read, at least one."""
        return max([1, *(p.age for p in self.pieces() if isinstance(p, Past) and p.array == name)])

    def arrays(self) -> tuple[list[str], list[str]]:
        """Those that must be given, the last grid written first; and possible temporaries."""
        targets = [s.target for s in self.statements if isinstance(s.target, str)]
        needed, written, consumed = [targets[-1]], [], set()
        for statement in self.statements:
            read = [p.array for p in statement.pieces if isinstance(p, Read | Past | Lookup)]
            consumed.update(read)
            if isinstance(target := statement.target, Lookup):
                read.append(target.array)
            elif isinstance(statement, Patch) or target in self.timed:
                read.append(target)
            needed += [name for name in read if name not in written]
            written += [target] if isinstance(target, str) else []
        needed += [name for name in written if name not in consumed]
        return list(dict.fromkeys(needed)), [n for n in dict.fromkeys(written) if n not in needed]

    def _wholeness(self, assignment: Assignment) -> tuple[int, ...]:
        """Greatest for the formula that most surely is for all cells."""
        elements = [part for part in assignment.parts if isinstance(part, Element)]
        moves = any(s.name and s.offset for element in elements for s in self._spatial(element))
        named = all(subscript.name for subscript in assignment.target.subscripts)
        return named, moves, not assignment.updates, len(assignment.parts)

    def _is_timed(self, element: Element) -> bool:
        return bool(self._time) and element.subscripts[0].name == self._time

    def _is_receiver(self, target: Element) -> bool:
        return self._is_timed(target) and target.subscripts[0].offset == 0

    def _spatial(self, element: Element) -> tuple[Subscript, ...]:
        return element.subscripts[self._is_timed(element) :]

    def _declare(self, name: Token, is_array: bool) -> None:
        if name.text in (*RESERVED_NAMES, "steps"):
            self._fail(name, f"'{name.text}' is an option of the call, so choose another name")
        if self._is_array.setdefault(name.text, is_array) != is_array:
            self._fail(name, f"'{name.text}' is used both as an array and as a scalar")

    def _statement(self, assignment: Assignment) -> Formula | Patch:
        target, name = assignment.target, assignment.target.token.text
        self._declare(target.token, is_array=True)
        if not 1 <= self.rank <= 3:
            self._fail(target.subscripts[-1].token, "a stencil has one to three dimensions")
        if self._is_receiver(target):
            elements = (part for part in assignment.parts if isinstance(part, Element))
            cell = next((e for e in elements if e.token.text in self._timed), None)
            if cell is None or name in self._timed:
                self._fail(
                    target.token, f"a grid's new level is written as {name}[{self._time}+1, ...]"
                )
        else:
            cell = target
            if self._is_timed(target) and target.subscripts[0].offset != 1:
                self._fail(target.subscripts[0].token, f"the level to write is {self._time}+1")
        self._cell = self._checked_rank(cell)
        self._indices = [
            s.name if self._shared is None or s.name in self._shared else "" for s in self._cell
        ]
        at = tuple(
            self._position(s, index) for s, index in zip(self._cell, self._indices, strict=True)
        )
        pieces = tuple(map(self._piece, assignment.parts))
        if cell is not target:
            record = self._lookup(target)
            if record.axes[1:] != "".join(
                a for a, p in zip(self._axes, at, strict=True) if p is None
            ) or any(record.offsets):
                self._fail(
                    target.token,
                    "a receiver takes the time and the indices of the cells that it reads",
                )
            return Patch(record, at, pieces)
        self._written.add(name)
        return Formula(name, self.rank, pieces) if all(self._indices) else Patch(name, at, pieces)

    @property
    def _axes(self) -> str:
        return "zyx"[-self.rank :]

    def _checked_rank(self, element: Element) -> tuple[Subscript, ...]:
        name, subscripts = element.token.text, self._spatial(element)
        if self._is_timed(element) != self._timed[name]:
            self._fail(element.token, f"'{name}' has a time index in one place and none in another")
        if len(subscripts) != self.rank:
            more = "more" if len(subscripts) > self.rank else "fewer"
            self._fail(element.token, f"'{name}' has {more} indices than the stencil's {self.rank}")
        return subscripts

    def _position(self, subscript: Subscript, index: str) -> Position:
        if subscript.name and (subscript.offset or self._indices.count(subscript.name) > 1):
            self._fail(
                subscript.token, "the array that is written takes plain, distinct index names"
            )
        if index or not subscript.name:
            return None if index else subscript.offset
        self._declare(subscript.token._replace(text=subscript.name), is_array=False)
        return Named(subscript.name)

    def _piece(self, part: Part) -> Piece:
        if isinstance(part, Token):
            if part.text == self._time or part.text in self._indices:
                is_time = part.text == self._time
                return Index("t" if is_time else self._axes[self._indices.index(part.text)])
            self._declare(part, is_array=False)
            return Named(part.text)
        if not isinstance(part, Element):
            return part
        self._declare(part.token, is_array=True)
        if (name := part.token.text) in self._records:
            self._fail(part.token, f"'{name}' records values, and cannot be read")
        if name not in self._timed:
            table = self._lookup(part)
            return Read(name, table.offsets) if table.axes == self._axes else table
        offsets = tuple(map(self._offset, self._checked_rank(part), range(self.rank)))
        if not self._timed[name]:
            return Read(name, offsets)
        age = 1 - part.subscripts[0].offset
        if age < 0 or (not age and name not in self._written):
            self._fail(part.subscripts[0].token, f"this level of '{name}' has not been written yet")
        if age > MAX_LEVELS:
            self._fail(
                part.subscripts[0].token, f"it is over the limit of {MAX_LEVELS} time levels"
            )
        return Past(name, offsets, age)

    def _offset(self, subscript: Subscript, axis: int) -> int:
        """From the cell that is written. A constant is compared with one from the same end."""
        own = self._cell[axis]
        offset = subscript.offset - own.offset
        if (
            subscript.name != own.name
            or (not own.name and (subscript.offset < 0) != (own.offset < 0))
            or abs(offset) > MAX_OFFSET
        ):
            wanted = own.name or own.offset
            self._fail(
                subscript.token,
                f"this subscript must be {wanted} plus or minus a constant whole number",
            )
        if offset and subscript.name and not all(self._indices):
            self._fail(
                subscript.token,
                "a source or a receiver reads neighbours only at constant positions",
            )
        return offset

    def _lookup(self, element: Element) -> Lookup:
        subscripts, axes, offsets = self._spatial(element), "", []
        if self._is_timed(element):
            axes, offsets = "t", [element.subscripts[0].offset]
            if offsets[0] < 0:
                self._fail(
                    element.subscripts[0].token, "a value for each step starts at the step 0"
                )
        if len(subscripts) > self.rank:
            self._fail(
                element.token,
                f"'{element.token.text}' has more indices than the stencil's {self.rank}",
            )
        for place, subscript in enumerate(subscripts):
            same = [a for a, own in enumerate(self._cell) if own.name == subscript.name]
            axis = same[0] if len(same) == 1 else place
            axes += self._axes[axis]
            offsets.append(self._offset(subscript, axis))
        return Lookup(element.token.text, axes, tuple(offsets))


def _time_index(found: Sequence[Assignment]) -> str:
    """The name in `u[t+1, ...] =`. Otherwise `t`, where it cannot be an index of the grid."""
    for target in (assignment.target for assignment in found):
        if (
            len(target.subscripts) > 1
            and target.subscripts[0].name
            and target.subscripts[0].offset == 1
        ):
            return target.subscripts[0].name
    for target, parts, _ in found:
        own = [subscript.name for subscript in target.subscripts]
        elements = [part for part in parts if isinstance(part, Element)]
        if "t" not in own and any(e.subscripts[0].name == "t" for e in elements):
            return "t"
        if own[0] == "t" and any(
            all(s.name != "t" for s in e.subscripts) and len(e.subscripts) >= len(own)
            for e in elements
        ):
            return "t"
    return ""
