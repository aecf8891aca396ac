"""Splitting a function into nests that run as kernels, and loops that stay on the host."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.variants.loops.dependence import Reduction, dependence, reductions, skew_of
from hetsched.variants.loops.reading import Reading
from hetsched.variants.loops.tree import (
    Access,
    Item,
    Loop,
    accesses_of,
    loops_in,
    ranges_of,
    runs_of,
    shared_accesses,
)
from hetsched.variants.plain_c import as_written
from hetsched.variants.printing import Printer


@dataclass(eq=False)
class Nest:
    """One kernel. Without a grid, a reduction or a wavefront over `body[0]`, or in order."""

    hosts: tuple[Loop, ...]
    grid: list[Loop]
    """Its parallel loops, outermost first."""
    body: list[Item]
    own: list[ir.Variable] = field(default_factory=list)
    totals: list[Reduction] = field(default_factory=list)
    skew: int | None = None
    """Of a wavefront through `body[0]` and the one loop inside it."""
    inside: "list[Host | Nest]" = field(default_factory=list)
    """Where it stands for launches that are too small: those, for one work-group to do."""
    note: str = ""
    """Why it must run in order."""

    @property
    def is_serial(self) -> bool:
        return not self.grid and not self.totals and self.skew is None

    @cached_property
    def weights(self) -> list[tuple[Access, float]]:
        """How often each access to memory is made, over all its launches."""
        runs = functools.cache(runs_of)
        return [(access, runs(access.loops)) for access in self.arrays]

    @cached_property
    def work(self) -> float:
        return sum(weight for _, weight in self.weights)

    @cached_property
    def launches(self) -> float:
        return runs_of(self.hosts)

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
                (1 + a.written) * runs * (abs(a.stride(loop)) > 1) for a, runs in self.weights
            )

        ranges = ranges_of([*self.hosts, *self.grid])
        return sorted(
            self.grid,
            key=lambda g: (g.is_condition, ranges[g.node][1] < 1, jumps(g), -self.grid.index(g)),
        )

    def inner(self, access: Access) -> list[Loop]:
        """The sequential loops around an access."""
        outer = {loop.node for loop in (*self.hosts, *self.grid)}
        return [loop for loop in access.loops if loop.node not in outer]

    def is_uniform(self, loop: Loop) -> bool:
        return not any(map(loop.depends_on, self.grid))

    @cached_property
    def is_box(self) -> bool:
        return self.has_unit_steps and all(map(self.is_uniform, self.grid))

    @cached_property
    def has_unit_steps(self) -> bool:
        return all(loop.step == 1 for loop in self.grid)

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
    """With as much in parallel as there is."""
    parts: list[Host | Nest] = []
    for item in items:
        if isinstance(item, Loop):
            parts += _loop(reading, item, hosts)
        else:
            hidden = any(isinstance(node, ir.Loop) for node in item.node.walk())
            why = "a loop stands under a condition that depends on data or is not affine"
            parts.append(Nest(hosts, [], [item], note=_note(reading, item.line, why) * hidden))
    return _joined(parts)


def coarser(parts: Sequence[Host | Nest], grain: float) -> list[Host | Nest]:
    """Repeated launches of fewer accesses than `grain` become loops inside one kernel."""
    result: list[Host | Nest] = []
    for part in parts:
        if isinstance(part, Host):
            inner = coarser(part.parts, grain)
            nests = list(nests_in(inner))
            if all(nest.is_serial for nest in nests):
                hosts = nests[0].hosts[: [h.node for h in nests[0].hosts].index(part.loop.node)]
                result.append(Nest(hosts, [], [part.loop], inside=[part], note=_notes(nests)))
            else:
                result.append(Host(part.loop, inner))
        elif not part.is_serial and part.hosts and part.work < grain * part.launches:
            result.append(
                Nest(part.hosts, [], _wrapped(part.grid, part.body, part.own), inside=[part])
            )
        else:
            result.append(part)
    return _joined(result)


def _joined(parts: Sequence[Host | Nest]) -> list[Host | Nest]:
    """Neighbours that run in order share a launch."""
    result: list[Host | Nest] = []
    for part in parts:
        last = result[-1] if result else None
        if isinstance(part, Nest) and isinstance(last, Nest) and part.is_serial and last.is_serial:
            inside = [*(last.inside or [last]), *(part.inside or [part])] * bool(
                last.inside or part.inside
            )
            result[-1] = Nest(
                part.hosts, [], last.body + part.body, inside=inside, note=_notes([last, part])
            )
        else:
            result.append(part)
    return result


def _notes(nests: Sequence[Nest]) -> str:
    return "\n".join(nest.note for nest in nests if nest.note)


def _note(reading: Reading, line: int, why: str) -> str:
    return f"{reading.function.where(line)}: this runs in order on one work-item, since {why}."


def _loop(reading: Reading, loop: Loop, hosts: tuple[Loop, ...]) -> list[Host | Nest]:
    nested = any(isinstance(item, Loop) for item in loop.body)
    rounds = loop.most_rounds(ranges_of(hosts))
    if not rounds or not loop.accesses:
        return []
    if rounds == 1 and nested:
        return _on_the_host(reading, loop, hosts)
    whole = _nest(loop, hosts)
    for pieces in (_split(loop, hosts), _split_throughout(loop, hosts)):
        if len(pieces) > 1 and _gains(whole, [_nest(piece, hosts) for piece in pieces]):
            return [part for piece in pieces for part in _loop(reading, piece, hosts)]
    if whole.grid:
        return [whole]
    if totals := reductions(loop, hosts):
        return [Nest(hosts, [], [loop], totals=totals)]
    if len(pieces) > 1 and any(reductions(piece, hosts) for piece in pieces):
        return [part for piece in pieces for part in _loop(reading, piece, hosts)]
    parts = _on_the_host(reading, loop, hosts) if nested else []
    nests = list(nests_in(parts))
    if any(not nest.is_serial for nest in nests):
        return parts
    match loop.body:
        case [Loop() as inner] if not loop.own and not inner.is_condition:
            if (skew := skew_of(loop, inner, hosts)) is not None:
                return [Nest(hosts, [], [loop], skew=skew)]
    return [
        Nest(hosts, [], [loop], note=_note(reading, loop.line, _obstacle(reading, loop, hosts)))
    ]


def _on_the_host(reading: Reading, loop: Loop, hosts: tuple[Loop, ...]) -> list[Host | Nest]:
    parts = schedule(reading, loop.body, (*hosts, loop))
    return [Host(loop, parts)] if parts else []


def _gains(whole: Nest, pieces: Sequence[Nest]) -> bool:
    """Whether more loops are parallel in some piece, or fewer sums are made in memory."""

    def parallel(nest: Nest) -> int:
        return sum(not loop.is_condition for loop in nest.grid)

    def sums_in_memory(nest: Nest) -> bool:
        held = {access.variable for access in nest.held}
        return any(
            a.written
            and a.variable not in held
            and (inner := nest.inner(a))
            and not any(map(a.stride, inner))
            for a in nest.arrays
        )

    freed = bool(whole.grid) and sums_in_memory(whole) and not any(map(sums_in_memory, pieces))
    return freed or max(map(parallel, pieces)) > parallel(whole)


def _obstacle(reading: Reading, loop: Loop, hosts: tuple[Loop, ...]) -> str:
    shared = shared_accesses(loop)
    pair = dependence(loop, shared, shared, hosts)
    assert pair is not None
    first, second = (
        f"{'writes' if a.written else 'reads'} {Printer(lambda v: as_written(v.name)).text(a.node)}"
        for a in pair
    )
    return (
        f"the loop over {loop.counter.name} carries a dependence: one round {first} "
        f"({reading.function.where(pair[0].line)}), and a later one {second}"
    )


def _wrapped(loops: Sequence[Loop], body: list[Item], own: list[ir.Variable]) -> list[Item]:
    for loop in reversed(loops):
        body, own = [replace(loop, body=body, own=own)], []
    return body


def _split_throughout(loop: Loop, outer: tuple[Loop, ...]) -> list[Loop]:
    """Inner loops are cut first, which gives more places to cut this one."""
    body = [
        piece
        for item in loop.body
        for piece in (_split_throughout(item, (*outer, loop)) if isinstance(item, Loop) else [item])
    ]
    return _split(replace(loop, body=body), outer)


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
    return Nest(hosts, grid, _wrapped(rest, body, own), [] if rest else own)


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
