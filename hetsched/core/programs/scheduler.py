"""Starts programs in turn, with a reservation in each pool for the first that must wait.

It counts units and does not name them, so a decision costs the same on a machine of any size.
"""

import random
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.core import turns
from hetsched.core.policy import Policy
from hetsched.core.programs.pools import Pools, Units
from hetsched.core.programs.search import MOVE_STEPS, search
from hetsched.core.values import Device, Prediction

HORIZON = 128
"""So many are looked at for filling in, and planned one by one. It bounds a decision's cost."""
_MOVES, _MOVES_AFTER_NEWS, _LEAST_MOVES = 600, 20, 5
"""Of a search, for each program: once no more come, to mend a plan, and to beat the plain rule."""
_FIRST_STEPS, _STEPS_EACH = 8_000_000, 40
"""What planning may cost: some seconds at first, and then less for each program than the rest of
its handling. One plan takes at most a quarter of what is left."""
_SURPRISE = 0.1
"""A program that is off its time by this share makes a plan stale."""


class Way(NamedTuple):
    """One way to run a program."""

    device: Device
    """Whose speed it has."""
    units: Units


@dataclass(slots=True, eq=False)
class Program:
    id: int
    ways: tuple[Way, ...]
    kernel: Hashable
    """A run of it may change the predictions of the others with this."""
    likeness: Hashable
    """Equal for programs with equal ways and predictions."""
    arrival: float = 0.0
    planned: int | None = None
    """One of its ways."""


_Choice = tuple[int, Units, float]
"""A way's position and units, with the longest that it may take."""


@dataclass(slots=True, eq=False)
class _Group:
    programs: OrderedDict[Program, None] = field(default_factory=OrderedDict)
    times: Sequence[Prediction] = ()
    choices: Sequence[_Choice] = ()
    """The quickest is first."""
    delay: float = 0.0

    @property
    def entry(self) -> "tuple[float, int, Program, _Group]":
        first = next(iter(self.programs))
        return first.arrival + self.delay, first.id, first, self


class _Ahead(NamedTuple):
    """What the earlier programs that must wait have claimed of each pool."""

    reserved: dict[int, tuple[float, int]]
    """When the first wants its units, and how many it leaves over then."""
    seconds: dict[int, float]
    """For how long those that had a choice will fill it."""


class ProgramScheduler:
    """Report events with `submit` and `finish`, and then call `decide`."""

    def __init__(
        self,
        sizes: Sequence[int],
        policy: type[Policy],
        predict: Callable[[Program, Device], Prediction],
    ) -> None:
        self._pools, self._policy, self._predict = Pools(sizes), policy, predict
        self._groups: dict[Hashable, dict[Hashable, _Group]] = {}
        """By kernel and likeness."""
        self._line: list[tuple[float, int, Program, _Group]] = []
        """The first of each group, in turn."""
        self._plan: list[Program] = []
        """All that wait, or none."""
        self._waiting = self._with_choice = self._planned_for = 0
        self._is_stale = self._was_closed = False
        self._arrivals, self._rng, self._steps = turns.Arrivals(), random.Random(0), _FIRST_STEPS

    def submit(self, program: Program, now: float) -> None:
        program.arrival = now
        self._arrivals.add(now, not self._waiting and not self._pools.running)
        groups = self._groups.setdefault(program.kernel, {})
        group = groups.get(program.likeness) or groups.setdefault(program.likeness, _Group())
        group.programs[program] = None
        if len(group.programs) == 1:
            self._enter(group)
        self._waiting += 1
        self._with_choice += len(program.ways) > 1
        self._steps += _STEPS_EACH
        self._plan, self._is_stale = [], True

    def finish(self, program: Program, now: float, has_taught: bool) -> None:
        start, end, _ = self._pools.give_back(program.id)
        self._is_stale |= abs(end - now) > _SURPRISE * (now - start)
        for group in self._groups.get(program.kernel, {}).values() if has_taught else ():
            del self._line[bisect_left(self._line, group.entry[:2])]
            self._enter(group)

    def decide(self, now: float) -> list[tuple[Program, Way, Prediction]]:
        """Those that start now."""
        started: list[tuple[Program, Way, Prediction]] = []
        free, ahead, at = self._pools.free, _Ahead({}, {}), 0
        if not self._waiting or not any(free):
            return started
        self._pools.put_off_overdue(now)
        if self._policy.end_weight is not None:
            self._renew_plan(now)
        plan, line = self._plan, self._line
        choices: Sequence[_Choice]
        while at < min(len(plan or line), HORIZON):
            if plan:
                group = self._group_of(program := plan[at])
                choices = [own for own in group.choices if program.planned in (None, own[0])]
            else:
                _, _, program, group = line[at]
                choices = group.choices
            if (way := self._way_now(group, choices, now, ahead)) is None:
                at += 1
                if self._policy.fills_in:
                    continue
                break
            started.append((program, program.ways[way], group.times[way]))
            self._start(program, group, way, now, ahead)
            del plan[at : at + 1]
            if not any(free):
                break
        return started

    def _way_now(
        self, group: _Group, choices: Sequence[_Choice], now: float, ahead: _Ahead
    ) -> int | None:
        """If it is to wait, it reserves its pool, unless an earlier program has."""
        pools, reserved, found, blocked = self._pools, ahead.reserved, None, []
        for way, units, high in choices:
            for pool, count in units:
                if count > pools.free[pool] or (
                    (own := reserved.get(pool)) and count > own[1] and now + high > own[0]
                ):
                    blocked.append((way, units))
                    break
            else:
                found = way
                break
        if found is not None and not (blocked and self._policy.waits_for_faster):
            return found
        if len(choices) == 1 and blocked[0][1][0][0] in reserved:
            return None
        ends = []
        for way, units in blocked:
            start = max(now, *(pools.ready_at(*own) for own in units))
            seconds = group.times[way].seconds
            ends.append(
                (start + ahead.seconds.get(units[0][0], 0.0) + seconds, start, seconds, units)
            )
        end, start, seconds, units = min(ends)
        if found is not None and now + group.times[found].seconds <= end:
            return found
        main, width = units[0]
        share = width * len(group.programs) / pools.sizes[main]
        ahead.seconds[main] = ahead.seconds.get(main, 0.0) + seconds * share
        for pool, count in units if main not in reserved else ():
            if pool not in reserved and (pool == main or count > pools.free[pool]):
                reserved[pool] = start, pools.free_at(pool, start) - count
        return None

    def _start(self, program: Program, group: _Group, way: int, now: float, ahead: _Ahead) -> None:
        reserved = ahead.reserved
        units, time = program.ways[way].units, group.times[way]
        self._pools.take(program.id, now, now + time.seconds, units)
        for pool, count in units:
            if (own := reserved.get(pool)) and now + time.high > own[0]:
                reserved[pool] = own[0], own[1] - count
        del self._line[bisect_left(self._line, group.entry[:2])], group.programs[program]
        self._waiting -= 1
        self._with_choice -= len(program.ways) > 1
        if group.programs:
            return insort(self._line, group.entry)
        del self._groups[program.kernel][program.likeness]
        if not self._groups[program.kernel]:
            del self._groups[program.kernel]

    def _group_of(self, program: Program) -> _Group:
        return self._groups[program.kernel][program.likeness]

    def _enter(self, group: _Group) -> None:
        first = next(iter(group.programs))
        times = group.times = [self._predict(first, way.device) for way in first.ways]
        order = sorted(range(len(times)), key=lambda way: times[way].seconds)
        group.choices = [(way, first.ways[way].units, times[way].high) for way in order]
        width = group.choices[0][1][0][1]
        group.delay = turns.delay(self._policy.passing, times[order[0]].seconds, width)
        insort(self._line, group.entry)

    # Planning

    def _renew_plan(self, now: float) -> None:
        """While programs keep coming, a plan only chooses their ways. Then it also orders them."""
        count, is_closed = self._waiting, not self._arrivals.go_on(now)
        has_shrunk = self._planned_for > HORIZON and 2 * count <= self._planned_for
        if not (self._is_stale or has_shrunk or is_closed != self._was_closed):
            return
        keeps_order = is_closed and self._was_closed and self._plan and not has_shrunk
        self._is_stale, self._was_closed = False, is_closed
        if count > HORIZON and keeps_order:
            return
        steps = count * (MOVE_STEPS + 2 * count // len(self._pools.sizes)) + len(
            self._pools.running
        )
        wanted = _MOVES if is_closed and not keeps_order else _MOVES_AFTER_NEWS
        moves = min(wanted, self._steps // 4 // steps) if count <= HORIZON else 0
        searches = moves >= _LEAST_MOVES and self._with_choice
        orders = is_closed and self._policy.end_weight and self._steps > count
        if count < 2 or not (searches or orders):
            self._plan = []
            return
        if not keeps_order:
            self._plan = self._in_turn(now, bool(orders))
        self._planned_for, plan = count, self._plan
        self._steps -= count + moves * steps * bool(searches)
        if not searches:
            for program in plan:
                program.planned = None
            return
        rows, ways = [], []
        for program in plan:
            group = self._group_of(program)
            pairs = zip(program.ways, group.times, strict=True)
            rows.append([(*way.units[0], time.seconds) for way, time in pairs])
            ways.append(group.choices[0][0] if program.planned is None else program.planned)
        weight = self._policy.end_weight if is_closed else None
        found = search(rows, ways, self._pools.releases(now), weight, moves * count, self._rng)
        self._plan = [plan[i] for i, _ in found]
        for i, way in found:
            plan[i].planned = way

    def _in_turn(self, now: float, for_early_end: bool) -> list[Program]:
        pairs = [(program, group) for *_, group in self._line for program in group.programs]
        pairs.sort(key=lambda pair: pair[0].arrival + pair[1].delay)
        if not for_early_end:
            return [program for program, _ in pairs]
        sizes, jobs = self._pools.sizes, []
        pools = {way.units[0][0] for _, _, first, _ in self._line for way in first.ways}
        size, releases = sum(sizes[pool] for pool in pools), self._pools.releases(now)
        busy = sum(seconds * count for pool in pools for seconds, count in releases[pool])
        for _, group in pairs:
            way, units, _ = group.choices[0]
            jobs.append((group.times[way].seconds, units[0][1] / size))
        last = max(own[-1][0] for own in releases)
        return [pairs[i][0] for i in turns.for_early_end(jobs, busy / size, last)]
