"""Which job goes to which kind of node, with what limit, and which are handed over now."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from hetsched.commands.job import CommandJob
from hetsched.commands.queue.slurm.flights import Flight
from hetsched.commands.queue.slurm.kinds import Kind, Way, ways_of
from hetsched.commands.queue.slurm.room import Pool, Room, Rooms, pool_of
from hetsched.commands.queue.slurm.rules import Rules
from hetsched.commands.queue.slurm.timing import Timing, guessed_limit
from hetsched.core import turns
from hetsched.core.policies.throughput import Throughput
from hetsched.core.programs.plan import Planned, Waiting, plan
from hetsched.core.programs.scheduler import HORIZON
from hetsched.core.values import Cost, format_seconds
from hetsched.errors import DeviceError, HetschedError
from hetsched.history.jobs import Entry

_COLD_MOVES, _WARM_MOVES = 150, 25
"""Of the search, for each job: if most are new to it, and to mend the last plan."""
_UNTIMED_NEED, _UNSTEADY_FACTOR = 86400.0, 10.0
"""A job keeps off partitions that allow it less: a day, or once timed this multiple of its time."""
_HOPE = 0.5
"""One job of a program is taken to need this share of its best time on a kind that it has not
tried, so that each kind is tried once."""


class Job(CommandJob):
    entry: Entry
    planned: tuple[float, str] | None = None
    """Its start and its kind in the last plan."""


class Choice(NamedTuple):
    way: Way
    cost: Cost
    limit: float
    is_guess: bool

    @property
    def pool(self) -> Pool:
        return self.way.kind.id, bool(self.way.cards)

    @property
    def width(self) -> int:
        return self.way.cards or self.way.cores


class Plan(NamedTuple):
    due: list[tuple[Job, str, str]]
    """To hand over now, or to move: with the kinds' ids, and the reasons."""
    hopeless: list[tuple[Entry, str]]
    expected: dict[int, tuple[float, float, str, str]]
    by_kind: dict[int, dict[str, str]]


class Planner:
    def __init__(self, timing: Timing, rules: Rules, job_of: Callable[[Entry], Job]) -> None:
        self._timing, self._rules, self._job_of = timing, rules, job_of
        self.kinds: Sequence[Kind] = ()
        self.rooms = Rooms()

    def choices(self, job: Job, now: float) -> tuple[list[Choice], dict[str, str]]:
        """Also why each other kind is left out. Raises if there is none."""
        entry, timeout, rules = job.entry, job.request.timeout or math.inf, self._rules
        ways, out = ways_of(self.kinds, job.request)
        refused = {w.kind.id: text for w in ways if (text := rules.refusal(entry, w.kind, now))}
        if not (ways := [way for way in ways if way.kind.id not in refused]):
            raise DeviceError(
                f"It was rejected by Slurm: {' '.join(dict.fromkeys(refused.values()))}"
            )
        out |= {id: f"Slurm rejects it: {text}" for id, text in refused.items()}
        job.work = self._timing.work(job)
        costs = [self._timing.price(job, way.kind.device) for way in ways]
        full = min(timeout, max(rules.limit(entry, way.kind) for way in ways))
        timed = [cost.prediction.high for cost in costs if cost.samples] or [job.request.time or 0]
        need = timeout if job.request.timeout else _UNSTEADY_FACTOR * max(timed) or _UNTIMED_NEED
        found = []
        for way, cost in zip(ways, costs, strict=True):
            guess, most = guessed_limit(cost), rules.limit(entry, way.kind)
            if entry.attempt > 1:
                guess = full
            if most < min(guess or need, full):
                out[way.kind.id] = f"its limit of {format_seconds(most)} may be too short"
            else:
                limit = min(guess or most, timeout, most)
                found.append(Choice(way, cost, limit, limit < full))
        return found, out

    def plan(self, ready: Sequence[Entry], flights: Collection[Flight], now: float) -> Plan:
        """`ready` are in order of urgency."""
        result = Plan([], [], {}, {})
        pending = sorted((f for f in flights if f.is_pending), key=lambda f: f.handed.when)
        committed = {flight.entry.id: flight for flight in pending}
        jobs: dict[Job, list[Choice]] = {}
        for job in [*(self._job_of(flight.entry) for flight in pending), *self._sample(ready)]:
            flight = committed.get(job.id)
            try:
                choices, out = self.choices(job, now)
            except HetschedError as error:
                result.hopeless.extend([] if flight else [(job.entry, str(error))])
                continue
            result.by_kind[job.id] = {id: f"it cannot go there: {why}" for id, why in out.items()}
            if flight is None or any(choice.pool == pool_of(flight) for choice in choices):
                jobs[job] = choices
        widest = Counter[Pool]()
        for choice in (choice for choices in jobs.values() for choice in choices):
            widest[choice.pool] = max(widest[choice.pool], choice.width)
        rooms = {pool: self.rooms.of(pool, flights, width, now) for pool, width in widest.items()}
        order = sorted(jobs, key=lambda job: (job.id not in committed, job.planned or (math.inf,)))
        planned = self._lay_out(order, jobs, committed, flights, [*rooms.items()], now)
        spare = {pool: room.spare for pool, room in rooms.items()}
        for job, (way, start, end) in sorted(planned, key=lambda pair: pair[1].start):
            choice, flight = jobs[job][way], committed.get(job.id)
            kind, reason = choice.way.kind, _reason(choice, jobs[job])
            job.planned = start, kind.id
            if flight is not None and pool_of(flight) == choice.pool:
                state = flight.record.reason if flight.record else "None"
                reason = "It is pending in Slurm" + f", for {state}" * (state != "None") + "."
            elif not kind.cores:
                reason = f"None of the nodes of {kind.id} takes jobs now."
            elif spare[choice.pool] >= choice.width or flight:
                result.due.append((job, kind.id, reason))
            spare[choice.pool] -= choice.width * (flight is None)
            if kind.cores:
                result.expected[job.id] = now + start, now + end, kind.id, reason
            for own in jobs[job]:
                room = rooms[own.pool]
                result.by_kind[job.id][own.pool[0]] = _prospect(own, min(room.releases)[0]) + (
                    f". {reason}" * (own is choice and flight is not None)
                )
        return result

    def _sample(self, ready: Sequence[Entry]) -> list[Job]:
        """Of each program in proportion, so that a crowd of one does not take every kind."""
        jobs = [self._job_of(entry) for entry in ready]
        counts, seen = Counter(job.command.kernel for job in jobs), Counter[str]()

        def turn(job: Job) -> tuple[float, float, float]:
            seen[kernel := job.command.kernel] += 1
            return *job.urgency[:2], (seen[kernel] - 1) / counts[kernel]

        return sorted(jobs, key=turn)[:HORIZON]

    def _lay_out(
        self,
        order: Sequence[Job],
        jobs: dict[Job, list[Choice]],
        committed: dict[int, Flight],
        flights: Collection[Flight],
        rooms: Sequence[tuple[Pool, Room]],
        now: float,
    ) -> list[tuple[Job, Planned]]:
        positions = {pool: at for at, (pool, _) in enumerate(rooms)}
        tried = {(flight.handed.work.kernel, flight.handed.device.key) for flight in flights}
        programs = []
        for job in order:
            choices, flight = jobs[job], committed.get(job.id)
            times = [choice.cost.prediction.seconds for choice in choices]
            is_known = any(choice.cost.kernel_samples for choice in choices)
            for at, choice in enumerate(choices if is_known and not job.request.deadline else ()):
                trial = job.work.kernel, choice.way.kind.device.key
                is_its = flight is not None and pool_of(flight) == choice.pool
                if not choice.cost.kernel_samples and (is_its or not (flight or trial in tried)):
                    tried.add(trial)
                    times[at] = _HOPE * min(times)
                    break
            last = pool_of(flight)[0] if flight else job.planned and job.planned[1]
            way = min(range(len(times)), key=lambda at: (choices[at].pool[0] != last, times[at]))
            row = [(positions[c.pool], c.width, t) for c, t in zip(choices, times, strict=True)]
            is_due = now > job.entry.submitted + turns.delay(Throughput.passing, min(times))
            programs.append(Waiting(row, way, flight is not None, job.urgency[:2], is_due, job.id))
        is_cold = 2 * sum(job.planned is None for job in order) > len(order)
        releases, weight = [room.releases for _, room in rooms], Throughput.end_weight or 0.0
        found = plan(programs, releases, weight, _COLD_MOVES if is_cold else _WARM_MOVES)
        return list(zip(order, found, strict=True))


def _time(choice: Choice) -> str:
    seconds = format_seconds(choice.cost.prediction.seconds)
    return f"about {seconds}" if choice.cost.kernel_samples else "an unknown time"


def _reason(chosen: Choice, choices: Sequence[Choice]) -> str:
    others = [own for own in choices if own is not chosen and own.cost.kernel_samples]
    others.sort(key=lambda own: own.cost.seconds)
    rival = "".join(f", against {_time(own)} on {own.pool[0]}" for own in others[:1])
    limit = "no limit" if chosen.limit == math.inf else f"a limit of {format_seconds(chosen.limit)}"
    return f"{chosen.pool[0]}: It takes {_time(chosen)} there{rival}. It gets {limit}."


def _prospect(choice: Choice, wait: float) -> str:
    if not choice.way.kind.cores:
        return "none of its nodes takes jobs now"
    room = f"room is expected in {format_seconds(wait)}" if wait else "it has room"
    return f"it takes {_time(choice)} there, and {room}"
