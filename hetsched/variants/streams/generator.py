"""The forms of one stream program at one shape: which there are, their cost, and their launches."""

import itertools
import math
from collections.abc import Sequence

from hetsched.predict.profiles import CpuProfile
from hetsched.variants.forms import Shape
from hetsched.variants.plans import (
    Choice,
    Plan,
    Step,
    Target,
    covering,
    longs,
    loose_vectors,
    pieces,
    preamble,
)
from hetsched.variants.printing import tidy
from hetsched.variants.streams.kernels import SHORT_ROW, SegmentKernels
from hetsched.variants.streams.stages import Segment, Stage, segments_of

_BLOCK = 1 << 14
"""Items that a CPU's work-item takes at a time. A zipped row of this length stays in its cache."""
_GROUP = 256
_OPERATION_NS = 0.25
_FOLD_NS = 1.0
"""The latency of one step of a reduction."""
_SECTOR_BYTES = 32


class StreamGenerator:
    """A call's arguments are the input, each zip's array, `scalars`, the identities, the output."""

    def __init__(
        self, stages: Sequence[Stage], type: str, itemsize: int, scalars: Sequence[str]
    ) -> None:
        self._stages, self._type, self._itemsize, self._scalars = stages, type, itemsize, scalars
        self._reductions = [stage.number for stage in stages if stage.actor.reduces]
        self._first_scalar = 1 + sum(stage.actor.kind == "zip" for stage in stages)
        self._output = self._first_scalar + len(scalars) + len(self._reductions)

    def choices(self, target: Target) -> list[Choice]:
        actors, group = [stage.actor for stage in self._stages], self._group(target)
        forms: list[Choice] = [
            {"form": "groups", "items": items} | ({"lanes": lanes} if self._reductions else {})
            for items in ((1, 4, 16) if not actors[-1].reduces else (4,))
            for lanes in sorted(
                {min(n, group) for n in ((1, 4, 32, _GROUP) if self._reductions else (1,))}
            )
        ]
        if target.is_cpu:
            forms += [{"form": "runs", "vector": width} for width in (16, 8, 4, 1)]
            forms += [{"form": "across", "vector": width} for width in (8, 16) if self._reductions]
        switches: list[list[Choice]] = [
            [{"fusion": "fused"}, {"fusion": "unfused"}]
            if len(actors) > 1
            else [{"fusion": "fused"}],
            [{"segments": "whole"}, {"segments": "split"}] if self._reductions else [{}],
            [{}, {"layout": "restructured"}] if any(actor.pops > 1 for actor in actors) else [{}],
        ]
        windows = any(actor.kind == "window" for actor in actors)
        found = [form | a | b | c for form in forms for a, b, c in itertools.product(*switches)]
        room = target.local_bytes // self._itemsize - max(actor.span for actor in actors)
        return found + [
            choice | {"windows": "staged"}
            for choice in found
            if windows and choice["form"] == "groups" and group * int(choice["items"]) <= room
        ]

    @staticmethod
    def _group(target: Target) -> int:
        return min(_GROUP, 1 << target.max_group.bit_length() - 1)

    def _segments(self, choice: Choice) -> list[Segment]:
        return segments_of(
            self._stages, choice["fusion"] == "fused", "layout" in choice, "windows" in choice
        )

    def _parts(self, segment: Segment, choice: Choice, target: Target) -> int:
        """Into how many pieces each row's reduction is split."""
        rows, columns = segment.grid(segment.result)
        if segment.reduction is None or choice["segments"] == "whole" or not columns * rows:
            return 1
        if choice["form"] != "groups":
            return pieces(columns, _BLOCK)
        lanes = int(choice["lanes"])
        return min(pieces(8 * target.units * _GROUP, rows * lanes), pieces(columns, 4 * lanes), 256)

    # The model

    def seconds(self, choice: Choice, target: Target) -> float:
        return sum(self._seconds(segment, choice, target) for segment in self._segments(choice))

    def _seconds(self, segment: Segment, choice: Choice, target: Target) -> float:
        (rows, columns), parts = segment.grid(segment.result), self._parts(segment, choice, target)
        stages, profile = [*segment.stages, *filter(None, [segment.reduction])], target.profile
        operations = 1.0
        for stage in stages:
            staged = "windows" in choice and stage.actor.kind == "window"
            operations = (
                operations * (1 if staged else len(stage.expression.items))
                + stage.expression.operations
            )
        items = math.prod(segment.source) + (
            rows * parts if segment.reduction else rows * columns * 2
        )
        for stage in (stage for stage in segment.stages if stage.actor.kind == "zip"):
            missed = not stage.along[0] and parts == 1 and columns > 8 * _BLOCK
            items += rows * columns * (all(stage.along) or missed)
        turned = sum(stage.actor.kind == "transpose" for stage in stages) % 2 == 1
        apart = math.prod(stage.actor.pops for stage in stages) // segment.reads_apart
        memory = items * self._itemsize / target.bytes_per_second
        launches = 1e-6 * profile.launch_us * (1 + (parts > 1))
        if isinstance(profile, CpuProfile):
            width, busy = (
                int(choice.get("vector", 1)),
                min(target.units, rows * parts if segment.reduction else target.units),
            )
            across = choice["form"] == "across" and segment.reduction is not None
            one = operations * _OPERATION_NS + _FOLD_NS * (
                segment.reduction is not None and columns > SHORT_ROW
            )
            wide = one * math.pow(max(width / target.lanes(self._itemsize), 1), 0.9)
            wide += width * _OPERATION_NS * (apart > 1 or turned != across)
            length, count = (rows, columns) if across else (columns, rows)
            work = count * (length // width * wide + length % width * one)
            work += rows * parts * math.log2(width) * _FOLD_NS * (not across and columns >= width)
            work *= 4 if choice["form"] == "groups" else 1
            return (1e-9 * work + memory * target.units) / max(busy, 1) + launches
        lanes = int(choice["lanes"]) if segment.reduction else _GROUP
        threads = (
            rows * parts * lanes if segment.reduction else rows * columns / int(choice["items"])
        )
        in_order = _GROUP / lanes if turned else min(lanes, columns) if columns > lanes else _GROUP
        waste = max(_SECTOR_BYTES / self._itemsize / max(in_order, 1), min(apart, 2), 1)
        filled = min(max(threads, 1) / (profile.sms * profile.lanes_per_sm * 8), 1)
        work = rows * columns * operations + threads * (
            8 + 4 * math.log2(lanes) * bool(segment.reduction)
        )
        compute = work / (profile.sms * profile.lanes_per_sm * 1e6 * profile.clock_mhz)
        return (memory * waste + compute) / filled + launches

    # Plans

    def plan(self, choice: Choice, target: Target) -> Plan:
        segments, width = self._segments(choice), int(choice.get("vector", 1))
        texts = [
            s.expression.functions(f"actor{s.number}", width)
            for s in self._stages
            if s.actor.kind != "transpose"
        ]
        steps, scratch, source = list[Step](), list[int](), 0

        def slot(items: int) -> int:
            scratch.append(items * self._itemsize)
            return self._output + len(scratch)

        for i, segment in enumerate(segments):
            name, parts = f"segment{i}", self._parts(segment, choice, target)
            kernels = SegmentKernels(segment, name, self._type, self._scalars)
            items = kernels.rows * (1 if segment.reduction else kernels.columns)
            result = self._output if segment is segments[-1] else slot(items)
            first = slot(items * parts) if parts > 1 else result
            rest: list[int | bytes] = [stage.operand for stage in kernels.zips]
            rest += range(self._first_scalar, identities := self._first_scalar + len(self._scalars))
            if segment.reduction:
                rest.append(identities + self._reductions.index(segment.reduction.number))
            rest += longs(*kernels.sizes)
            text, shape, more = self._kernel(kernels, segment, choice, parts, target)
            texts.append(text)
            if items:
                steps.append(Step(name, shape, (first, source, *rest, *longs(*more))))
            if parts > 1:
                texts.append(kernels.merge())
                shape = covering([items], [min(64, target.max_group)])
                steps.append(Step(f"{name}_merge", shape, (result, first, *rest, *longs(parts))))
            source = result
        text = "\n".join(texts)
        text = tidy(f"{preamble(self._type == 'double')}{loose_vectors(text)}\n{text}")
        return Plan("the stream", text, steps, tuple(scratch))

    def _kernel(
        self, kernels: SegmentKernels, segment: Segment, choice: Choice, parts: int, target: Target
    ) -> tuple[str, Shape, Sequence[int]]:
        rows, columns, group = kernels.rows, kernels.columns, self._group(target)
        if choice["form"] != "groups":
            width, length = int(choice["vector"]), max(columns, 1)
            span = _BLOCK if parts > 1 or not segment.reduction else length
            across = choice["form"] == "across" and segment.reduction is not None
            # Rows that share a zipped row are taken together, unless that would idle a core.
            wanted = max(_BLOCK // min(span, length), 16)
            height = max(min(wanted, rows * pieces(length, span) // (4 * target.units)), 1)
            height = pieces(height, width) * width if across else height
            shape = Shape((pieces(length, span), pieces(rows, height)), (1, 1))
            return (kernels.across if across else kernels.runs)(width), shape, (span, height)
        items = int(choice["items"])
        if segment.reduction:
            lanes = int(choice["lanes"])
            groups = pieces(rows, group // lanes) * parts
            return kernels.tree(lanes, group // lanes), Shape((groups * group,), (group,)), (parts,)
        if "windows" in choice and segment.window is not None:
            groups = rows * pieces(columns, group * items)
            return kernels.staged(group, items), Shape((groups * group,), (group,)), ()
        return kernels.interleaved(items), covering([pieces(rows * columns, items)], [group]), ()
