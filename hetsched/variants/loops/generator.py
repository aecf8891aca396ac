"""The forms of one function of loops at one set of sizes.

A launch costs time, so there is a schedule for each grain: the fewest accesses that a repeated
launch must make. What is smaller stays inside one kernel.
"""

import math
from collections.abc import Mapping

from hetsched.kernel import ir
from hetsched.variants.loops.function import CFunction
from hetsched.variants.loops.launches import Schedule
from hetsched.variants.loops.reading import Reading
from hetsched.variants.loops.schedule import coarser, nests_in, schedule
from hetsched.variants.plans import MAX_LAUNCHES, Choice, Plan, Target

_GRAINS = (2**9, 2**12, 2**15, 2**18, 2**21, 2**24)
"""A core makes some 2**16 accesses in the time of a launch, and a GPU's work-group a few more."""
_HOPELESS = 8.0
"""A schedule that the model puts so far behind the best is not offered."""


class LoopsGenerator:
    def __init__(self, function: CFunction, values: Mapping[ir.Variable, int]) -> None:
        self.reading = Reading(function, values)
        parts = schedule(self.reading, self.reading.body)
        self.nests = list(nests_in(parts))
        self.work = math.ceil(sum(nest.work for nest in self.nests)) or len(self.nests)
        self.notes = [line for nest in self.nests for line in nest.note.splitlines()]
        self._schedules: dict[int, Schedule] = {}
        seen = set()
        for grain in (0, *_GRAINS):
            own = Schedule(self.reading, coarser(parts, grain))
            key = own.launches, sum(nest.is_serial for nest in own.nests)
            if key not in seen and (own.launches <= MAX_LAUNCHES or grain == _GRAINS[-1]):
                self._schedules[grain] = own
                seen.add(key)

    def describe(self) -> list[dict[str, object]]:
        """What the analysis found of each nest."""
        return [
            {
                "line": self.reading.function.line_number((nest.grid or nest.body)[0].line),
                "host": [loop.counter.name for loop in nest.hosts if not loop.is_condition],
                "parallel": [loop.counter.name for loop in nest.dims if not loop.is_condition],
                "reductions": [total.access.variable.name for total in nest.totals],
                "wavefront": nest.skew is not None,
                "note": nest.note,
            }
            for nest in self.nests
        ]

    def choices(self, target: Target) -> list[Choice]:
        found = [
            [choice | ({"grain": grain} if grain else {}) for choice in own.choices(target)]
            for grain, own in self._schedules.items()
        ]
        best = [self.seconds(choices[0], target) for choices in found]
        offered = (
            own
            for own, seconds in zip(found, best, strict=True)
            if seconds <= _HOPELESS * min(best)
        )
        return [choice for choices in offered for choice in choices]

    def seconds(self, choice: Choice, target: Target) -> float:
        own, rest = self._schedule_of(choice)
        return own.seconds(rest, target)

    def plan(self, choice: Choice, target: Target) -> Plan:
        own, rest = self._schedule_of(choice)
        return own.plan(rest, target)._replace(notes=tuple(self.notes))

    def _schedule_of(self, choice: Choice) -> tuple[Schedule, Choice]:
        rest = dict(choice)
        return self._schedules[int(rest.pop("grain", 0))], rest
