"""Running loops: whole if they are short, else a few rounds that stand for the rest."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from hetsched.errors import AnalysisError
from hetsched.kernel import ir
from hetsched.kernel.lanes.arithmetic import Value, convert, dtype_of, step_of
from hetsched.kernel.lanes.expressions import Evaluator
from hetsched.kernel.lanes.sample import Mask
from hetsched.kernel.lanes.state import MAX_STEPS, State
from hetsched.kernel.loops import LoopFacts, LoopReader

ASSUMED_TRIPS = 16
MAX_ROUNDS = 256
"""Of a loop whose length cannot be worked out beforehand."""
_STEPS_PER_LOOP = 320
_STEPS_PER_OPEN_LOOP = 3000
_THRIFTY_AFTER = MAX_STEPS // 16
_FEW_STEPS = 64
_EVEN_ROUNDS = 4
"""Of an innermost loop whose rounds are alike, since their alignments may still differ."""
_MAX_TRIPS = 2.0**62

_Round = Callable[[ir.Loop, Mask], tuple[Mask | None, np.ndarray | None]]


class LoopRunner:
    def __init__(
        self, state: State, evaluator: Evaluator, loops: LoopReader, round: _Round
    ) -> None:
        self._state, self._evaluator, self._loops, self._round = state, evaluator, loops, round
        self._visited: set[tuple[ir.Loop, tuple[ir.Call, ...]]] = set()

    def run(self, loop: ir.Loop, mask: Mask) -> Mask | None:
        facts, state = self._loops(loop), self._state
        forever = loop.condition is None or (
            isinstance(loop.condition, ir.Const) and loop.condition.value
        )
        if forever and not facts.exits:
            raise AnalysisError(f"{state.where(loop.line)}: this loop never ends. Give it an exit.")
        trips = self._trips(loop, facts, mask)
        state.rounds.append((0, 1.0))
        left = (
            self._open(loop, facts, mask)
            if trips is None
            else self._counted(loop, facts, mask, trips)
        )
        state.rounds.pop()
        return mask.only(left)

    def _allowance(self, steps: int, facts: LoopFacts) -> int:
        """How many rounds to run. Inner loops get fewer, and so do all once much is spent."""
        thrift = 2 ** (len(self._state.rounds) - 1) * (1 + self._state.steps // _THRIFTY_AFTER) ** 2
        return int(steps // (facts.size * thrift))

    def _trips(self, loop: ir.Loop, facts: LoopFacts, mask: Mask) -> np.ndarray | None:
        """Each lane's trip count, barring an early exit."""
        if (count := facts.counter) is None:
            return None
        with self._state.unrecorded():
            start, bound = (self._evaluator.value(e, mask) for e in (count.value, count.bound))
        step = self._step(facts, count.variable, mask)
        if start is None or bound is None or step is None:
            self._state.lacks_data(
                loop.line,
                f"a loop's length depends on unknown data; {ASSUMED_TRIPS} rounds are assumed",
            )
            return np.where(mask.on, ASSUMED_TRIPS, 0)
        lag = loop.body_first and count.variable in facts.stepped_in_test
        first = start.astype(float) + (count.ahead - lag) * step
        gap = bound.astype(float) - first
        if count.op == "<" and start.dtype.kind == "u" and np.all(step < 0):
            # It counts down until it wraps round.
            return np.where(
                mask.on & (gap > 0), np.minimum(first // -step + 1, _MAX_TRIPS), 0
            ).astype(np.int64)
        sign = np.sign(step) if count.op == "!=" else 1 if "<" in count.op else -1
        rounds = gap / np.where(step == 0, 1, step)
        trips = np.floor(rounds) + 1 if count.op in ("<=", ">=") else np.ceil(rounds)
        enters = gap * sign >= 0 if count.op in ("<=", ">=") else gap * sign > 0
        wrong = (enters & (step * sign <= 0)) | ((count.op == "!=") & (rounds != np.abs(trips)))
        if (
            dtype := dtype_of(count.variable.type)
        ).kind != "f" and count.variable not in facts.stepped_in_test:
            last, limits = first + trips * step, np.iinfo(dtype)
            wrong = wrong | (enters & ((last < limits.min) | (last > limits.max)))
        if np.any(wrong & mask.on):
            return None
        trips = np.clip(np.nan_to_num(np.where(enters, trips, 0)), loop.body_first, _MAX_TRIPS)
        return np.where(mask.on, trips, 0).astype(np.int64)

    def _step(self, facts: LoopFacts, variable: ir.Variable, mask: Mask) -> Value:
        sign, amount = facts.inductions[variable]
        with self._state.unrecorded():
            value = None if self._state.in_memory(variable) else self._evaluator.value(amount, mask)
        if value is not None and value.dtype.kind != "f":
            value = value.astype(f"i{value.itemsize}").astype(np.int64)
        return None if value is None else value * sign * step_of(variable.type)

    def _counted(
        self, loop: ir.Loop, facts: LoopFacts, mask: Mask, trips: np.ndarray
    ) -> np.ndarray:
        """Return the lanes that come out at the loop's end."""
        state = self._state
        longest, mean = int(trips.max()), float(trips.sum(dtype=float)) / mask.count
        may_leave = facts.exits or getattr(loop.condition, "op", "") == "&&"
        allowed = self._allowance(
            _STEPS_PER_LOOP * (3 if may_leave or facts.picks_rounds else 1), facts
        )
        starts = {v: (state.get(v), self._step(facts, v, mask)) for v in facts.inductions}
        # What the test steps is one behind in a `do` loop, and one ahead after a `while`.
        lags = {v: int(loop.body_first) for v in facts.stepped_in_test}
        paces = []
        left, running = np.zeros_like(mask.on), mask.only(True)
        exact = [int(np.count_nonzero(trips))]  # lanes that had not left early, round by round
        skipped = False
        strata = _strata(longest, allowed, may_leave, state.steps > 2 * _THRIFTY_AFTER)
        if facts.even and not may_leave and longest == mean and longest > 1:
            # The first visit gives the strides. Later ones begin alike, to give the outer loops'.
            known = (loop, state.calls) in self._visited
            self._visited.add((loop, state.calls))
            if known:
                strata = iter([(0, 0, longest)])
            elif facts.size > _FEW_STEPS or longest > allowed:
                strata = _strata(longest, _EVEN_ROUNDS if facts.straight else 2, False, True)
        for first, index, end in strata:
            if running is None or (lanes := running.only(trips > first)) is None:
                break
            if end - first > 1:
                skipped = True
                self._jump(starts, lags, np.minimum(index, trips - 1), lanes)
                share = np.clip(trips - first, 0, end - first).astype(float)
                if exact[0] > exact[-1]:
                    share = _rounds_survived(exact, first, first + share)
                lanes = lanes.times(share)
            state.rounds[-1] = (index, mean)
            before = state.steps
            after, out = self._one(loop, lanes, first == 0, trust=not may_leave)
            paces.append(state.steps - before)
            if not skipped:
                exact.append(exact[-1] - lanes.count + (after.count if after else 0))
            if after is not lanes:
                left |= out
                running = running.only(~lanes.on | (after.on if after else False))
        if running is not None:
            left |= running.on
            if skipped:
                self._jump(starts, {v: lag - 1 for v, lag in lags.items()}, trips, running)
        if skipped and may_leave:
            state.doubt(loop.line, "a long loop may end early, so its length is an estimate")
        elif skipped and facts.picks_rounds and max(paces) > 1.25 * min(paces):
            state.doubt(loop.line, "a long loop's rounds differ, and only some were run")
        return left

    def _jump(
        self,
        starts: dict[ir.Variable, tuple[Value, Value]],
        lags: dict[ir.Variable, int],
        index: Value,
        mask: Mask,
    ) -> None:
        """Give the induction variables the values that they have in that round."""
        chosen = index[mask.on]
        index = chosen[0] if (chosen == chosen[0]).all() else index
        for variable, (start, step) in starts.items():
            known = start is not None and step is not None
            value = (
                start.astype(step.dtype if start.dtype.kind != "f" else float)
                + (index - lags.get(variable, 0)) * step
                if known
                else None
            )
            self._state.set(variable, convert(value, variable.type), mask)

    def _one(
        self, loop: ir.Loop, mask: Mask, first: bool, trust: bool
    ) -> tuple[Mask | None, Value]:
        """Return the lanes that go round again, and those that left for the loop's end."""
        inside: Mask | None = mask
        if loop.condition is not None and not (first and loop.body_first):
            self._state.executed[loop.condition].append(mask.tally)
            if trust:
                self._evaluator.value(loop.condition, mask)
            else:
                inside = mask.only(self._evaluator.test(loop.condition, mask, loop.line))
        if inside is None:
            return None, mask.on
        after, broke = self._round(loop, inside)
        refused = False if inside is mask else mask.on & ~inside.on
        return after, refused if broke is None else broke | refused

    def _open(self, loop: ir.Loop, facts: LoopFacts, mask: Mask) -> np.ndarray:
        """Run round by round. At the limit, go by how quickly lanes have been leaving."""
        state = self._state
        allowed = min(max(self._allowance(_STEPS_PER_OPEN_LOOP, facts), 2), MAX_ROUNDS)
        left, running = np.zeros_like(mask.on), mask.only(True)
        counts: list[int] = []
        while running is not None:
            state.rounds[-1] = (len(counts), 1 + sum(counts) / mask.count)
            counts.append(running.count)
            # A loop that halves or doubles ends soon, and cutting it short would miss much.
            last = len(counts) > max(allowed, 12 * (state.steps < 3 * _THRIFTY_AFTER))
            if last:
                recent = counts[len(counts) // 2 :]
                rest = (
                    sum(recent) / (recent[0] - recent[-1])
                    if recent[0] > recent[-1]
                    else len(counts)
                )
                running = running.times(min(rest, 64.0 * len(counts)))
                state.doubt(
                    loop.line,
                    f"a loop had not ended at the limit of {len(counts)} rounds, so its length is "
                    "a guess",
                )
            running, out = self._one(loop, running, len(counts) == 1, trust=False)
            left |= out
            if last and running is not None:
                left |= running.on
                break
        return left


def _rounds_survived(alive: list[int], first: float, end: np.ndarray) -> Value:
    """The expected rounds from `first` to `end`, if lanes go on leaving as in the rounds seen.

    Where they have been leaving ever more slowly, the tail is a power law.
    """
    seen, half = len(alive) - 1, (len(alive) - 1) // 2
    early = math.log(alive[0] / alive[half]) / max(half, 1)
    late = math.log(alive[half] / max(alive[-1], 1)) / (seen - half)
    if late < 0.7 * early:
        growth = 1 - late * seen or 1e-6
        return seen * ((end / seen) ** growth - (first / seen) ** growth) / growth
    rate = max((early + late) / 2, 1e-12)
    return math.exp(-rate * (first - seen)) * -np.expm1(-rate * (end - first)) / rate


def _strata(
    trips: int, allowed: int, may_leave: bool, thrifty: bool
) -> Iterator[tuple[int, int, int]]:
    """Ranges of rounds, each with the one that is run for it: first, chosen, end.

    The first round often differs, and with the second it gives the strides. Where lanes may
    leave, the ranges grow steadily, which bounds the error from leaving within one.
    """
    count = max(allowed, 2 if thrifty else 4)
    single = trips if trips <= count else max(count // 2 if may_leave else 1, 1)
    yield from ((i, i, i + 1) for i in range(single))
    parts, first = count - single, single
    for part in range(1, parts + 1) if trips > single else ():
        share = part / parts
        end = (
            round(single * (trips / single) ** share)
            if may_leave
            else single + round((trips - single) * share)
        )
        if end > first:
            # Off the middle by turns, so that a test of a remainder sees several kinds of round.
            middle = (first + end - 1) // 2
            yield (
                first,
                min(middle + (part - middle) % min(max((end - first) // 8, 2), 7), end - 1),
                end,
            )
            first = end
