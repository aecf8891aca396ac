"""Keeping what each run of a command has shown."""

import contextlib
import signal
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cachetools import TTLCache

from hetsched.commands.job import CommandJob
from hetsched.commands.knowledge import PLATFORM, Knowledge, Program
from hetsched.commands.watch import OPENCL
from hetsched.core.values import Device
from hetsched.errors import HetschedError, HetschedWarning
from hetsched.history.outcomes import Outcome, Seen, Usage
from hetsched.history.store import Store

_OUTSIDE_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE)
"""Being ended by one of these says nothing about the device."""
_PROGRAMS, _FRESH_SECONDS = 4096, 10.0
"""Other processes learn too, and the user may prune the history, so what was read goes stale."""


class Lesson(NamedTuple):
    is_timed: bool
    is_plain: bool
    """Its time holds for any device."""
    outputs: set[int]


class Learning:
    def __init__(self, folder: Path, devices: Sequence[Device]) -> None:
        self._store = Store(folder, timeout=2.0)
        self._devices = {device.id: device for device in devices}
        self._ids = {device.key: device.id for device in devices} | {PLATFORM: PLATFORM}
        self._programs: TTLCache[tuple[str, bool], Program] = TTLCache(_PROGRAMS, _FRESH_SECONDS)

    def program(self, job: CommandJob) -> Program:
        key = job.command.kernel, job.request.per_launch
        if (found := self._programs.get(key)) is None:
            outcomes = {}
            with contextlib.suppress(HetschedError):
                outcomes = self._store.outcomes(job.command.kernel)
            found = self._remember(job, outcomes)
        return found

    def known(self, job: CommandJob) -> Knowledge:
        return (program := self.program(job)).of(job.exactly(program.outputs))

    def gist(self, job: CommandJob) -> object:
        """Changes if a run of this job has taught anything about the others of its program."""
        command = job.exactly((program := self.program(job)).outputs)[0]
        return program.outputs, program.of([command]), program.of([command, "another index"])

    def _remember(self, job: CommandJob, outcomes: dict[str, Outcome]) -> Program:
        by_id = {id: outcomes[key] for key, id in self._ids.items() if key in outcomes}
        program = Program(by_id, job.request.per_launch)
        self._programs[job.command.kernel, job.request.per_launch] = program
        return program

    def learn(self, job: CommandJob, was_interrupted: bool) -> Lesson:
        before, usage = self.program(job), job.usage or Usage(0.0)
        outputs = job.command.written() | before.outputs
        known, device = job.known, self._devices.get(job.device.partition(",")[0])
        launched = OPENCL in usage.interfaces if job.launches is None else job.launches > 0
        # Many an OpenCL program that cannot use its device says so, and exits with 0.
        gave_up = OPENCL in usage.interfaces and known.has_launched and not launched
        worked = job.status == 0 and not gave_up and not was_interrupted
        on_card = device is not None and device.kind != "cpu"
        is_bare = not usage.interfaces and not launched
        lesson = Lesson(worked, is_bare or not (on_card or launched), outputs)
        if job.error or was_interrupted or -(job.status or 0) in _OUTSIDE_SIGNALS:
            return lesson
        if known.same:  # kept to its cores, it could not show that it wants as many as before
            usage = usage._replace(cores=max(usage.cores, known.same.cores))
        elif job.request.cpus:
            usage = usage._replace(cores=job.request.cpus)
        is_plain = is_bare and (on_card or bool(known.same and known.same.is_plain))
        about = time.time(), usage, worked, launched, is_plain
        seen = tuple(Seen(command, *about) for command in job.exactly(outputs))
        failed = () if worked else ((seen[-1].command, seen[-1].when),)
        key = PLATFORM if job.request.per_launch or device is None else device.key
        with contextlib.suppress(HetschedError):
            outcome = Outcome(worked, sorted(outputs), failed, seen=seen)
            after = self._remember(job, self._store.add_outcome(job.command.kernel, key, outcome))
            for id in after.blamed.keys() - before.blamed.keys():
                message = (
                    f"{job.command.name} keeps off {id} for a day: {after.blamed[id]}. "
                    f"`hetsched history prune --kernel {job.command.kernel}` forgets this."
                )
                warnings.warn(message, HetschedWarning, stacklevel=1)
        return lesson
