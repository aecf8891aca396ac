"""Splitting a function into nests that run as kernels, and loops that stay on the host."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from hetsched.errors import VariantError
from hetsched.kernel import ir
from hetsched.variants.loops.dependence import Reduction, dependence, reductions
from hetsched.variants.loops.reading import Reading
from hetsched.variants.loops.tree import (
    Access,
    Item,
    Loop,
    Statement,
    accesses_of,
    loops_in,
    ranges_of,
    shared_accesses,
)
from hetsched.variants.plain_c import as_written
from hetsched.variants.printing import Printer


@dataclass(eq=False)
class Nest:
    """One kernel. Without a grid, it is a reduction over `body[0]`, or plain statements."""

    hosts: tuple[Loop, ...]
    grid: list[Loop]
    """Its parallel loops, outermost first."""
    body: list[Item]
    own: list[ir.Variable] = field(default_factory=list)
    totals: list[Reduction] = field(default_factory=list)

    @cached_property
    def accesses(self) -> list[Access]:
        return accesses_of(self.body)

    @cached_property
    def arrays(self) -> list[Access]:
        """Its accesses to memory that outlives a work-item."""
        private = {*self.own, *(v for loop in loops_in(self.body) for v in loop.own)}
        return [access for access in self.accesses if access.variable not in private]

    @cached_property
    def dims(self) -> list[Loop]:
        """The grid, with first the loop that walks memory most nearly in order."""

        def jumps(loop: Loop) -> float:
            return sum(
                (1 + a.written) * 100 ** len(a.loops) * (abs(a.stride(loop)) > 1)
                for a in self.arrays
            )

        ranges = ranges_of([*self.hosts, *self.grid])
        return sorted(
            self.grid, key=lambda g: (ranges[g.node][1] < 1, jumps(g), -self.grid.index(g))
        )

    def inner(self, access: Access) -> list[Loop]:
        """The sequential loops around an access."""
        outer = {loop.node for loop in (*self.hosts, *self.grid)}
        return [loop for loop in access.loops if loop.node not in outer]

    def is_uniform(self, loop: Loop) -> bool:
        return not any(map(loop.depends_on, self.grid))

    @cached_property
    def is_box(self) -> bool:
        return all(self.is_uniform(loop) and loop.step == 1 for loop in self.grid)

    def only_reads(self, variable: ir.Variable) -> bool:
        return not any(a.written for a in self.arrays if a.variable is variable)

    @cached_property
    def held(self) -> list[Access]:
        """Elements that a work-item keeps in a register while its inner loops update them."""
        found = []
        for variable in dict.fromkeys(
            a.variable for a in self.arrays if a.written and self.inner(a)
        ):
            own = [access for access in self.arrays if access.variable is variable]
            inner = {loop.node for access in own for loop in self.inner(access)}
            fixed = (
                all(a.subscripts == own[0].subscripts for a in own)
                and not inner & own[0].flat.keys()
            )
            if fixed and self.grid and any(a.written and self.surely_runs(a) for a in own):
                found.append(own[0])
        return found

    def must_load(self, held: Access) -> bool:
        """`held` is the element's first access, so this asks whether that overwrites it."""
        return not held.written or held.guards is not None or bool(self.inner(held))

    def surely_runs(self, access: Access) -> bool:
        inner, outer = self.inner(access), [*self.hosts, *self.grid]
        return access.guards is None and not any(
            loop.may_be_empty([*outer, *inner[:i]]) for i, loop in enumerate(inner)
        )


class Host(NamedTuple):
    loop: Loop
    parts: list["Host | Nest"]


def nests_in(parts: Sequence[Host | Nest]) -> Iterator[Nest]:
    for part in parts:
        yield from nests_in(part.parts) if isinstance(part, Host) else [part]


def hosts_in(parts: Sequence[Host | Nest]) -> Iterator[Loop]:
    for part in parts:
        if isinstance(part, Host):
            yield from [part.loop, *hosts_in(part.parts)]


def schedule(
    reading: Reading, items: Sequence[Item], hosts: tuple[Loop, ...] = ()
) -> list[Host | Nest]:
    parts: list[Host | Nest] = []
    for before, item in zip([None, *items], items, strict=False):
        if isinstance(item, Loop):
            parts += _loop(reading, item, hosts)
        elif any(isinstance(node, ir.Loop) for node in item.node.walk()):
            why = "a loop stands under a condition that is not constant; move the test inside"
            reading.function.refuse(item.line, why)
        elif isinstance(before, Statement) and isinstance(parts[-1], Nest):
            parts[-1].body.append(item)
        else:
            parts.append(Nest(hosts, [], [item]))
    return parts


def _loop(reading: Reading, loop: Loop, hosts: tuple[Loop, ...]) -> list[Host | Nest]:
    nested = any(isinstance(item, Loop) for item in loop.body)
    rounds = loop.most_rounds(ranges_of(hosts))
    if not rounds or not loop.accesses:
        return []
    if rounds == 1 and nested:
        with contextlib.suppress(VariantError):
            return [Host(loop, schedule(reading, loop.body, (*hosts, loop)))]
    whole, pieces = _nest(loop, hosts), _split(loop, hosts)
    if len(pieces) > 1 and (not whole.grid or any(len(_nest(p, hosts).grid) > 1 for p in pieces)):
        return [part for piece in pieces for part in _loop(reading, piece, hosts)]
    if whole.grid:
        return [whole]
    if totals := reductions(loop, hosts):
        return [Nest(hosts, [], [loop], totals=totals)]
    if nested:
        return [Host(loop, schedule(reading, loop.body, (*hosts, loop)))]
    shared = shared_accesses(loop)
    pair = dependence(loop, shared, shared, hosts)
    assert pair is not None
    first, second = (
        f"{'writes' if a.written else 'reads'} {Printer(lambda v: as_written(v.name)).text(a.node)}"
        for a in pair
    )
    reading.function.refuse(
        loop.line,
        f"the loop over {loop.counter.name} carries a dependence: one round {first} "
        f"({reading.function.where(pair[0].line)}), and a later one {second}",
    )


def _nest(loop: Loop, hosts: tuple[Loop, ...]) -> Nest:
    """Of the perfectly nested loops, those that no dependence crosses move outwards."""
    band = [loop]
    while len(body := band[-1].body) == 1 and isinstance(body[0], Loop) and not band[-1].own:
        band.append(body[0])
    shared, grid, rest = shared_accesses(loop), list[Loop](), list[Loop]()
    for member in band:
        stays = any(map(member.depends_on, rest)) or dependence(
            member, shared, shared, [*hosts, *grid]
        )
        (rest if stays else grid).append(member)
    body, own = band[-1].body, band[-1].own
    for member in reversed(rest):
        body, own = [replace(member, body=body, own=own)], []
    return Nest(hosts, grid, body, own)


def _split(loop: Loop, hosts: tuple[Loop, ...]) -> list[Loop]:
    """Cut the loop wherever nothing flows from the rest of its body back to the start."""
    shared = {access.variable for access in shared_accesses(loop)}
    pieces, start = [], 0
    for cut in range(1, len(loop.body) + 1):
        # The last cut has cleared all before it.
        head, tail = accesses_of(loop.body[start:cut]), accesses_of(loop.body[cut:])
        crossing = {a.variable for a in head} & {a.variable for a in tail}
        if not crossing & set(loop.own) and not dependence(
            loop, [access for access in tail if access.variable in shared], head, hosts
        ):
            used = {access.variable for access in head}
            pieces.append(
                replace(loop, body=loop.body[start:cut], own=[v for v in loop.own if v in used])
            )
            start = cut
    return pieces
