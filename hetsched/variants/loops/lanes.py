"""A statement as vector code, for neighbouring rounds of one loop."""

from collections.abc import Sequence

from hetsched.kernel import ir
from hetsched.kernel.types import INT
from hetsched.variants.loops.reading import subscripts_of
from hetsched.variants.loops.tree import Access, Loop
from hetsched.variants.loops.writing import Names, Writer
from hetsched.variants.plans import vector_at
from hetsched.variants.printing import braced
from hetsched.variants.vectors import NotVector, Vectors, lane, may_trap


class Lanes:
    """Statements for `width` neighbouring rounds of one loop, the first of which `names` gives."""

    def __init__(
        self,
        writer: Writer,
        accesses: Sequence[Access],
        loop: Loop,
        width: int,
        names: Names,
        wide: Names,
    ) -> None:
        self._writer, self._loop, self._width = writer, loop, width
        self._names, self._wide = names, wide
        self._accesses: dict[ir.Node, Access] = {access.node: access for access in accesses}
        self.vectors = Vectors(width, self._leaf, writer.printer(names).text)

    def statement(self, node: ir.Node | None, masks: Sequence[str] = ()) -> list[str]:
        """Under an `if`, every lane computes, and those outside `masks` keep their old value."""
        if node is None or isinstance(node, ir.Block):
            return [
                line for part in (node.body if node else ()) for line in self.statement(part, masks)
            ]
        if isinstance(node, ir.If):
            if any(arm is not None and may_trap(arm) for arm in (node.then, node.otherwise)):
                raise NotVector
            name = f"_taken{len(masks)}"
            test = f"const int{self._width} {name} = {self.vectors.mask(node.condition, INT)};"
            then, otherwise = [*masks, name], [*masks, f"~{name}"]
            return braced(
                "",
                [
                    test,
                    *self.statement(node.then, then),
                    *self.statement(node.otherwise, otherwise),
                ],
            )
        if not isinstance(node, ir.Assign) or node.op not in ("", "+", "-", "*", "/"):
            raise NotVector
        target, value, vectors = node.target, self.vectors.text(node.value), self.vectors
        if node.op:
            # The wider of the two, and a floating-point type before any integer.
            kind = max(target, node.value, key=lambda e: (_is_float(e), e.type.size)).type
            if node.op == "/" and not _is_float(node.value):
                raise NotVector
            old = vectors.converted(vectors.text(target), target.type, kind)
            new = vectors.converted(value, node.value.type, kind)
            value = vectors.converted(f"{old} {node.op} {new}", kind, target.type)
        if masks:
            whole = "int" if target.type.size == 4 else "long"
            mask = f"convert_{whole}{self._width}({' & '.join(masks)})"
            value = f"({mask} ? {value} : {vectors.text(target)})"
        if not self._register(target) and (
            target not in self._accesses or not self._accesses[target].stride(self._loop)
        ):
            raise NotVector
        if self._register(target) or self._accesses[target].stride(self._loop) == 1:
            return [f"{self._leaf(target)} = {value};"]
        stores = [f"{self._one(target, i)} = {lane('_new', i)};" for i in range(self._width)]
        return braced("", [f"const {vectors.type(target.type)} _new = {value};", *stores])

    def _register(self, node: ir.Expr) -> str | None:
        place = subscripts_of(node) if isinstance(node, ir.Deref) else None
        return self._wide.get(node) or self._wide.get(
            place[0] if place else getattr(node, "variable", node)
        )

    def _one(self, node: ir.Expr, i: int) -> str:
        counter = self._loop.counter
        moved = f"({self._names.get(counter) or self._writer.name(counter)} + {i})"
        return self._writer.printer({**self._names, counter: moved} if i else self._names).text(
            node
        )

    def _leaf(self, node: ir.Expr) -> str | None:
        if register := self._register(node):
            return register
        access = self._accesses.get(node)
        if access is None and self._one(node, 0) == self._one(node, 1):
            return None
        if access is not None and access.guards:
            raise NotVector  # both sides of a choice are computed, so neither may leave its array
        stride = access.stride(self._loop) if access else None
        if stride == 0:
            return None
        kind = self.vectors.type(node.type)
        if stride == 1:
            return vector_at(str(node.type), self._width, f"&{self._one(node, 0)}")
        return f"({kind})({', '.join(self._one(node, i) for i in range(self._width))})"


def _is_float(expr: ir.Expr) -> bool:
    return getattr(expr.type, "kind", "") == "f"
