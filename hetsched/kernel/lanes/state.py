"""What a sampled run holds, and what it has noted so far."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from hetsched.errors import AnalysisError
from hetsched.kernel import ir
from hetsched.kernel.lanes.arithmetic import Value, to_bytes, zero
from hetsched.kernel.lanes.memory import Block, Memory
from hetsched.kernel.lanes.sample import Mask, Sample
from hetsched.kernel.lanes.sites import Round, Site
from hetsched.kernel.loops import root
from hetsched.kernel.source import Source
from hetsched.kernel.types import ArrayOf, Struct, Type

MAX_STEPS = 100_000
"""Expressions evaluated for one launch. A memory access counts as `ACCESS_STEPS`."""
ACCESS_STEPS = 6
MAX_CALL_DEPTH = 32
_ASSUMED_BYTES = 16 << 20


class State:
    def __init__(
        self, source: Source, module: ir.Module, kernel: ir.Function, sample: Sample
    ) -> None:
        self.module, self.sample = module, sample
        self.memory = Memory()
        self.steps = 0
        self.group_work = np.zeros(len(sample.groups))
        """Statements run by each sampled group's warps, times what they stand for."""
        self.executed: defaultdict[object, list[np.ndarray]] = defaultdict(list)
        """The tally of each execution of a statement, or of a part that may be skipped."""
        self.sites: dict[tuple[ir.Node, str, Block, tuple[ir.Call, ...]], Site] = {}
        self.rounds: list[Round] = []
        self.calls: tuple[ir.Call, ...] = ()
        self.doubts: dict[str, None] = {}
        self.wanted_data = False
        self.row_length = 0
        """What the id of a 1-D launch was first divided by."""
        self.random = np.random.default_rng(0)
        self.where = source.where
        self._values: dict[ir.Variable, Value] = {}
        self._scopes: dict[ir.Variable, np.ndarray] = {}
        """The lanes that were running at each variable's declaration."""
        self._blocks: dict[ir.Variable, Block] = {}
        self._pointed_to = {
            root(node.place)
            for function in module.reachable(kernel)
            for node in function.body.walk()
            if isinstance(node, ir.AddressOf)
        } | {declared.variable for declared in module.constants if declared.value is None}

    def note_division(self, dividend: Any, divisor: Any, mask: Mask) -> None:
        sample = self.sample
        if (
            sample.dimensions == 1
            and not self.row_length
            and np.ndim(dividend) == 1
            and np.size(divisor) == 1
        ):
            ids = sample.group_ids[0] * sample.group_size + sample.local_ids[0]
            if (
                divisor is not None
                and divisor > 1
                and np.array_equal(dividend[mask.on], ids[mask.on])
            ):
                self.row_length = int(divisor.flat[0])

    def doubt(self, line: int, what: str) -> None:
        self.doubts[f"{self.where(line)}: {what}"] = None

    def lacks_data(self, line: int, what: str) -> None:
        self.wanted_data = True
        self.doubt(line, what)

    def check_budget(self) -> None:
        if self.steps > MAX_STEPS:
            raise AnalysisError(
                f"Counting passed the limit of {MAX_STEPS:,} steps: the kernel's loops or calls "
                "nest too deeply. Explain its inner part as a kernel of its own."
            )

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For looking ahead: what is evaluated in the block is not counted."""
        kept = self.executed, self.sites
        self.executed, self.sites = defaultdict(list), {}
        try:
            yield
        finally:
            self.executed, self.sites = kept

    def in_memory(self, variable: ir.Variable) -> bool:
        return (
            variable.space == "local"
            or isinstance(variable.type, ArrayOf | Struct)
            or variable in self._pointed_to
        )

    def block_of(self, variable: ir.Variable) -> Block:
        if variable not in self._blocks:
            block = self.memory.allocate(variable.name, variable.space, variable.type.size)
            self._blocks[variable] = block
        return self._blocks[variable]

    def declare(self, variable: ir.Variable, value: Value, mask: Mask) -> None:
        if not self.in_memory(variable):
            self._values[variable], self._scopes[variable] = value, mask.on
            return
        block = self.block_of(variable)
        data = None if value is None else to_bytes(value, variable.type.size)
        block.fill(data[:, 0].copy() if data is not None and data.shape[1] == 1 else None)
        if data is not None and data.shape[1] > 1:
            block.store(np.int64(0), value, variable.type, mask)

    def get(self, variable: ir.Variable) -> Value:
        return self._values[variable] if variable in self._values else zero(variable.type)

    def set(self, variable: ir.Variable, value: Value, mask: Mask) -> None:
        if value is not None and mask.on is not self._scopes.get(variable):
            old = self.get(variable)
            value = np.where(mask.on, value, zero(variable.type) if old is None else old)
            if old is None and (self._scopes.get(variable, mask.on) & ~mask.on).any():
                value = None
        self._values[variable] = value

    def advance(self, pointer: Value, index: Value, step: int, mask: Mask, line: int) -> Value:
        """`pointer + index`, for elements of `step` bytes."""
        if pointer is None:
            return None
        if index is not None:
            return pointer + index.astype(np.int64) * step
        if (block := self.memory.find(pointer, mask)) is None:
            return None
        if block.space == "private":
            block.fill(None)
            return pointer
        self.lacks_data(line, "an index depends on unknown data; it is taken to be random")
        size = block.size or (1024 if block.space == "local" else _ASSUMED_BYTES)
        return block.base + self.random.integers(0, size // abs(step) or 1, len(mask.on)) * abs(
            step
        )

    def touch(
        self, node: ir.Node, kind: str, address: Value, type: Type, mask: Mask, line: int
    ) -> tuple[Block, Value] | None:
        """Note an access. Return the block and the offsets into it, if they are known."""
        self.steps += ACCESS_STEPS
        block = None if address is None else self.memory.find(address, mask)
        if block is None:
            self.lacks_data(line, "an access through an unknown pointer was left out")
            return None
        offset = self.memory.offsets(address)
        if block.space != "private":
            key = (node, kind, block, self.calls)
            if key not in self.sites:
                self.sites[key] = Site(block, kind, line, max(type.size, 1))
            self.sites[key].note(offset, mask, self.rounds)
        return block, offset

    def load(self, node: ir.Node, address: Value, type: Type, mask: Mask, line: int) -> Value:
        found = self.touch(node, "read", address, type, mask, line)
        return found[0].load(found[1], type, mask) if found else None

    def store(
        self, node: ir.Node, address: Value, value: Value, type: Type, mask: Mask, line: int
    ) -> None:
        if found := self.touch(node, "write", address, type, mask, line):
            found[0].store(found[1], value, type, mask)
