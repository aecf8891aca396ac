"""A CUDA kernel's IR printed as OpenCL C, so that what was read can be run."""

import re
from dataclasses import replace

from hetsched.kernel import ir
from hetsched.kernel.types import ArrayOf, Pointer, Struct
from hetsched.variants.printing import POSTFIX, Printer, braced, declaration

DYNAMIC_BYTES = 16384
_RESERVED = "kernel|global|local|constant|private|half|step|length|distance|min|max|dot|sign"


def _plain(name):
    return re.sub(r"\W+", "_", name)


def _portable(type):
    if isinstance(type, Struct):
        return replace(
            type, spelled=f"{'union' if type.union else 'struct'} s_{_plain(type.spelled)}"
        )
    if isinstance(type, Pointer):
        return replace(type, target=_portable(type.target))
    if isinstance(type, ArrayOf):
        return ArrayOf(_portable(type.element), type.count or DYNAMIC_BYTES // type.element.size)
    return type


def _structs(type, found):
    if isinstance(type, Pointer | ArrayOf):
        _structs(type.target if isinstance(type, Pointer) else type.element, found)
    elif isinstance(type, Struct):
        for field in type.fields:
            _structs(field.type, found)
        fields = [f"{declaration(_portable(f.type), f.name)};" for f in type.fields]
        found[_portable(type).spelled] = fields or ["char nothing;"]


def _is_shared(node):
    return isinstance(node, ir.Declare) and node.variable.space == "local"


class _Printer(Printer):
    def __init__(self, functions):
        super().__init__(lambda v: re.sub(f"^({_RESERVED})$", r"\1_", v.name))
        self.functions = functions

    @staticmethod
    def declaration(type, name="", const=False):
        return declaration(_portable(type), name, const)

    def lines(self, node):
        """OpenCL wants local arrays at the top, where `as_opencl` puts them."""
        return [] if _is_shared(node) else super().lines(node)

    def declare(self, node):
        variable = replace(node.variable, type=_portable(node.variable.type))
        return super().declare(replace(node, variable=variable))

    def _expression(self, expr):
        if isinstance(expr, ir.Call) and expr.function:
            expr = replace(expr, name=self.functions[expr.function])
        elif isinstance(expr, ir.Call) and expr.name.startswith("get_"):
            return f"((uint){self._call(expr)})", POSTFIX
        elif isinstance(expr, ir.Call) and expr.name != "barrier":
            # C++ converts arguments that OpenCL's overloads would find ambiguous.
            args = (replace(a, written=True) if isinstance(a, ir.Cast) else a for a in expr.args)
            expr = replace(expr, args=tuple(args))
        return super()._expression(expr)


def as_opencl(module, kernel):
    """The kernel is named `entry`. Variables at file scope become constants."""
    functions = module.reachable(kernel)
    names = {key: f"f{i}" for i, key in enumerate(module.functions)}
    by_function = {module.functions[key]: name for key, name in names.items()} | {kernel: "entry"}
    printer, structs, heads, bodies = _Printer(names), {}, [], []
    for function in functions:
        variables = [n.variable for n in function.body.walk() if isinstance(n, ir.Declare)]
        for type in (function.result, *(v.type for v in (*function.params, *variables))):
            _structs(type, structs)
        params = ", ".join(printer.declaration(p.type, printer.name(p)) for p in function.params)
        head = printer.declaration(function.result, f"{by_function[function]}({params})")
        heads.append("kernel " * (function is kernel) + head)
        shared = [f"{printer.declare(n)};" for n in function.body.walk() if _is_shared(n)]
        bodies += braced(heads[-1], shared + printer.lines(function.body))
    used = {n.variable for f in functions for n in f.body.walk() if isinstance(n, ir.Ref)}
    constants = []
    for declared in (d for d in module.constants if d.variable in used):
        _structs(declared.variable.type, structs)
        text = printer.declare(
            replace(declared, variable=replace(declared.variable, space="constant"))
        )
        constants.append(text + (";" if declared.value else " = {0};"))
    types = [line for name, fields in structs.items() for line in [*braced(name, fields), ";"]]
    return "\n".join([*types, *constants, *(f"{head};" for head in heads[1:]), *bodies])
