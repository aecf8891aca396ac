"""Counting what one launch does, by running a few of its work-groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hetsched.errors import AnalysisError, ArgumentError
from hetsched.kernel.cost import Seen, costs_of
from hetsched.kernel.counts import OPERATIONS, Access, Counts, Tally
from hetsched.kernel.footprint import families
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.lanes.arithmetic import Value, from_bytes
from hetsched.kernel.lanes.sample import Sample
from hetsched.kernel.lanes.state import State
from hetsched.kernel.lanes.statements import Interpreter
from hetsched.kernel.loops import LoopReader
from hetsched.kernel.registers import array_words
from hetsched.kernel.reuse import Reuse, reuse_of
from hetsched.kernel.types import Image, Pointer

MAX_GROUP_SIZE = 8192
USUAL_GROUP_SIZE = 256
_STEPS_WORTH_REPEATING = 2000
_NOTABLE_ERROR = 0.4
_MOST_OPERATIONS = 1e24
_WIDEST_ACCESS = 16
"""Bytes that one instruction moves for a work-item."""


class Memory(NamedTuple):
    """An array, image or local-memory argument. Whatever is not known may be left out."""

    nbytes: int = 0
    data: np.ndarray | None = None
    """Its bytes."""
    shape: tuple[int, ...] = ()
    """An image's width, height and depth."""


@dataclass(frozen=True, slots=True)
class Subject:
    """A launch to be counted."""

    program: ProgramInfo
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    """Empty where the driver chooses."""
    args: tuple[bytes | Memory | None, ...]
    """A value passed by its bytes, memory, or None for a null pointer or a sampler."""
    offset: tuple[int, ...] = ()


def usual_local_size(global_size: tuple[int, ...]) -> tuple[int, ...]:
    """What drivers tend to choose: the largest divisors that fit, from dimension 0 up."""
    sizes: list[int] = []
    for extent in global_size:
        room = USUAL_GROUP_SIZE // math.prod(sizes)
        sizes.append(next(n for n in range(room, 0, -1) if extent % n == 0))
    return tuple(sizes)


def count_launch(subject: Subject) -> Counts:
    """Raises `AnalysisError` at a limit. The buffers are read only if the counts depend on them."""
    program = subject.program
    if program.module.errors:
        raise AnalysisError(f"The source cannot be counted: {program.module.errors[0]}")
    required = program.module.kernels[subject.kernel].required_size[: len(subject.global_size)]
    local = subject.local_size or required or usual_local_size(subject.global_size)
    if required and (
        local != required or any(g % n for g, n in zip(subject.global_size, local, strict=True))
    ):
        raise ArgumentError(
            f"{subject.kernel} requires the local size {required}, and a global size that it "
            "divides."
        )
    if (bounds := program.module.kernels[subject.kernel].bounds) and math.prod(local) > bounds[
        0
    ] > 1:
        raise ArgumentError(
            f"{subject.kernel} takes blocks of up to {bounds[0]} threads, by its __launch_bounds__."
        )
    if math.prod(local) > MAX_GROUP_SIZE:
        raise AnalysisError(
            f"The local size {local} is over the limit of {MAX_GROUP_SIZE} work-items."
        )
    sample, loops = Sample(subject.global_size, local, subject.offset), LoopReader(program.module)
    has_data = any(isinstance(arg, Memory) and arg.data is not None for arg in subject.args)
    try:
        with np.errstate(all="ignore"):
            needs_data = has_data and program.kernels[subject.kernel].data_dependent
            state = _run(subject, sample, loops, needs_data)
            if state.wanted_data and has_data and not needs_data:
                needs_data, state = True, _run(subject, sample, loops, True)
            fine = _is_uneven(state) and state.steps < _STEPS_WORTH_REPEATING
            rows = sample.in_rows(state.row_length, fine) if state.row_length else None
            if rows or fine:
                sample = rows or Sample(subject.global_size, local, subject.offset, fine=True)
                state = _run(subject, sample, loops, needs_data)
            if _sampling_error(state) > _NOTABLE_ERROR:
                line = program.module.kernels[subject.kernel].line
                state.doubt(
                    line, "the work differs greatly between work-groups, and only some were run"
                )
            return _summarise(subject, state, loops, needs_data or state.wanted_data)
    except RecursionError:
        raise AnalysisError("The kernel nests too deeply to be counted. Flatten it.") from None


def _is_uneven(state: State) -> bool:
    """Whether a few groups cannot speak for all. Those at the two ends may do less, as is usual."""
    weights, typical = state.sample.weights, state.sample.typical
    if not typical.any():
        return False
    work = state.group_work / np.maximum(weights, 1)
    guessed = bool(state.doubts) and not state.wanted_data
    return guessed or bool(work.max() > 1.3 * work[typical].min())


def _sampling_error(state: State) -> float:
    """The standard error of the total work, as a share of it."""
    work, total = state.group_work[state.sample.typical], state.group_work.sum()
    return float(work.std() * math.sqrt(len(work)) / total) if len(work) and total else 0.0


def _run(subject: Subject, sample: Sample, loops: LoopReader, with_data: bool) -> State:
    module = subject.program.module
    kernel = module.kernels[subject.kernel]
    state = State(subject.program.source, module, kernel, sample)
    values: list[Value] = []
    for param, arg in zip(kernel.params, subject.args, strict=True):
        if isinstance(arg, Memory):
            block = state.memory.allocate(
                param.name, getattr(param.type, "space", "global"), arg.nbytes
            )
            block.fill(arg.data if with_data else None)
            if isinstance(param.type, Image):
                block.shape = (*(arg.shape or subject.global_size), 1, 1)[:3]
            values.append(block.base)
        elif arg is None:
            values.append(np.int64(0) if isinstance(param.type, Pointer) else None)
        else:
            values.append(from_bytes(np.frombuffer(arg, np.uint8)[:, None], param.type))
    Interpreter(state, loops).run_function(kernel, values, sample.everyone)
    return state


def _summarise(subject: Subject, state: State, loops: LoopReader, data_dependent: bool) -> Counts:
    module = subject.program.module
    ran = {node: np.sum(tallies, axis=0) for node, tallies in state.executed.items()}
    costs = costs_of(module, module.kernels[subject.kernel], loops, ran)
    accesses, local_bytes = [], {b: b.size for b in state.memory.blocks if b.space == "local"}
    held, results = [0], array_words(module, module.kernels[subject.kernel])
    for (node, kind, block, calls), site in state.sites.items():
        seen = costs.accesses.get((node, calls), Seen())
        if access := site.summary(state.sample, seen.looped):
            reuse = reuse_of(access, seen.unchanged, results) if kind == "read" else Reuse()
            kept = min(seen.kept, reuse.kept) if kind == "read" else 1.0
            accesses.append(replace(access, tally=access.tally.times(kept), unrolled=seen.unrolled))
            # LLVM moves a result's arithmetic under the condition of its store, but its loads
            # cannot pass the store of an earlier result.
            sunk = costs.guards_results and seen.unchanged == len(access.loops)
            if any(stride != 0 for stride in access.item_strides):
                held.append(reuse.later_words if sunk else reuse.waiting_words)
        if site.highest >= block.size > 0 and not block.shape and not state.wanted_data:
            state.doubt(site.line, f"an access lies past the {block.size:,} bytes of {block.name}")
        if block.space == "local" and not block.size:
            local_bytes[block] = max(local_bytes[block], site.highest + site.width)

    if not all(tally[0] < _MOST_OPERATIONS for tally in ran.values()):
        raise AnalysisError(
            f"The launch is over the limit of {_MOST_OPERATIONS:g} operations. Check its scalars."
        )

    def total(name: str) -> Tally:
        return Tally(*costs.totals[name].tolist())

    sample = state.sample
    return Counts(
        sample.global_size[: sample.dimensions],
        sample.local_size[: sample.dimensions],
        {name: total(name) for name in OPERATIONS},
        total("looped"),
        total("flops").items,
        tuple(sorted(_with_neighbours(accesses), key=lambda access: access.line)),
        *(total("chain"), total("carried"), total("global"), total("local")),
        local_bytes=sum(local_bytes.values()),
        registers=subject.program.kernels[subject.kernel].registers,
        doubts=tuple(state.doubts),
        data_dependent=data_dependent,
        conversions=total("conversions"),
        uniform=total("uniform"),
        held_words=max(held),
        promised_items=math.prod(bounds)
        if (bounds := module.kernels[subject.kernel].bounds)
        else 0,
        from_cuda=subject.program.source.cuda,
        asks_for_local=subject.program.source.cuda and not all(b.size for b in local_bytes),
        in_rows=sample.as_launched is not sample,
    )


def _with_neighbours(accesses: list[Access]) -> Iterator[Access]:
    """Fields of one small struct, such as `.x` and `.y`, together use what each alone skips."""
    for family in families(accesses):
        for access in family:
            stride = abs(access.item_strides[0] or 0)
            start = access.offset - access.offset % max(stride, 1)
            fields = {
                other.offset: other.width
                for other in family
                if other.kind == access.kind
                and 0 <= other.offset - start < stride <= _WIDEST_ACCESS
            }
            yield replace(access, together=max(sum(fields.values()) / access.width, 1.0))
