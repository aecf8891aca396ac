"""Traces: live runs as JSON Lines, with all that replay needs and no need for the history."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta

from hetsched.core.records import Run
from hetsched.core.values import Needs, Work
from hetsched.errors import FormatError
from hetsched.history.records import Session, Shape
from hetsched.predict.series import Series
from hetsched.replay.workload import MAX_JOBS, MAX_SECONDS
from hetsched.textfile import json_lines

FORMAT = "hetsched-trace"
VERSION = 1

_Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class TraceDevice(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    kind: Annotated[str, Meta(pattern="^(cpu|gpu|accelerator)$")]
    resources: tuple[str, ...] = ()
    name: str = ""
    vendor: str = ""
    in_place: bool = False
    memory: _Count = 0


class TraceWork(msgspec.Struct, frozen=True, omit_defaults=True):
    id: int
    name: str
    items: Annotated[float, Meta(ge=0, le=2.0**63)]
    kernel: str = ""
    nbytes: _Count = 0
    trips: tuple[float, ...] = ()
    scalars: tuple[float, ...] = ()
    global_size: tuple[int, ...] = ()
    local_size: tuple[int, ...] = ()
    label: str = ""
    seconds: dict[str, _Seconds] = {}
    """What the history held for it, by device, when the trace was written."""

    def as_work(self) -> Work:
        work = Work._make(getattr(self, name) for name in Work._fields)
        return work._replace(kernel=self.kernel or self.name)


class TraceJob(msgspec.Struct, frozen=True, omit_defaults=True):
    id: int
    work: int
    device: str
    arrival: _Seconds
    start: _Seconds
    end: _Seconds
    kernel_seconds: _Seconds
    transfer_seconds: _Seconds = 0.0
    build_seconds: _Seconds = 0.0
    predicted_seconds: Annotated[float, Meta(ge=0)] = 0.0
    moved_bytes: _Count = 0
    variant: str = ""
    priority: int = 0
    after: tuple[int, ...] = ()
    arrays: tuple[tuple[int, _Count, bool], ...] = ()
    allowed: tuple[str, ...] = ()
    """Empty if it could use every device."""
    deadline: _Seconds | None = None
    """Seconds after its arrival."""
    cards: Annotated[int, Meta(ge=1, le=256)] = 1
    cores: Annotated[int, Meta(ge=0, le=8192)] = 0
    """If set, a job on a CPU device holds only so many of them."""
    shared_memory: _Count = 0
    """If set, it shares its card, and holds so many bytes of it."""

    @property
    def needs(self) -> Needs | None:
        memory = self.shared_memory
        needs = Needs(self.cards, self.cores, shares=bool(memory), memory=memory)
        return None if needs.is_one_device else needs


class TraceRun(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    policy: str = ""


@dataclass
class Trace:
    devices: dict[str, TraceDevice] = field(default_factory=dict)
    works: dict[int, TraceWork] = field(default_factory=dict)
    runs: list[tuple[TraceRun, list[TraceJob]]] = field(default_factory=list)


def build_trace(
    sessions: Sequence[tuple[Session, Sequence[Run]]], shapes: Iterable[Shape]
) -> Trace:
    """From sessions on the same devices. `shapes` add what other runs measured of their kernels."""
    trace = Trace()
    ids_by_key = {}
    for session, _ in sessions:
        for d in session.devices:
            ids_by_key[d.key] = d.id
            resources = tuple(sorted(d.resources))
            trace.devices[d.id] = TraceDevice(
                d.id,
                d.kind,
                resources,
                d.name,
                d.vendor,
                d.id in session.in_place,
                d.global_mem_size,
            )
    times: dict[Work, dict[str, float]] = {run.work: {} for _, runs in sessions for run in runs}
    for shape in shapes:
        if shape.device in ids_by_key and shape.recent:
            times.setdefault(shape.work, {})[ids_by_key[shape.device]] = Series(
                shape.recent
            ).seconds
    ids = {work: id for id, work in enumerate(times)}
    trace.works = {
        id: TraceWork(id, **work._asdict(), seconds=times[work]) for work, id in ids.items()
    }
    for session, runs in sessions:
        jobs = [_job(run, ids[run.work], ids_by_key) for run in runs]
        trace.runs.append((TraceRun(session.uuid, session.policy), jobs))
    return trace


def _job(run: Run, work: int, devices: dict[str, str]) -> TraceJob:
    times = (run.arrival, run.start, run.end, run.kernel_seconds, run.transfer_seconds)
    rounded: Any = [round(t, 9) for t in (*times, run.build_seconds, run.predicted_seconds)]
    allowed = run.allowed if len(run.allowed) < len(devices) else ()
    rest: Any = (run.moved_bytes, run.variant, run.priority, run.after, run.uses, allowed)
    needs = run.needs or Needs()
    held: Any = (None, needs.cards, needs.cores, needs.memory)
    return TraceJob(run.job, work, devices[run.device], *rounded, *rest, *held)


def write_trace(trace: Trace, out: IO[bytes]) -> None:
    def line(kind: str, record: object) -> None:
        out.write(msgspec.json.encode({kind: record}) + b"\n")

    out.write(msgspec.json.encode({"format": FORMAT, "version": VERSION}) + b"\n")
    for device in trace.devices.values():
        line("device", device)
    for work in trace.works.values():
        line("work", work)
    for run, jobs in trace.runs:
        line("run", run)
        for job in jobs:
            line("job", job)


def read_trace(text: str, source: str) -> Trace:
    if text.count("\n") > 2 * MAX_JOBS:
        raise FormatError(
            f"{source} is over the limit of {2 * MAX_JOBS:,} lines. Export fewer runs."
        )
    trace = Trace()
    seen: set[int] = set()
    for number, record in json_lines(io.StringIO(text), source, FORMAT, VERSION):
        try:
            if "device" in record:
                device = msgspec.convert(record["device"], TraceDevice)
                trace.devices[device.id] = device
            elif "work" in record:
                work = msgspec.convert(record["work"], TraceWork)
                trace.works[work.id] = work
            elif "run" in record:
                trace.runs.append((msgspec.convert(record["run"], TraceRun), []))
                seen.clear()
            elif "job" in record:
                _add_job(trace, msgspec.convert(record["job"], TraceJob), seen)
            else:
                raise ValueError("expected a device, a work, a run or a job")
        except ValueError as error:
            raise FormatError(f"{source}, line {number}: {error}.") from None
    trace.runs = [run for run in trace.runs if run[1]]
    if not trace.runs:
        raise FormatError(f"{source} has no jobs.")
    return trace


def _add_job(trace: Trace, job: TraceJob, seen: set[int]) -> None:
    if job.work not in trace.works or job.device not in trace.devices:
        raise ValueError(
            f"no earlier line defines the job's work {job.work} and device {job.device!r}"
        )
    if not job.arrival <= job.start <= job.end:
        raise ValueError("the job's arrival, start and end are not in that order")
    if job.id in seen or any(earlier >= job.id for earlier in job.after):
        raise ValueError(
            "a job's id must be unique in its run, and above those that it comes after"
        )
    seen.add(job.id)
    if not trace.runs:
        trace.runs.append((TraceRun(""), []))
    trace.runs[-1][1].append(job)
