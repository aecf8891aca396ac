"""The text of a nest: names, parameters, elements and statements."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from hetsched.kernel import ir
from hetsched.kernel.types import Pointer, Scalar
from hetsched.variants.loops.dependence import Reduction
from hetsched.variants.loops.function import element_of
from hetsched.variants.loops.reading import Reading, subscripts_of
from hetsched.variants.loops.schedule import Nest
from hetsched.variants.loops.tree import ONCE, Item, Loop
from hetsched.variants.plain_c import as_written, math_name, math_text
from hetsched.variants.printing import Printer, braced, declaration

Names = Mapping[ir.Variable | ir.Node, str]
"""Text to use in place of a variable, of all elements of an array, or of one expression."""
_BUILT_INS = (
    "min",
    "max",
    "fmin",
    "fmax",
    "barrier",
    "get_global_id",
    "get_local_id",
    "get_group_id",
    "get_global_size",
)


class Writer:
    """Generated names start with an underscore; a user's that does gets a letter before it."""

    def __init__(self, reading: Reading, stored: Sequence[ir.Variable]) -> None:
        self.reading, self.function = reading, reading.function
        self.stored = stored
        """Variables that pass between kernels, and so live in buffers."""
        self._names: dict[ir.Variable, str] = {}
        nodes = [node for statement in self.function.body for node in statement.walk()]
        called = {math_name(n) for n in nodes if isinstance(n, ir.Call)}
        self._taken = {*_BUILT_INS, *called}

    def name(self, variable: ir.Variable) -> str:
        if variable not in self._names:
            base = "u" * variable.name.startswith(("_", "convert_", "nest")) + variable.name
            base = "_once" if base == ONCE else base
            options = itertools.chain([base], (f"{base}{i}" for i in itertools.count(2)))
            self._names[variable] = next(name for name in options if name not in self._taken)
            self._taken.add(self._names[variable])
        return self._names[variable]

    def printer(self, names: Names) -> Printer:
        def swap(node: ir.Node) -> str | None:
            if node in names:
                return names[node]
            match node:
                case ir.Ref(variable=variable) if variable in names:
                    return names[variable]
                case ir.Ref(variable=variable) if variable in self.reading.inlined:
                    return f"(({variable.type})({printer.text(self.reading.inlined[variable])}))"
                case ir.Ref(variable=variable) if variable in self.stored:
                    return f"{self.name(variable)}[0]"
                case ir.Deref() if place := subscripts_of(node):
                    array, subscripts = place
                    if array in self.function.params or array in self.stored:
                        return names.get(array) or self._element(array, subscripts, printer)
                case ir.Call() if math_name(node):
                    return math_text(node, printer)
                case ir.Call() if node.function:
                    return f"_{node.name}({', '.join(printer.text(a, 1) for a in node.args)})"
                case ir.Loop() if node in self.reading.headers:
                    head = self.head(self.reading.headers[node], printer)
                    return "\n".join(braced(head, printer.lines(node.body)))
            return None

        printer = Printer(self.name, swap)
        return printer

    def _element(self, array: ir.Variable, subscripts: Sequence[ir.Expr], printer: Printer) -> str:
        index = printer.text(subscripts[0])
        for i, subscript in enumerate(subscripts[1:], 1):
            extents = self.function.extents.get(array)
            extent = extents and extents[i]
            size = printer.text(extent, 13) if extent else self.reading.shapes[array][i]
            index = f"(long)({index}) * {size} + {printer.text(subscript, 12)}"
        return f"{self.name(array)}[{index}]"

    def head(self, loop: Loop, printer: Printer) -> str:
        assert loop.node.condition and loop.node.step
        start = f"{loop.counter.type} {self.name(loop.counter)} = {printer.text(loop.start, 1)}"
        return f"for ({start}; {printer.text(loop.node.condition)}; {printer.text(loop.node.step)})"

    def declarations(self, variables: Iterable[ir.Variable]) -> list[str]:
        return [f"{declaration(variable.type, self.name(variable))};" for variable in variables]

    def lines(self, items: Sequence[Item], names: Names) -> list[str]:
        printer, lines = self.printer(names), []
        for item in items:
            if isinstance(item, Loop):
                own = self.declarations(v for v in item.own if v not in names)
                lines += braced(self.head(item, printer), own + self.lines(item.body, names))
            else:
                lines += printer.lines(item.node)
        return lines

    def at_round(self, loop: Loop, round: str, names: Names | None = None) -> str:
        """The counter's value."""
        start = self.printer(names or {}).text(loop.start, 11)
        moved = round if loop.step == 1 else f"({round}) * {loop.step}"
        return moved if start == "0" else f"{start} + {moved}"

    def set_counter(self, loop: Loop, round: str) -> str:
        name = self.name(loop.counter)
        return f"const {loop.counter.type} {name} = {self.at_round(loop, round)};"

    def in_box(self, nest: Nest, loop: Loop, offset: str) -> str:
        """Sets a grid loop's counter by its place in the box that holds the whole grid."""
        if nest.is_uniform(loop):
            return self.set_counter(loop, offset)
        low = f"_low{nest.dims.index(loop)}"
        return f"const {loop.counter.type} {self.name(loop.counter)} = {low} + {offset};"

    def inside(self, loops: Iterable[Loop], corners: Sequence[Names]) -> str:
        """The test that all these points lie within the bounds of loops that count upwards."""
        tests = []
        for loop, names in itertools.product(loops, corners):
            text, counter = self.printer(names).text, ir.Ref(loop.counter.type, loop.counter)
            assert loop.node.condition is not None
            tests += [f"{text(counter)} >= {text(loop.start, 11)}", text(loop.node.condition, 5)]
        return " && ".join(dict.fromkeys(tests)) or "true"

    def holding(self, nest: Nest) -> tuple[dict[ir.Variable | ir.Node, str], list[str], list[str]]:
        """For a work-item's registers: their names, their loads and their stores."""
        text = self.printer({}).text
        names: dict[ir.Variable | ir.Node, str] = {
            a.variable: f"_held_{self.name(a.variable)}" for a in nest.held
        }
        loads = [
            f"{a.node.type} {names[a.variable]}{f' = {text(a.node)}' * nest.must_load(a)};"
            for a in nest.held
        ]
        stores = [f"{text(a.node)} = {names[a.variable]};" for a in nest.held]
        return names, self.declarations(nest.own) + loads, stores

    def kernel(self, name: str, nest: Nest, more: Sequence[str], body: Sequence[str]) -> str:
        """It takes the function's arguments, `stored`, the host loops' rounds, and `more`."""
        params = []
        for variable in (*self.function.params, *self.stored):
            element, own = element_of(variable.type), self.name(variable)
            if isinstance(variable.type, Pointer) or variable in self.stored:
                const = "const " * nest.only_reads(variable)
                params.append(f"global {const}{element} *restrict {own}")
            else:
                params.append(f"{element} {own}")
        rounds = [f"_round{i}" for i in range(len(nest.hosts))]
        params += [*(f"long {round}" for round in rounds), *more]
        hosts = list(map(self.set_counter, nest.hosts, rounds))
        first = nest.grid[0] if nest.grid else nest.body[0]
        note = f"// {as_written(self.function.name)}, line {self.function.line_number(first.line)}"
        note += "".join(f"\n// {line.partition(': ')[2]}" for line in nest.note.splitlines())
        return "\n".join(
            [note, *braced(f"kernel void {name}({', '.join(params)})", [*hosts, *body]), ""]
        )

    def helpers(self) -> str:
        heads = {
            f: declaration(
                f.result,
                f"_{f.name}({', '.join(declaration(p.type, self.name(p)) for p in f.params)})",
            )
            for f in self.function.helpers
        }
        bodies = (
            line
            for f, head in heads.items()
            for line in braced(head, self.printer({}).lines(f.body))
        )
        return "\n".join([*(f"{head};" for head in heads.values()), *bodies, ""])


def identity(reduction: Reduction) -> str:
    type = reduction.access.node.type
    assert isinstance(type, Scalar)
    if reduction.op in "+*":
        return "0" if reduction.op == "+" else "1"
    if reduction.op in ("fmin", "fmax"):
        return "NAN"
    if type.kind == "f":
        return "INFINITY" if reduction.op == "min" else "-INFINITY"
    highest = (1 << 8 * type.size - (type.kind == "i")) - 1
    return (
        f"{highest}UL"
        if reduction.op == "min"
        else f"(-{highest}L - 1)"
        if type.kind == "i"
        else "0"
    )


def folded(reduction: Reduction, a: str, b: str) -> str:
    """The statement that folds `b` into `a`."""
    if reduction.op in "+*":
        return f"{a} {reduction.op}= {b};"
    if reduction.op in ("fmin", "fmax"):
        return f"{a} = {reduction.op}({a}, {b});"
    return f"{a} = {b} {'<' if reduction.op == 'min' else '>'} {a} ? {b} : {a};"
