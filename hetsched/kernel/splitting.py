"""Whether a launch of a kernel can be cut between work-groups, and the source for its pieces.

OpenCL lets groups run in any order. So it can, unless they talk to each other or to the outside.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hetsched.kernel import ir
from hetsched.kernel.lockstep import volatile_spaces
from hetsched.kernel.source import Source
from hetsched.kernel.types import Image, Pointer

_ATOMIC = re.compile(r"(__c11_|__opencl_|__)?atom(ic)?_\w+|__sync_\w+")
_FENCE = re.compile(r"(read_|write_)?mem_fence|atomic_work_item_fence")
_OUTSIDE = re.compile(r"printf|enqueue_\w+|\w*(read|write)_pipe\w*")
_OF_GROUPS = re.compile(r"local|group|barrier")
_LOCAL_FENCE = 1

_QUERIES = {
    "get_global_offset": "{origin}",
    "get_global_size": "{size}",
    "get_num_groups": "{size} / get_local_size({d})",
    "get_group_id": "get_group_id({d}) + (get_global_offset({d}) - {origin}) / get_local_size({d})",
    "get_global_linear_id": "",
}
"""Those that a global offset does not put right, with their answers in the dimension of the cut."""


def why_whole(module: ir.Module, kernel: ir.Function, merges: bool = True) -> str:
    """Why its launches cannot be split; empty if they can.

    An engine that never `merges` runs pieces that may touch the same bytes in one memory, or in
    turn. There they can also write images, and count with atomics whose results they ignore.
    """
    return next(_obstacles(module, kernel, merges), "")


def own_variable(module: ir.Module, kernel: ir.Function) -> str:
    """The name of a variable of the program's that it uses, of which each device has its own."""
    used = (node.variable for node in module.nodes(kernel) if isinstance(node, ir.Ref))
    return next((variable.name for variable in used if variable.space == "global"), "")


def is_pure(module: ir.Module, kernel: ir.Function) -> bool:
    """Whether its arguments are all that it reads and writes."""
    return not own_variable(module, kernel) and not any(
        isinstance(node, ir.Unknown)
        or (isinstance(node, ir.Call) and _OUTSIDE.fullmatch(node.name))
        for node in module.nodes(kernel)
    )


def _obstacles(module: ir.Module, kernel: ir.Function, merges: bool) -> Iterator[str]:
    for param in kernel.params:
        if isinstance(param.type, Image) and param.type.access != "read_only" and merges:
            yield f"it writes the image '{param.name}'"
    if name := own_variable(module, kernel):
        yield f"it uses '{name}', of which each device has its own"
    ignored = set() if merges else {s for n in module.nodes(kernel) for s in _statements(n)}
    for node in module.nodes(kernel):
        if isinstance(node, ir.Unknown):
            yield f"it has {node.what}, which hetsched cannot read"
        elif isinstance(node, ir.Call) and not node.function:
            if _FENCE.fullmatch(node.name):
                if not node.args or _flags(node.args[0]) != _LOCAL_FENCE:
                    yield f"it calls {node.name} on global memory, as groups that communicate do"
            elif _ATOMIC.fullmatch(node.name):
                spaces = {arg.type.space for arg in node.args[:1] if isinstance(arg.type, Pointer)}
                if spaces != {"local"} and node not in ignored:
                    yield f"it calls {node.name} on global memory"
            elif _OUTSIDE.fullmatch(node.name):
                yield f"it calls {node.name}"
    if volatile_spaces(module, kernel) & {"global", "generic"}:
        yield "it has volatile data outside local memory, as groups that communicate do"


def _statements(node: ir.Node) -> Sequence[ir.Node | None]:
    match node:
        case ir.Block():
            return node.body
        case ir.If():
            return node.then, node.otherwise
    return (node.body,) if isinstance(node, ir.Loop) else ()


def _flags(expr: ir.Expr) -> object:
    while isinstance(expr, ir.Cast):
        expr = expr.operand
    return expr.value if isinstance(expr, ir.Const) else None


def launch_queries(module: ir.Module, kernel: ir.Function) -> frozenset[str]:
    """The built-in functions that it calls, and that would answer differently in a piece."""
    calls = {
        node.name
        for node in module.nodes(kernel)
        if isinstance(node, ir.Call) and not node.function
    }
    return frozenset(calls & _QUERIES.keys())


def sees_groups(module: ir.Module, kernel: ir.Function) -> bool:
    """Whether its results can depend on its local size."""
    variables = list(kernel.params)
    for node in module.nodes(kernel):
        is_query = isinstance(node, ir.Call) and not node.function and _OF_GROUPS.search(node.name)
        if is_query or isinstance(node, ir.Unknown):
            return True
        variables += [node.variable] if isinstance(node, ir.Declare | ir.Ref) else []
    spaces = (space for v in variables for space in (v.space, getattr(v.type, "space", "")))
    return bool(kernel.required_size) or "local" in spaces


def piece_source(
    source: Source,
    queries: frozenset[str],
    sizes: tuple[int, ...],
    origins: tuple[int, ...],
    dimension: int,
) -> Source:
    """The program with those queries answering for a whole launch of these sizes and offsets."""
    functions, macros = [], []
    for name in sorted(queries):
        if template := _QUERIES[name]:
            # A group's index is right in every dimension, so kernels with other cuts share a build.
            cut = range(3) if name == "get_group_id" else [dimension]
            size, starts = f"{sizes[dimension]}UL", [f"{n}UL" for n in (*origins, 0, 0)]
            answers = [
                template.format(d=d, size=size, origin=starts[d]) if d in cut else f"{name}({d})"
                for d in range(3)
            ]
            # A sum, for the reason that `opencl/preludes.py` gives.
            terms = [f"(hetsched_d == {d}) * ({own})" for d, own in enumerate(answers)]
            terms += ["(hetsched_d > 2)"] * name.endswith(("size", "groups"))
            head, value = "uint hetsched_d", " + ".join(terms)
        else:
            head, value = "void", "0"
            for d in reversed(range(len(sizes))):
                value = f"({value}) * {sizes[d]}UL + get_global_id({d}) - {origins[d]}UL"
        functions.append(f"size_t hetsched_{name}({head}) {{ return {value}; }}")
        macros += [f"#undef {name}", f"#define {name} hetsched_{name}"]
    lines = (*functions, *macros)
    places = tuple(f"<pieces>:{number}" for number in range(1, len(lines) + 1))
    return replace(source, lines=lines + source.lines, origins=places + source.origins)
