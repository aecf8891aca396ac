"""A simulated clock and simulated devices around the real scheduler."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hetsched.core import chains
from hetsched.core.fleet import Fleet
from hetsched.core.jobs import Grant, Job
from hetsched.core.policy import Policy
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Demand, Option, Pricer, Work
from hetsched.predict.predictor import Predictor
from hetsched.replay.arrays import Arrays
from hetsched.replay.scenario import DrawnPhase, overhead
from hetsched.replay.workload import JobSpec, Machine, is_fleet


class Placed(NamedTuple):
    """One job in a simulated schedule. Moments are seconds since the first batch began."""

    work: Work
    batch: int
    device: str
    arrival: float
    start: float
    end: float
    seconds: float
    """Kernel and copies."""
    predicted_seconds: float
    measured: bool
    """False if the job never ran on this device, so that its time is itself a prediction."""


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

    def present_options(self) -> tuple[Option, ...]:
        return tuple(
            Option(id, self.simulator.bytes_to_move(self.spec, machine))
            for id, machine in self.simulator.offered()
            if machine.device.key in self.times
        )

    def is_at_home(self, device: str) -> bool:
        machine = self.simulator.machines[device]
        return machine.device.key in self.times and not self.simulator.bytes_to_move(
            self.spec, machine
        )

    def demand(self) -> Demand:
        options = self.present_options()
        written = sum(use.nbytes for use in self.spec.uses if use.array and use.written)
        if written and len(options) > 1:
            options = self.simulator.with_lookahead(self, options, written)
        return Demand(self.work, options)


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
        devices = [machine.device for machine in machines]
        self.has_queues = not is_fleet(machines)
        self._scheduler = (Scheduler if self.has_queues else Fleet)(devices, policy, pricer)
        self._free_at = dict.fromkeys(self.machines, 0.0)
        self._pricer, self._learner = pricer, learner
        self._in_place = {m.device.key: m.in_place for m in machines}
        self._arrays = Arrays()
        self._ids = itertools.count()
        self._batch = -1
        self._running: list[tuple[float, int, _Job, Machine, int, float]] = []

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
        left = len(jobs)
        while left:
            arrival = events[-1][0] if events else math.inf
            end = self._running[0][0] if self._running else math.inf
            now = self.now = min(arrival, end, scheduler.wake_at or math.inf)
            assert now < math.inf, "jobs wait, but nothing runs"
            while self._running and self._running[0][0] <= now:
                self._finish(*heapq.heappop(self._running)[2:])
                left -= 1
            while events and events[-1][0] <= now:
                subject = events.pop()[1]
                if isinstance(subject, Machine):
                    scheduler.add_device(subject.device, now)
                else:
                    subject.arrival = now
                    scheduler.submit(subject, [jobs[i] for i in subject.spec.after], now)
            while grants := scheduler.decide(now):
                for grant in grants:
                    self._start(grant)
                if not any(grant.job.pipelined for grant in grants):
                    break
        for _, subject in events:
            if isinstance(subject, Machine):
                scheduler.add_device(subject.device, self.now)

    def _start(self, grant: Grant) -> None:
        job, device = grant.job, grant.device
        assert isinstance(job, _Job) and device is not None
        spec, machine, recorded = job.spec, self.machines[device.id], job.spec.recorded
        moved = self.bytes_to_move(spec, machine)
        copies = machine.transfer_seconds(moved)
        if recorded is not None and (recorded.key, recorded.moved_bytes) == (device.key, moved):
            copies = recorded.transfer_seconds
        self._arrays.ran(spec.uses, machine)
        seconds = job.times[device.key] + copies
        # Behind another launch, its copies overlap that one's kernel.
        start = max(self.now, self._free_at[device.id])
        ready = max(self.now + copies, start)
        end = self._free_at[device.id] = ready + job.times[device.key] + overhead(spec, machine)
        heapq.heappush(self._running, (end, job.id, job, machine, moved, copies))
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
        self._scheduler.finish(job, self.now)
