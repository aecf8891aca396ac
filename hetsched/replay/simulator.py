"""A simulated clock and simulated devices around the real scheduler."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hetsched.core import chains
from hetsched.core.division import Terms
from hetsched.core.fleet import Fleet
from hetsched.core.jobs import Grant, Job
from hetsched.core.policy import BUDGET_SECONDS, Policy
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import PIECES, Demand, Option, Pricer
from hetsched.predict.predictor import Predictor
from hetsched.replay.arrays import Arrays
from hetsched.replay.placed import Placed, PlacedPieces
from hetsched.replay.scenario import DrawnPhase, overhead
from hetsched.replay.workload import JobSpec, Machine, is_fleet

_GROUPS = 1024
"""Of a job that divides. Traces and tables do not say how many it has."""


class _Job(Job):
    def __init__(
        self, simulator: "Simulator", id: int, spec: JobSpec, seconds: dict[str, float]
    ) -> None:
        super().__init__(id, spec.priority)
        self.simulator = simulator
        self.spec, self.work = spec, spec.timing.work
        self.times = seconds
        # Kernel launches share a queue, as they do live. Functions and programs do not.
        self.pipelined = self.eager = simulator.has_queues and bool(self.work.global_size)
        self.allowed = tuple(seconds)
        self.likeness = self.work, self.allowed
        self.arrival = 0.0
        if spec.divides:
            self.piece_seconds = max(machine.overhead for _, machine in simulator.offered())

    def present_options(self) -> tuple[Option, ...]:
        simulator, spec = self.simulator, self.spec
        return tuple(
            Option(
                id,
                simulator.bytes_to_move(spec, machine),
                needs=spec.needs and spec.needs_on(machine.device, [*simulator.machines.values()]),
            )
            for id, machine in simulator.offered()
            if machine.device.key in self.times
        )

    def is_at_home(self, device: str) -> bool:
        machine = self.simulator.machines[device]
        return machine.device.key in self.times and not self.simulator.bytes_to_move(
            self.spec, machine
        )

    def piece_options(self) -> tuple[Option, ...]:
        return self.present_options()

    def terms(self, devices: Sequence[str], at_stake: float) -> Terms:
        return Terms(_GROUPS, dict.fromkeys(devices, 1), dict.fromkeys(devices, 0.0))

    def helper(self, device: str, priority: int) -> Job:
        return _Helper(self, device, priority)

    def demand(self) -> Demand | None:
        if self.split is not None and not self.split.division.left:
            return None
        options = self.present_options()
        written = sum(use.nbytes for use in self.spec.uses if use.array and use.written)
        if written and len(options) > 1:
            options = self.simulator.with_lookahead(self, options, written)
        return Demand(self.work, options)


class _Helper(Job):
    is_helper = True

    def __init__(self, job: _Job, device: str, priority: int) -> None:
        super().__init__(job.id, priority)
        self.job, self.work, self.allowed = job, job.work, (device,)

    def demand(self) -> Demand:
        return Demand(self.work, (Option(self.allowed[0], variant=PIECES),))


@dataclass(slots=True)
class _Turn:
    """A device's grant to run pieces of `job`."""

    grant: Grant
    job: _Job
    machine: Machine
    seconds: float
    """That the whole job would take there, with its copies."""
    groups: int = 0


class Simulator:
    """Runs batches one after another under one policy. `learner`, if any, sees each run end."""

    def __init__(
        self,
        machines: Sequence[Machine],
        policy: type[Policy],
        pricer: Pricer,
        learner: Predictor | None,
    ) -> None:
        self.machines = {machine.device.id: machine for machine in machines}
        self.schedule: list[Placed] = []
        self.now = 0.0
        self.missed_deadlines = 0
        self.heeds_deadlines = True
        """If not, they are counted but kept from the policy."""
        devices = [machine.device for machine in machines]
        self.has_queues = not is_fleet(machines)
        self._scheduler = (Scheduler if self.has_queues else Fleet)(devices, policy, pricer)
        if policy.needs_watts:
            self._scheduler.view.watts = {id: m.busy_watts for id, m in self.machines.items()}
        self._free_at = dict.fromkeys(self.machines, 0.0)
        self._pricer, self._learner = pricer, learner
        self._in_place = {m.device.key: m.in_place for m in machines}
        self._arrays = Arrays()
        self._ids = itertools.count()
        self._batch = -1
        self._running: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        """A heap of what is to be called, and when."""
        self._order = itertools.count()
        self._left = 0

    def run_batch(self, phases: Sequence[DrawnPhase]) -> float:
        """Return the batch's makespan."""
        began = self.now
        self._batch += 1
        self._arrays = Arrays()
        for drawn in phases:
            self.now += drawn.phase.pause
            self._run_phase(drawn)
        return self.now - began

    def offered(self) -> Iterable[tuple[str, Machine]]:
        """Every device, or one of each pool."""
        if isinstance(self._scheduler, Fleet):
            return ((id, self.machines[id]) for id in self._scheduler.pools)
        return self.machines.items()

    def bytes_to_move(self, spec: JobSpec, machine: Machine) -> int:
        if not spec.uses:
            return 0
        nbytes = self._arrays.bytes_to_move(spec.uses, machine)
        if spec.recorded is not None and self._in_place.get(spec.recorded.key) == machine.in_place:
            nbytes += spec.recorded.unexplained_bytes
        return max(nbytes, 0)

    def with_lookahead(
        self, job: _Job, options: Sequence[Option], nbytes: int
    ) -> tuple[Option, ...]:
        machines = self.machines
        copying = {id: m.transfer_seconds(nbytes * (not m.in_place)) for id, m in self.offered()}
        return chains.with_lookahead(
            options,
            chains.following(job),
            lambda work, id: self._pricer.price(work, machines[id].device, Option(id)).seconds,
            copying,
        )

    def _run_phase(self, drawn: DrawnPhase) -> None:
        scheduler, began = self._scheduler, self.now
        jobs = [
            _Job(self, next(self._ids), *pair)
            for pair in zip(drawn.phase.jobs, drawn.seconds, strict=True)
        ]
        events: list[tuple[float, _Job | Machine]] = [
            (began + job.spec.arrival, job) for job in jobs
        ]
        for id, machine in self.machines.items():
            if machine.device.key in drawn.phase.late_devices:
                scheduler.remove_device(id, began)
                events.append((began + drawn.phase.late_devices[machine.device.key], machine))
        events.sort(key=lambda event: event[0])
        events.reverse()
        self._left = len(jobs)
        while self._left:
            arrival = events[-1][0] if events else math.inf
            end = self._running[0][0] if self._running else math.inf
            now = self.now = min(arrival, end, scheduler.wake_at or math.inf)
            assert now < math.inf, "jobs wait, but nothing runs"
            while self._running and self._running[0][0] <= now:
                *_, action, args = heapq.heappop(self._running)
                action(*args)
            while events and events[-1][0] <= now:
                subject = events.pop()[1]
                if isinstance(subject, Machine):
                    scheduler.add_device(subject.device, now)
                else:
                    subject.arrival = now
                    if self.heeds_deadlines and subject.spec.deadline < math.inf:
                        subject.deadline = now + subject.spec.deadline
                    scheduler.submit(subject, [jobs[i] for i in subject.spec.after], now)
            while grants := scheduler.decide(now):
                for grant in grants:
                    self._start(grant)
                if not any(grant.job.pipelined or grant.job.split for grant in grants):
                    break
        for _, subject in events:
            if isinstance(subject, Machine):
                scheduler.add_device(subject.device, self.now)

    def _start(self, grant: Grant) -> None:
        job, device = grant.job, grant.device
        if job.split is not None:
            return self._start_turn(grant)
        assert isinstance(job, _Job) and device is not None
        spec, machine, recorded = job.spec, self.machines[device.id], job.spec.recorded
        moved = self.bytes_to_move(spec, machine)
        copies = machine.transfer_seconds(moved)
        if recorded is not None and (recorded.key, recorded.moved_bytes) == (device.key, moved):
            copies = recorded.transfer_seconds
        self._arrays.ran(spec.uses, machine)
        seconds = job.times[device.key] + copies
        # Behind another launch, its copies overlap that one's kernel.
        start = max(self.now, self._free_at[device.id] * job.pipelined)
        ready = max(self.now + copies, start)
        end = ready + job.times[device.key] + overhead(spec, machine)
        self._free_at[device.id] = end if job.pipelined else 0.0
        heapq.heappush(self._running, (end, job.id, self._finish, (job, machine, moved, copies)))
        if job.pipelined:
            self._scheduler.enqueued(job, self.now)
        predicted = grant.costs[device.id].prediction.seconds
        measured = device.key not in spec.timing.predicted
        self.schedule.append(
            Placed(
                spec.timing.work,
                self._batch,
                device.id,
                job.arrival,
                start,
                end,
                seconds,
                predicted,
                measured,
            )
        )

    def _finish(self, job: _Job, machine: Machine, moved: int, copies: float) -> None:
        if self._learner is not None:
            key = machine.device.key
            self._learner.observe(job.spec.timing.work, key, "", job.times[key])
            self._learner.observe_costs(key, moved, copies, overhead(job.spec, machine))
        self._end(job)

    def _end(self, job: Job) -> None:
        self._scheduler.finish(job, self.now)
        if isinstance(job, _Job):
            self._left -= 1
            self.missed_deadlines += self.now > job.arrival + job.spec.deadline

    # Jobs that are split

    def _start_turn(self, grant: Grant) -> None:
        if grant.device is None:
            return self._end(grant.job)
        job = grant.job.job if isinstance(grant.job, _Helper) else grant.job
        assert isinstance(job, _Job)
        machine = self.machines[grant.device.id]
        copies = machine.transfer_seconds(self.bytes_to_move(job.spec, machine))
        self._next_piece(_Turn(grant, job, machine, job.times[machine.device.key] + copies), None)

    def _next_piece(self, turn: _Turn, last: range | None) -> None:
        scheduler, split, id = self._scheduler, turn.job.split, turn.machine.device.id
        assert split is not None and isinstance(scheduler, Scheduler)
        division, holder, pace = split.division, turn.grant.job, turn.seconds / _GROUPS
        if last is not None:
            division.done(id, last, len(last) * pace)
            turn.groups += len(last)
        is_due = holder.is_helper and self.now - turn.grant.time > BUDGET_SECONDS
        pauses = is_due and scheduler.is_contended and division.may_pause(id)
        if not pauses and (piece := division.take(id, self.now)) is not None:
            end = self.now + len(piece) * pace + turn.machine.overhead
            order = -next(self._order)  # unlike any job's id
            return heapq.heappush(self._running, (end, order - 1, self._next_piece, (turn, piece)))
        if turn.groups:
            self._note_turn(turn, not division.left and not division.taking)
        if holder.is_helper and not pauses:
            self._end(holder)
        else:
            scheduler.hand_back(holder, self.now)

    def _note_turn(self, turn: _Turn, is_last: bool) -> None:
        job, device, share = turn.job, turn.machine.device, turn.groups / _GROUPS
        if self._learner is not None:
            self._learner.observe(job.work, device.key, PIECES, job.times[device.key])
        if is_last:
            self._arrays.ran(job.spec.uses, turn.machine)
        predicted = turn.grant.costs[device.id].prediction.seconds
        times = (job.arrival, turn.grant.time, self.now, share * turn.seconds, share * predicted)
        measured = device.key not in job.spec.timing.predicted
        entry = PlacedPieces(job.work, self._batch, device.id, *times, measured)
        entry.share, entry.is_last = share, is_last
        self.schedule.append(entry)
