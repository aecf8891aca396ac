"""Request, grant, release: all that the runtime knows of scheduling and learning."""

import operator
import time
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import perf_counter

from hetsched.broker.power import Power
from hetsched.core.jobs import Grant, Job
from hetsched.core.policies import find_policy
from hetsched.core.policy import Policy
from hetsched.core.records import Run
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import PIECES, Cost, Device, Option, Work
from hetsched.history.recorder import Recorder
from hetsched.history.records import Session, Shape
from hetsched.predict.link import Link
from hetsched.predict.predictor import MAX_SHAPES, Predictor

_SHAPES_OF_OTHER_KERNELS = 256
"""Enough to tell how the devices compare, however large the history."""
_LEARN_EVERY, _SHORT_SECONDS, _KNOWN_SAMPLES = 13, 300e-6, 3
"""Of short runs that bring no news, one in so many is learned from, though all are recorded.
Learning takes as long as a tiny launch. A prime, so that no cycle of kernels hides one of them."""
_SURPRISE, _NOISE_SECONDS = 2.0, 20e-6
"""A run is news if it is off by that factor, and by more than this."""
_REPORTED_RUNS = 5000
"""Kept for `Runtime.report`. They take about 2 MB, and a page with more is slow to zoom."""
_KERNEL_SECONDS = operator.attrgetter("kernel_seconds")


class LocalBroker:
    """The scheduler, the predictor and the history, in this process.

    Each event returns the grants that follow from it. Except for `read_history` and
    `close`, the caller must not call two methods at once.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        policy: str | type[Policy],
        folder: Path,
        in_place: Sequence[str],
    ) -> None:
        self._policy = find_policy(policy, devices)
        self.predictor = Predictor(devices)
        self.scheduler = Scheduler(devices, self._policy, self.predictor)
        self.power = Power()
        self.scheduler.view.watts = self.power.watts
        for device in devices if self._policy.needs_watts else ():
            self.power.add_device(device)
        self.epoch = perf_counter()
        name = policy if isinstance(policy, str) else f"{policy.__module__}:{policy.__qualname__}"
        self.recorder = Recorder(
            folder, Session(uuid.uuid4().hex, time.time(), name, tuple(devices), tuple(in_place))
        )
        self.expect, self.has_run = self.predictor.expect, self.predictor.has_run
        self.modelled = self.predictor.priors.sizes
        self.wake_at: float | None = None
        """When to call `wake` if nothing else happens first."""
        self.recent = deque[Run](maxlen=_REPORTED_RUNS)
        self._known_kernels: set[str] = set()
        self._until_sample = 0
        for key, copies in self.recorder.copies().items():
            self.predictor.links[key] = Link(copies)

    def request(self, job: Job, after: Iterable[Job], now: float) -> list[Grant]:
        self.scheduler.submit(job, after, now)
        return self._decide(now)

    def request_all(self, jobs: Iterable[Job]) -> list[Grant]:
        """Independent jobs that are to be planned together."""
        for job in jobs:
            self.scheduler.submit(job, (), perf_counter())
        return self.wake()

    def enqueued(self, job: Job) -> list[Grant]:
        self.scheduler.enqueued(job, now := perf_counter())
        return self._decide(now)

    def finish(self, job: Job, now: float, runs: Sequence[Run]) -> None:
        """Jobs end in batches, so this decides nothing: call `wake` after the last."""
        grant = job.grant
        self.scheduler.finish(job, now)
        if not runs or grant is None or grant.device is None:
            return
        id = grant.device.id
        if self.power.watts:
            self.power.worked(id, runs[-1].end - runs[0].start, now)
        sample = runs[self._until_sample :: _LEARN_EVERY]
        self._until_sample = (self._until_sample - len(runs)) % _LEARN_EVERY
        longest = max(runs, key=_KERNEL_SECONDS)
        news = [] if _is_routine(runs[0], grant.costs[id].samples) else [runs[0]]
        news += [] if longest is runs[0] or _is_routine(longest, _KNOWN_SAMPLES) else [longest]
        for run in {run.job: run for run in (*news, *sample)}.values() if news else sample:
            self.learn(run, id)
        self.record(runs, id)

    def release(self, job: Job, now: float, run: Run | None) -> list[Grant]:
        self.finish(job, now, [run] if run else [])
        return self._decide(now)

    def hand_back(self, job: Job) -> list[Grant]:
        self.scheduler.hand_back(job, perf_counter())
        return self.wake()

    def refresh(self, jobs: Iterable[Job]) -> list[Grant]:
        now = perf_counter()
        for job in jobs:
            self.scheduler.refresh(job, now)
        return self.wake()

    def add_device(self, device: Device) -> None:
        self.recorder.add_device(device)
        self.predictor.add_device(device)
        if self._policy.needs_watts:
            self.power.add_device(device)
        self.scheduler.add_device(device, perf_counter())

    def remove_device(self, id: str) -> None:
        self.scheduler.remove_device(id, perf_counter())

    def wake(self) -> list[Grant]:
        return self._decide(perf_counter())

    def give_up(self) -> None:
        """Until `forget_jobs`, nothing more will start. Others need not wait for that."""

    def forget_jobs(self) -> None:
        """Start afresh, after an exception may have cut an event short."""
        devices = list(self.scheduler.view.devices.values())
        self.scheduler, self.wake_at = Scheduler(devices, self._policy, self.predictor), None
        self.scheduler.view.watts = self.power.watts

    def use_policy(self, policy: str) -> None:
        """Only while no job is pending."""
        self._policy = find_policy(policy, devices := list(self.scheduler.view.devices.values()))
        for device in devices if self._policy.needs_watts else ():
            self.power.add_device(device)
        self.forget_jobs()

    def price(self, work: Work, device: Device, option: Option) -> Cost:
        return self.predictor.price(work, device, option)

    def read_history(self, kernels: Iterable[str]) -> list[Shape]:
        """Fetch what `restore` needs for these kernels. This is the slow half."""
        new = [kernel for kernel in kernels if kernel not in self._known_kernels]
        if not new:
            return []
        others = [] if self._known_kernels else self.recorder.shapes(None, _SHAPES_OF_OTHER_KERNELS)
        self._known_kernels.update(new)
        return self.recorder.shapes(new, 4 * MAX_SHAPES) + others

    def forget_kernels(self) -> None:
        """Their history is read again when they are next asked for."""
        self._known_kernels.clear()

    def restore(self, shapes: Iterable[Shape]) -> None:
        for shape in shapes:
            if shape.recent:
                self.predictor.restore(
                    shape.work, shape.device, shape.variant, shape.recent, shape.runs
                )

    def close(self) -> None:
        self.recorder.close()

    def learn(self, run: Run, device: str) -> None:
        overhead = (run.end - run.start) / run.repeats - run.kernel_seconds - run.transfer_seconds
        # After a long kernel the host's caches are cold. That would overprice the short ones.
        overhead *= run.variant != PIECES and run.kernel_seconds < _SHORT_SECONDS
        self.predictor.observe(run.work, run.device, run.variant, run.kernel_seconds)
        if (
            not 1 / _SURPRISE
            < (run.kernel_seconds + _NOISE_SECONDS) / (run.predicted_seconds + _NOISE_SECONDS)
            < _SURPRISE
        ):
            self.scheduler.decisions.doubt(run.work, device)
        if run.kernel_seconds:
            self.predictor.observe_costs(
                run.device, run.moved_bytes, run.transfer_seconds, overhead
            )

    def record(self, runs: Sequence[Run], device: str) -> None:
        self.recent += runs
        self.recorder.record(*runs)

    def _decide(self, now: float) -> list[Grant]:
        grants = self.scheduler.decide(now)
        self.wake_at = self.scheduler.wake_at
        return grants


def _is_routine(run: Run, samples: int) -> bool:
    """Short, well known, and as long as was expected."""
    seconds, expected = run.kernel_seconds, run.predicted_seconds
    near = expected / _SURPRISE - _NOISE_SECONDS < seconds < expected * _SURPRISE + _NOISE_SECONDS
    return (
        near and 0 < seconds < _SHORT_SECONDS and samples >= _KNOWN_SAMPLES and not run.moved_bytes
    )
