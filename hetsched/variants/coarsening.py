"""Thread coarsening: each work-item does the work of several, and what they share only once."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hetsched.errors import UsageError
from hetsched.kernel import ir
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.loops import is_barrier
from hetsched.kernel.options import split_options
from hetsched.kernel.source import gather, text_of
from hetsched.kernel.types import Scalar, Vector
from hetsched.variants.cuda_files import CudaFile
from hetsched.variants.divergence import Divergence, comma_parts
from hetsched.variants.forms import MAX_FACTOR, SPREAD
from hetsched.variants.printing import Printer, braced, branches
from hetsched.variants.rewriting import (
    ID_QUERIES,
    SIZE_QUERIES,
    Rewrite,
    dimension,
    without_tail_returns,
)

_ARGUMENTS = r"\s*\((?:[^()]|\([^()]*\))*\)"


def coarsen(
    source: str | os.PathLike[str],
    kernel: str | None,
    factor: int,
    dim: int = 0,
    stride: int = 1,
    options: str | Sequence[str] = "",
    *,
    device_only: bool = False,
) -> str:
    """Return the program with `kernel` doing `factor` work-items' work in each.

    Launch it with the global size, and the local size if you give one, divided by `factor` in
    dimension `dim`. The merged work-items lie `stride` apart, and `stride` must divide those new
    sizes; 0 puts them as far apart as they can be. Raises `VariantError` if it cannot be done.

    A CUDA or HIP file comes back whole, and its launches of the kernel divide their blocks. With
    `device_only` you get the device code alone, with its macros expanded, as NVRTC needs it.
    """
    for name, value, low, high in (
        ("factor", factor, 1, MAX_FACTOR),
        ("dim", dim, 0, 2),
        ("stride", stride, 0, 2**20),
    ):
        if not isinstance(value, int) or not low <= value <= high:
            raise UsageError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    program = read_valid_program(source, options, kernel)
    coarsener = _Coarsener(rewrite := Rewrite(program, kernel, "coarsened"), factor, dim, stride)
    text = coarsener.text()
    if device_only or not program.source.cuda:
        return text
    written, name, folder = text_of(source)
    new = coarsener.scaled_requirement(rewrite.new_text)
    whole = CudaFile(rewrite, written, name).with_kernel(new, factor, dim, stride)
    gathered = gather(whole, name, split_options(options or ""), Path.cwd(), folder, [folder])
    rewrite.check_result(replace(gathered, cuda=True, instances=program.source.instances))
    return whole


def coarsened(program: ProgramInfo, kernel: str | None, factor: int, dim: int, stride: int) -> str:
    return _Coarsener(Rewrite(program, kernel, "coarsened"), factor, dim, stride).text()


class _Coarsener:
    def __init__(self, rewrite: Rewrite, factor: int, dim: int, stride: int) -> None:
        self._rewrite, self._factor, self._dim, self._stride = rewrite, factor, dim, stride
        kernel, self._plain = rewrite.kernel, rewrite.printer()
        for node in kernel.body.walk():
            if isinstance(node, ir.Label):
                rewrite.refuse(kernel.line, "it uses goto")
        for node in (node for helper in rewrite.functions[1:] for node in helper.body.walk()):
            if isinstance(node, ir.Call) and is_barrier(node):
                rewrite.refuse(node.line, "a helper function holds a barrier")
        # These must stay at the outermost scope.
        self._shared = [
            n
            for n in kernel.body.body
            if isinstance(n, ir.Declare) and n.variable.space != "private"
        ]
        self._body = without_tail_returns(
            [node for node in kernel.body.body if node not in self._shared]
        )
        self._head = rewrite.head(kernel)
        self._facts = Divergence(rewrite.module, kernel, self._body, [dim], rewrite.is_volatile)
        self._by_group = rewrite.program.kernels[kernel.name].sees_groups
        self._names: dict[tuple[ir.Variable, int], str] = {}
        self._hoisted: dict[ir.Node, str] = {}
        self._ends: dict[int, str] = {}
        self._copy_parameter = rewrite.fresh("copy")
        self._helpers = {
            helper: rewrite.fresh(re.sub(r"\W+", "_", f"{helper.name}_coarse"))
            for helper in rewrite.functions[1:]
            if self._facts.asks_for_ids(helper, ID_QUERIES + SIZE_QUERIES)
        }

    def text(self) -> str:
        kernel, copies = self._rewrite.kernel, range(self._factor)
        lines = self._plain.lines(ir.Block(tuple(self._shared)))
        for param in (p for p in kernel.params if p in self._facts.variables):
            lines += [
                f"{self._plain.declaration(param.type, self._name(param, k))} = {param.name};"
                for k in copies
            ]
        body, split = self._body.body, self._facts.together
        lines += self._jam(ir.Block(body[:split]))
        if body[split:]:
            lines += self._separately(ir.Block(body[split:]))
        note = f"Coarsened by {self._factor} in dimension {self._dim}."
        return self.scaled_requirement(
            self._rewrite.replaced(self._head, lines, self._helper_copies(), note)
        )

    def _separately(self, rest: ir.Block) -> list[str]:
        """From a return that only some reach, each copy runs to the end on its own."""
        self._forbid_barriers(rest)
        lines = []
        for k in range(self._factor):
            self._ends[k] = self._rewrite.fresh(f"done_{k}")
            lines += [*braced("", self._printer(k).lines(rest)), f"{self._ends[k]}:;"]
        return lines

    def scaled_requirement(self, text: str) -> str:
        kernel = self._rewrite.kernel
        before, mark, after = text.partition("// Coarsened by ")
        head, brace, body = after.partition("{\n")
        if kernel.bounds:
            bounds = (-(-kernel.bounds[0] // self._factor), *kernel.bounds[1:])
            scaled = f"__launch_bounds__({', '.join(map(str, bounds))})"
            return (
                before
                + mark
                + re.sub(f"__launch_bounds__{_ARGUMENTS}", scaled, head)
                + brace
                + body
            )
        if "reqd_work_group_size" not in head:
            return text
        sizes = list(kernel.required_size)
        if not sizes or sizes[self._dim] % (self._factor * (self._stride or 1)):
            self._rewrite.refuse(
                kernel.line, "the factor and stride do not divide its required group size"
            )
        sizes[self._dim] //= self._factor
        pattern = f"reqd_work_group_size{_ARGUMENTS}"
        return (
            before
            + mark
            + re.sub(pattern, f"reqd_work_group_size{tuple(sizes)}", head)
            + brace
            + body
        )

    # One copy

    def _name(self, variable: ir.Variable, k: int) -> str:
        if variable not in self._facts.variables:
            return variable.name
        if (variable, k) not in self._names:
            same = (
                name
                for (other, at), name in self._names.items()
                if (other.name, at) == (variable.name, k)
            )
            self._names[variable, k] = next(same, None) or self._rewrite.fresh(
                f"{variable.name}_{k}"
            )
        return self._names[variable, k]

    def _printer(self, k: int | str) -> Printer:
        """`k` is a copy's number, or in a helper the parameter that holds it."""

        def swap(node: ir.Node) -> str | None:
            if isinstance(node, ir.Return) and k in self._ends:
                return f"goto {self._ends[int(k)]};"
            if not isinstance(node, ir.Call):
                return self._hoisted.get(node)
            if helper := self._helpers.get(self._rewrite.module.functions.get(node.function)):  # type: ignore[arg-type]
                return (
                    self._hoisted.get(node)
                    or f"{helper}({', '.join([*(printer.text(a, 1) for a in node.args), str(k)])})"
                )
            if node.name in ID_QUERIES + SIZE_QUERIES and dimension(node) == self._dim:
                return self._query(node.name, k)
            return self._hoisted.get(node)

        printer = self._rewrite.printer(
            (lambda v: self._name(v, k)) if isinstance(k, int) else (lambda v: v.name), swap
        )
        return printer

    def _query(self, name: str, k: int | str) -> str:
        d, factor, stride = self._dim, self._factor, self._stride
        new, offset = self._plain.query(name, d), f"get_global_offset({d})"
        if name in SIZE_QUERIES:
            return f"({new} * {factor})"
        if stride == SPREAD and name == "get_global_id" and self._by_group:
            return f"({new} + (get_group_id({d}) * {factor - 1} + {k}) * get_local_size({d}))"
        if stride == SPREAD:
            size = self._plain.query(name.replace("_id", "_size"), d)
            return f"({new} + {k} * {size})" if k else new
        start = f"({new} - {offset})" if name == "get_global_id" else new
        step = k * stride if isinstance(k, int) else f"{k} * {stride}"
        if stride == 1:  # Intel's runtime miscompiles an id added to itself, next to a barrier
            first = f"{start} * {factor}" + f" + {offset}" * (start != new)
        else:
            first = f"{new} + {start} / {stride} * {stride * (factor - 1)}"
        return f"({first}{f' + {step}' if step else ''})"

    def _helper_copies(self) -> list[str]:
        """Helpers that ask for an id get a twin that is told which copy is calling."""
        heads = {}
        for helper, name in self._helpers.items():
            self._rewrite.head(helper)
            params = [
                *(self._plain.declaration(p.type, p.name) for p in helper.params),
                self._plain.declaration(Scalar("uint", "u", 4), self._copy_parameter),
            ]
            heads[helper] = self._plain.helper_head(helper.result, f"{name}({', '.join(params)})")
        lines = [f"{head};" for head in heads.values()] * (len(heads) > 1)
        for helper, head in heads.items():
            lines += [*braced(head, self._printer(self._copy_parameter).lines(helper.body)), ""]
        return lines

    # All copies together

    def _jam(self, node: ir.Node | None) -> list[str]:
        once = self._printer(0)
        match node:
            case None:
                return []
            case ir.Block():
                nested = (
                    braced("", self._jam(p)) if isinstance(p, ir.Block) else self._jam(p)
                    for p in node.body
                )
                return [line for lines in nested for line in lines]
            case ir.If() if node not in self._facts.regions:
                return branches(
                    once.text(node.condition), self._jam(node.then), self._jam(node.otherwise)
                )
            case ir.If() if any(
                isinstance(part, ir.Loop) and part not in self._facts.regions
                for part in node.walk()
            ):
                return self._versioned(node)
            case ir.Loop() if node not in self._facts.regions:
                steps = [text for part in comma_parts(node.step) for text in self._each(part)]
                test = once.text(node.condition) if node.condition else ""
                return once.loop(
                    node, self._start(node), test, ", ".join(steps), self._jam(node.body)
                )
            case ir.If() | ir.Loop() | ir.Switch():
                self._forbid_barriers(node)
                return [line for k in range(self._factor) for line in self._printer(k).lines(node)]
        if is_barrier(node) or not self._facts.differs(node):
            return once.lines(node)
        lines = self._hoist(node)
        lines += [line for k in range(self._factor) for line in self._printer(k).lines(node)]
        self._hoisted.clear()
        return lines

    def _start(self, loop: ir.Loop) -> list[str]:
        parts = loop.start.body if isinstance(loop.start, ir.Block) else ()
        return self._jam(
            ir.Block(
                tuple(
                    p
                    for part in parts
                    for p in (comma_parts(part) if isinstance(part, ir.Expr) else [part])
                )
            )
        )

    def _each(self, expr: ir.Expr) -> list[str]:
        return [
            self._printer(k).text(expr, 1)
            for k in range(self._factor if self._facts.differs(expr) else 1)
        ]

    def _versioned(self, node: ir.If) -> list[str]:
        """Where all copies go the same way, as inside a bounds check, they stay together."""
        self._forbid_barriers(node)
        tests = [self._rewrite.fresh(f"taken_{k}") for k in range(self._factor)]
        lines = [
            f"const bool {name} = {text};"
            for name, text in zip(tests, self._each(node.condition), strict=True)
        ]
        apart = [
            line
            for k, test in enumerate(tests)
            for line in branches(
                test, self._printer(k).lines(node.then), self._printer(k).lines(node.otherwise)
            )
        ]
        for arm, test in (
            (node.otherwise, f"!({' || '.join(tests)})"),
            (node.then, " && ".join(tests)),
        ):
            if arm is not None and any(isinstance(part, ir.Loop) for part in arm.walk()):
                apart = branches(test, self._jam(arm), apart)
        return lines + apart

    def _hoist(self, statement: ir.Node) -> list[str]:
        """Loads and calls that all copies make alike. Float sums stay whole, to round as before."""
        lines, stack = [], [statement]
        if any(
            isinstance(n, ir.Assign) or getattr(n, "op", "") == ","
            for part in statement.children()
            for n in part.walk()
        ):
            return []
        while stack:
            node = stack.pop()
            children = list(node.children())
            if isinstance(node, ir.Deref | ir.Call) and self._is_shared(node):
                text, name = self._printer(0).text(node, 1), self._rewrite.fresh("shared")
                lines.append(f"{self._plain.declaration(node.type, name, const=True)} = {text};")
                self._hoisted[node] = name
                continue
            if isinstance(node, ir.Select) or getattr(node, "op", "") in ("&&", "||"):
                children = children[:1]
            elif isinstance(node, ir.Assign | ir.AddressOf):
                place, *children = children
                while isinstance(place, ir.Member | ir.Swizzle):
                    place = place.base
                children += place.children()
            stack += reversed(children)
        return lines

    def _is_shared(self, node: ir.Deref | ir.Call) -> bool:
        query = isinstance(node, ir.Call) and node.name.startswith("get_")
        return (
            isinstance(node.type, Scalar | Vector) and not query and not self._facts.differs(node)
        )

    def _forbid_barriers(self, region: ir.Node) -> None:
        for node in region.walk():
            if isinstance(node, ir.Call) and is_barrier(node):
                self._rewrite.refuse(
                    node.line, "this barrier is in code that only some work-items may reach"
                )
            if isinstance(node, ir.Declare) and node.variable.space == "local":
                self._rewrite.refuse(
                    self._rewrite.kernel.line,
                    f"the shared '{node.variable.name}' is declared where only some work-items go",
                )
