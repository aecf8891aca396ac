"""What may differ between work-items that are neighbours along some dimensions."""

from collections.abc import Collection

from hetsched.kernel import ir
from hetsched.kernel.loops import changes, is_barrier, root
from hetsched.kernel.types import ArrayOf, Image, Pointer, Struct
from hetsched.variants.rewriting import ID_QUERIES, dimension

_READS_ONLY = ("vload", "read_image", "get_image")


def comma_parts(expr: ir.Expr | None) -> list[ir.Expr]:
    if isinstance(expr, ir.Binary) and expr.op == ",":
        return comma_parts(expr.left) + comma_parts(expr.right)
    return [] if expr is None else [expr]


class Divergence:
    """A statement with an effect on memory counts as divergent, so that each work-item does it.

    A variable is divergent if its value is, or if it is assigned under divergent control
    that does not also hold its declaration.
    """

    def __init__(
        self,
        module: ir.Module,
        kernel: ir.Function,
        body: ir.Node,
        dims: Collection[int],
        volatile: bool,
    ) -> None:
        self._module, self._dims, self._volatile = module, dims, volatile
        self.variables: set[ir.Variable] = set()
        self.regions: set[ir.Node] = set()
        """Branches, loops and switches that work-items may take differently."""
        self.returns: set[ir.Return] = set()
        """Those that only some work-items may reach."""
        self._depths = dict.fromkeys(kernel.params, 0)
        self._pure: dict[str, bool] = {}
        self.variables |= {
            variable
            for node in body.walk()
            if isinstance(node, ir.AddressOf)
            and (variable := root(node.place))
            and variable.space == "private"
        }
        count = -1
        while count != len(self.variables) + len(self.regions):
            count = len(self.variables) + len(self.regions)
            self._visit(body, [])
            # Whatever follows a return that only some reach is under its control.
            statements = body.body if isinstance(body, ir.Block) else ()
            self.together = next(
                (i for i, n in enumerate(statements) if self.returns.intersection(n.walk())),
                len(statements),
            )
            """How many of the outermost statements come before any such return."""
            rest = ir.Block(statements[self.together :])
            declared = {node.variable for node in rest.walk() if isinstance(node, ir.Declare)}
            self.variables |= {
                v for v in changes(rest) if v not in declared and v.space == "private"
            }

    def differs(self, node: ir.Node | None) -> bool:
        """Whether an expression's value may differ, or it has an effect that each must have."""
        return node is not None and any(map(self._differs_itself, node.walk()))

    def asks_for_ids(self, function: ir.Function, queries: Collection[str] = ID_QUERIES) -> bool:
        nodes = (node for f in self._module.reachable(function) for node in f.body.walk())
        return any(
            isinstance(n, ir.Call) and n.name in queries and dimension(n) in self._dims
            for n in nodes
        )

    def _differs_itself(self, node: ir.Node) -> bool:
        match node:
            case ir.Ref():
                return node.variable in self.variables
            case ir.Declare():
                return node.variable in self.variables
            case ir.Deref():
                return self._volatile
            case ir.Assign():
                variable = root(node.target)
                return variable is None or variable.space != "private"
            case ir.Call(function=""):
                if node.name in ID_QUERIES:
                    return dimension(node) in self._dims
                touches = any(isinstance(arg.type, Pointer | Image) for arg in node.args)
                return touches and (self._volatile or not node.name.startswith(_READS_ONLY))
            case ir.Call():
                return not self._is_pure(node.function)
        return False

    def _is_pure(self, key: str) -> bool:
        if key not in self._pure:
            self._pure[key] = False
            function = self._module.functions.get(key)
            self._pure[key] = function is not None and not self.differs(function.body)
        return self._pure[key]

    def _visit(self, node: ir.Node | None, control: list[ir.Node]) -> None:
        """`control` holds the branches, loops and switches around the node, outermost first."""
        match node:
            case ir.Block():
                for part in node.body:
                    self._visit(part, control)
            case ir.Declare():
                self._depths[node.variable] = len(control)
                aggregate = isinstance(node.variable.type, ArrayOf | Struct)
                if node.variable.space == "private" and (aggregate or self.differs(node.value)):
                    self.variables.add(node.variable)
                self._statement(node, control)
            case ir.If():
                self._region(node, node.condition, [node.then, node.otherwise], control)
            case ir.Switch():
                self.regions.add(node)
                self._region(node, node.value, [node.body], control)
            case ir.Loop():
                # A loop's own counter is declared inside it.
                for part in node.start.body if isinstance(node.start, ir.Block) else ():
                    for piece in comma_parts(part) if isinstance(part, ir.Expr) else [part]:
                        self._visit(piece, [*control, node])
                self._region(node, node.condition, [node.body, *comma_parts(node.step)], control)
            case ir.Jump():
                kinds = (ir.Loop, ir.Switch) if node.kind == "break" else (ir.Loop,)
                at = max(
                    (i for i, outer in enumerate(control) if isinstance(outer, kinds)), default=None
                )
                if at is not None and self.regions.intersection(control[at:]):
                    self.regions.add(control[at])
            case ir.Return():
                if self.regions.intersection(control):
                    self.returns.add(node)
            case ir.Expr() if not is_barrier(node):
                self._statement(node, control)

    def _region(
        self,
        node: ir.Node,
        test: ir.Expr | None,
        inside: list[ir.Node | None],
        control: list[ir.Node],
    ) -> None:
        if self.differs(test):
            self.regions.add(node)
        for part in [test, *inside]:
            self._visit(part, [*control, node])

    def _statement(self, node: ir.Node, control: list[ir.Node]) -> None:
        repeated = self.differs(node)
        for variable in changes(node):
            outside = self.regions.intersection(control[self._depths.get(variable, 0) :])
            if variable.space == "private" and (repeated or outside):
                self.variables.add(variable)
