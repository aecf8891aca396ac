"""Giving CUDA's pointers the address spaces that OpenCL's are declared with.

A kernel's pointers are global, and any other is what is assigned to it. A function is copied for
each combination of spaces that it is called with. What cannot be followed is generic.
"""

from dataclasses import replace
from typing import Any

from hetsched.kernel import ir
from hetsched.kernel.types import Pointer, Space


def with_spaces(module: ir.Module) -> ir.Module:
    functions: dict[str, ir.Function] = {}
    for key, function in module.functions.items():
        if function.is_kernel:
            _copy(module, functions, key, ["global"] * len(function.params))
    return replace(module, functions=functions)


def _copy(
    module: ir.Module, done: dict[str, ir.Function], key: str, given: list[Space | None]
) -> str:
    original = module.functions[key]
    spaces = {
        param: space or "generic"
        for param, space in zip(original.params, given, strict=False)
        if isinstance(param.type, Pointer)
    }
    if (name := " ".join([key, *spaces.values()])) not in done:
        done[name] = original  # which stands in for a recursive call
        done[name] = _Function(module, done, original, spaces).rebuilt()
    return name


class _Function:
    def __init__(
        self,
        module: ir.Module,
        done: dict[str, ir.Function],
        function: ir.Function,
        spaces: dict[ir.Variable, Space],
    ) -> None:
        self._module, self._done, self._function, self._spaces = module, done, function, spaces
        settings = [
            (node.variable if isinstance(node, ir.Declare) else node.target.variable, node.value)  # type: ignore[attr-defined]
            for node in function.body.walk()
            if (isinstance(node, ir.Declare) and node.value is not None)
            or (isinstance(node, ir.Assign) and isinstance(node.target, ir.Ref) and not node.op)
        ]
        before = None
        while spaces != before:
            before = dict(spaces)
            for variable, value in settings:
                if isinstance(variable.type, Pointer) and (space := self._space(value)):
                    spaces[variable] = space if spaces.get(variable, space) == space else "generic"
        self._variables = {
            variable: replace(variable, type=replace(variable.type, space=space))
            for variable, space in spaces.items()
            if isinstance(variable.type, Pointer) and variable.space == "private"
        }

    def rebuilt(self) -> ir.Function:
        params = tuple(self._variables.get(param, param) for param in self._function.params)
        return replace(self._function, params=params, body=self._node(self._function.body))

    def _space(self, pointer: Any) -> Space | None:
        """None if nothing is known yet, or for a null pointer."""
        match pointer:
            case ir.Ref(variable=variable):
                return self._spaces.get(variable) if variable.space == "private" else "generic"
            case ir.AddressOf(place=place):
                while isinstance(place, ir.Member | ir.Swizzle):
                    place = place.base
                if isinstance(place, ir.Deref):
                    return self._space(place.pointer)
                return place.variable.space if isinstance(place, ir.Ref) else "private"
            case ir.Binary(op="+" | "-"):
                return self._space(pointer.left)
            case ir.Assign():
                return self._space(pointer.target)
            case ir.Const() | ir.Cast(operand=ir.Const()):
                return None
            case ir.Cast(operand=ir.Expr(type=Pointer())):
                return self._space(pointer.operand)
            case ir.Select():
                one, other = self._space(pointer.if_true), self._space(pointer.if_false)
                return "generic" if one and other and one != other else one or other
        return "generic"

    def _node(self, node: Any) -> Any:
        fields: dict[str, Any] = {}
        if isinstance(node, ir.Ref | ir.Declare):
            fields["variable"] = self._variables.get(node.variable, node.variable)
        if isinstance(node, ir.Expr) and isinstance(node.type, Pointer):
            fields["type"] = replace(node.type, space=self._space(node) or "generic")
        if isinstance(node, ir.Call) and node.function:
            given = [self._space(arg) for arg in node.args]
            fields["function"] = _copy(self._module, self._done, node.function, given)
        return node.rebuilt(self._node, **fields)
