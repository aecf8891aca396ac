"""Staging in local memory what the work-items of a group all read in a loop.

A read that is the same along one dimension of the group is fetched a tile of rounds at a
time, by the work-items along that dimension, into a padded tile. A stencil's input is fetched
with its halo. Behind a bounds check, only a group that passes it as a whole is staged.
"""

from hetsched.kernel import ir
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.loops import LoopReader, changes, is_barrier, uncast, unconditional
from hetsched.kernel.types import Pointer, Scalar, Type, Vector
from hetsched.variants.divergence import Divergence
from hetsched.variants.halos import Halos
from hetsched.variants.printing import Printer, braced, branches, declaration
from hetsched.variants.rewriting import Rewrite, without_tail_returns

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


def staged(program: ProgramInfo, kernel: str, local_size: tuple[int, ...], tile: int) -> str:
    """The program with `kernel` staged, `tile` rounds at a time, for exactly this local size."""
    return _Stager(Rewrite(program, kernel, "staged"), local_size, tile).text()


class _Stager:
    def __init__(self, rewrite: Rewrite, local_size: tuple[int, ...], tile: int) -> None:
        self._rewrite, self._local, self._tile = rewrite, local_size, tile
        kernel = rewrite.kernel
        self._head = rewrite.head(kernel)
        self._loops = LoopReader(rewrite.module)
        self._body = body = without_tail_returns(kernel.body.body)
        dims = [d for d, size in enumerate(local_size) if size > 1]
        volatile = rewrite.is_volatile
        self._group = Divergence(rewrite.module, kernel, body, dims, volatile)
        self._along = {d: Divergence(rewrite.module, kernel, body, [d], volatile) for d in dims}
        inputs = {p.name for p in rewrite.program.kernels[kernel.name].params if not p.written}
        self._inputs = {p for p in kernel.params if p.name in inputs} - set(changes(kernel.body))
        self._halos = (
            Halos(kernel, self._loops, self._inputs, local_size) if len(local_size) < 3 else None
        )
        self._tiles: list[str] = []

    def text(self) -> str:
        kernel = self._rewrite.kernel
        if self._group.returns or any(isinstance(node, ir.Label) for node in kernel.body.walk()):
            self._rewrite.refuse(kernel.line, "some work-items may leave before the barriers")
        if (lines := self._block(self._body)) is None:
            self._rewrite.refuse(kernel.line, "it reads nothing that its group could share")
        note = f"Staged in local memory: launch it with the local size {self._local}."
        return self._rewrite.replaced(self._head, self._tiles + lines, note=note)

    def _block(self, block: ir.Node | None) -> list[str] | None:
        """Code that the whole group runs together. None if nothing in it is staged."""
        if not isinstance(block, ir.Block):
            return None
        tiles, fills, texts = (
            self._halos.staged(block, self._rewrite.fresh) if self._halos else ([], [], {})
        )
        self._tiles += tiles
        for node in block.body:
            if not texts.keys() & set(node.walk()) and (lines := self._statement(node)):
                texts[node] = "\n".join(lines)
        ready = [_BARRIER, *fills, _BARRIER] if fills else []
        return ready + Printer(swap=texts.get).lines(block) if texts else None

    def _statement(self, node: ir.Node) -> list[str] | None:
        plain = Printer()
        if isinstance(node, ir.Block):
            return braced("", lines) if (lines := self._block(node)) else None
        if isinstance(node, ir.If):
            return self._branch(node)
        if not isinstance(node, ir.Loop) or node in self._group.regions:
            return None
        if reads := self._shared_reads(node):
            return self._tiled(node, reads)
        if any(isinstance(n, ir.Jump) for n in node.walk()) or not (body := self._block(node.body)):
            return None
        test, step = (plain.text(part) if part else "" for part in (node.condition, node.step))
        return plain.loop(node, plain.lines(node.start), test, step, body)

    def _branch(self, node: ir.If) -> list[str] | None:
        plain, fresh = Printer(), self._rewrite.fresh
        arms, staged = (
            (node.then, node.otherwise),
            [self._block(node.then), self._block(node.otherwise)],
        )
        if not any(staged):
            return None
        written = [plain.lines(arm) for arm in arms]
        if node not in self._group.regions:
            return branches(
                plain.text(node.condition), staged[0] or written[0], staged[1] or written[1]
            )
        taken, votes, mixed = fresh("taken"), fresh("votes"), fresh("mixed")
        self._tiles.append(f"local int {votes}[2];")
        first = " && ".join(f"get_local_id({d}) == 0" for d in range(len(self._local)))
        # PoCL 3.1 takes the first work-item's way for all where a branch can lead to different
        # barriers. So each arm that holds one ends at another, and the rest comes after.
        whole = {f"!{mixed}[{side}]": lines for side, lines in enumerate(staged) if lines}
        together = [
            line for test, lines in whole.items() for line in (*branches(test, lines, []), _BARRIER)
        ]
        apart = branches(f"!({' || '.join(whole)})", branches(taken, *written), [])
        return braced(
            "",
            [
                f"const bool {taken} = {plain.text(node.condition, 1)};",
                f"if ({first}) {votes}[0] = {votes}[1] = 0;",
                _BARRIER,
                f"{votes}[{taken}] = 1;",
                _BARRIER,
                f"const int {mixed}[2] = {{{votes}[0], {votes}[1]}};",
                _BARRIER,
                *together,
                *apart,
                _BARRIER,
            ],
        )

    def _shared_reads(self, loop: ir.Loop) -> dict[ir.Deref, int]:
        """Each with a dimension along which it is the same."""
        facts = self._loops(loop)
        count, start = facts.counter, loop.start.body if isinstance(loop.start, ir.Block) else ()
        if (
            count is None
            or facts.exits
            or count.op != "<"
            or len(facts.inductions) != 1
            or len(start) != 1
        ):
            return {}
        sign, step = facts.inductions[count.variable]
        plain = (
            isinstance(loop.step, ir.Assign)
            and (sign, getattr(uncast(step), "value", 0)) == (1, 1)
            and getattr(start[0], "variable", None) is count.variable
            and getattr(count.variable.type, "kind", "") in ("i", "u")
            and isinstance(uncast(count.value), ir.Ref)
            and _keeps_order(count.variable.type, count.value)
            and getattr(start[0], "value", None) is not None
            and getattr(loop.condition, "op", "") != "&&"
            and not any(isinstance(n, ir.Jump) or is_barrier(n) for n in loop.body.walk())
        )
        reads = {}
        addressed = {n.place for n in loop.body.walk() if isinstance(n, ir.AddressOf)}
        for node in unconditional(loop.body) if plain else ():
            if (
                isinstance(node, ir.Deref)
                and node not in addressed
                and self._is_affine(node, count.variable, facts.assigned)
            ):
                same = [d for d, along in self._along.items() if not along.differs(node)]
                if same:
                    reads[node] = max(same, key=lambda d: self._local[d])
        return reads

    def _is_affine(
        self, read: ir.Deref, counter: ir.Variable, assigned: frozenset[ir.Variable]
    ) -> bool:
        """An element of an input, at an index of the counter and of what the loop leaves alone."""
        parts = list(read.pointer.walk())
        named = {node.variable for node in parts if isinstance(node, ir.Ref)}
        return (
            isinstance(read.type, Scalar | Vector)
            and named & assigned == {counter}
            and {v for v in named if isinstance(v.type, Pointer)} <= self._inputs
            and getattr(read.pointer.type, "space", "") == "global"
            and not any(
                isinstance(n, ir.Deref | ir.Assign)
                or (isinstance(n, ir.Call) and not n.name.startswith("get_"))
                for n in parts
            )
        )

    def _tiled(self, loop: ir.Loop, reads: dict[ir.Deref, int]) -> list[str]:
        count, fresh, plain = self._loops(loop).counter, self._rewrite.fresh, Printer()
        assert count is not None and isinstance(loop.start, ir.Block)
        start = loop.start.body[0]
        assert isinstance(start, ir.Declare)
        assert start.value is not None
        k, base, left, many, at = count.variable.name, *map(fresh, ("first", "left", "many", "at"))
        kind, compared = declaration(count.variable.type), declaration(count.value.type)
        counted = f"const {kind} {k} = {base} + {at};"
        cells: dict[ir.Node, str] = {}
        filled: dict[str, str] = {}
        fills = []
        for read, d in reads.items():
            if (text := plain.text(read)) not in filled:
                name = fresh("tile")
                axes = [
                    (f"get_local_id({e})", self._local[e]) for e in reversed(self._along) if e != d
                ]
                # Neighbours in dimension 0 touch neighbouring cells, in the filling or the reading.
                axes.insert(0 if d and 0 in self._along else len(axes), (at, self._tile))
                sizes = [size + (0 < i == len(axes) - 1) for i, (_, size) in enumerate(axes)]
                self._tiles.append(f"local {read.type} {name}{''.join(f'[{n}]' for n in sizes)};")
                filled[text] = name + "".join(f"[{index}]" for index, _ in axes)
                head = (
                    f"for (int {at} = get_local_id({d}); {at} < {many}; {at} += {self._local[d]})"
                )
                fills += braced(head, [counted, f"{filled[text]} = {text};"])
            cells[read] = filled[text]
        body = Printer(swap=cells.get).lines(loop.body)
        inner = braced(f"for (int {at} = 0; {at} < {many}; {at}++)", [counted, *braced("", body)])
        # Rounds are counted without a sign, since the counter's own type may not hold their number.
        tile, rounds = self._tile, "uint" if count.value.type.size == 4 else "ulong"
        bound = f"({compared})({plain.text(count.bound)})"
        one_tile = [
            f"const int {many} = min({left}, ({rounds}){tile});",
            *(*fills, _BARRIER, *inner, _BARRIER),
            f"{left} -= {many};",
            f"{base} += {many};",
        ]
        return braced(
            "",
            [
                f"{kind} {base} = {plain.text(start.value, 1)};",
                f"{rounds} {left} = {base} < {bound} ? ({rounds}){bound} - ({rounds}){base} : 0;",
                *braced(f"while ({left})", one_tile),
            ],
        )


def _keeps_order(counter: Type, compared: ir.Expr) -> bool:
    """Whether a loop's test sees its counter grow by one each round, up to the bound."""
    casts = [node for node in compared.walk() if isinstance(node, ir.Cast)]
    kinds = getattr(counter, "kind", ""), getattr(compared.type, "kind", "")
    is_plain = kinds[1] in ("i", "u") and not any(cast.written for cast in casts)
    return is_plain and not (counter.size < 4 and kinds == ("i", "u"))
