"""Running statements. Each gives back the lanes that go on to the next."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from hetsched.errors import AnalysisError
from hetsched.kernel import ir
from hetsched.kernel.lanes.arithmetic import Value, convert, zero
from hetsched.kernel.lanes.expressions import Evaluator
from hetsched.kernel.lanes.rounds import LoopRunner
from hetsched.kernel.lanes.sample import Mask
from hetsched.kernel.lanes.state import MAX_CALL_DEPTH, State
from hetsched.kernel.loops import LoopReader


@dataclass
class _Frame:
    result: ir.Variable
    jumped: dict[str, np.ndarray] = field(default_factory=dict)
    """The lanes that wait at `break`, at `continue` and at each label."""


class Interpreter:
    def __init__(self, state: State, loops: LoopReader) -> None:
        self._state = state
        self.evaluator = Evaluator(state, self._call)
        self._loops = LoopRunner(state, self.evaluator, loops, self._round)
        self._frames: list[_Frame] = []

    def run_function(self, function: ir.Function, args: Iterable[Value], mask: Mask) -> Value:
        state, frame = self._state, _Frame(ir.Variable("result", function.result))
        for param, value in zip(function.params, args, strict=False):
            state.declare(param, value, mask)
        state.executed[function].append(mask.tally)
        self._frames.append(frame)
        self._run(function.body, mask)
        self._frames.pop()
        if frame.jumped:
            state.doubt(function.line, "a goto that leads backwards was taken as the end")
        return state.get(frame.result)

    def _call(self, call: ir.Call, args: list[Value], mask: Mask) -> Value:
        state, outer = self._state, self._state.calls
        if len(outer) >= MAX_CALL_DEPTH:
            raise AnalysisError(
                f"Calls nest deeper than the limit of {MAX_CALL_DEPTH}. Flatten them."
            )
        state.calls = (*outer, call)
        result = self.run_function(state.module.functions[call.function], args, mask)
        state.calls = outer
        return result

    def _run(self, node: ir.Node | None, mask: Mask | None) -> Mask | None:
        if node is None or mask is None:
            return mask
        if isinstance(node, ir.Block):
            return self._block(node, mask, mask)
        state, evaluator = self._state, self.evaluator
        state.executed[node].append(mask.tally)
        state.group_work += mask.group_work
        state.check_budget()
        match node:
            case ir.Expr():
                evaluator.value(node, mask)
            case ir.Declare(variable=variable) if variable.space != "local":
                blank = None if state.in_memory(variable) else zero(variable.type)
                value = blank if node.value is None else evaluator.value(node.value, mask)
                state.declare(variable, convert(value, variable.type), mask)
            case ir.If():
                return self._if(node, mask)
            case ir.Loop():
                self._run(node.start, mask)
                return self._loops.run(node, mask)
            case ir.Switch():
                return self._switch(node, mask)
            case ir.Jump():
                jumped, key = self._frames[-1].jumped, node.label or node.kind
                jumped[key] = jumped[key] | mask.on if key in jumped else mask.on
                return None
            case ir.Return():
                if node.value is not None:
                    state.set(self._frames[-1].result, evaluator.value(node.value, mask), mask)
                return None
        return mask

    def _block(
        self,
        block: ir.Block,
        entry: Mask,
        mask: Mask | None,
        cases: dict[ir.Node, Value] | None = None,
    ) -> Mask | None:
        for node in block.body:
            if isinstance(node, ir.Label):
                mask = _joined(entry, mask, self._frames[-1].jumped.pop(node.name, None))
            elif isinstance(node, ir.Case):
                mask = _joined(entry, mask, (cases or {}).get(node))
            else:
                mask = self._run(node, mask)
        return mask

    def _if(self, node: ir.If, mask: Mask) -> Mask | None:
        test = self.evaluator.test(node.condition, mask, node.line)
        yes = mask.only(test)
        no = mask if yes is None else None if yes is mask else mask.only(~test)
        after_yes, after_no = self._run(node.then, yes), self._run(node.otherwise, no)
        if after_yes is yes and after_no is no:
            return mask
        return _joined(mask, after_yes, after_no and after_no.on)

    def _switch(self, node: ir.Switch, mask: Mask) -> Mask | None:
        labels = [case for case in node.body.body if isinstance(case, ir.Case)]
        value = self.evaluator.value(node.value, mask)
        if value is None:
            self._state.lacks_data(
                node.line, "a switch depends on unknown data; all cases are taken"
            )
            value = self._state.random.choice([c.value or 0 for c in labels] or [0], len(mask.on))
        cases: dict[ir.Node, Value] = {c: value == c.value for c in labels if c.value is not None}
        unmatched = mask.on & ~np.logical_or.reduce(
            [False & mask.on, *(c & mask.on for c in cases.values())]
        )
        default = next((case for case in labels if case.value is None), None)
        if default is not None:
            cases[default], unmatched = unmatched, False
        jumped = self._frames[-1].jumped
        outer = jumped.pop("break", None)
        after = _joined(mask, self._block(node.body, mask, None, cases), unmatched)
        after = _joined(mask, after, jumped.pop("break", None))
        if outer is not None:
            jumped["break"] = outer
        return after

    def _round(self, loop: ir.Loop, mask: Mask) -> tuple[Mask | None, np.ndarray | None]:
        """Run a loop's body and step. Return the lanes that go round, and those that broke out."""
        jumped = self._frames[-1].jumped
        outer: dict[str, np.ndarray] = {
            key: jumped.pop(key) for key in ("break", "continue") if key in jumped
        }
        after = _joined(mask, self._run(loop.body, mask), jumped.pop("continue", None))
        self._run(loop.step, after)
        broke = jumped.pop("break", None)
        jumped.update(outer)
        return after, broke


def _joined(entry: Mask, running: Mask | None, waiting: Value) -> Mask | None:
    if waiting is None:
        return running
    return entry.only(waiting if running is None else running.on | waiting)
