"""What runs on a worker. Its own runtime picks the device, and keeps its own history."""

import asyncio
import copy
import pickle
import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetsched.cluster.jobs import unpacked
from hetsched.core.values import Work
from hetsched.execution.functions.call import Call
from hetsched.history.records import Shape
from hetsched.kernel.source import Source
from hetsched.memory.operands import aligned_copy
from hetsched.runtime.future import JobFuture
from hetsched.runtime.runtime import Runtime

PLUGIN = "hetsched"
"""The name under which a worker holds its runtime."""


class Description(NamedTuple):
    hardware: str
    """Equal for workers that take equally long."""
    kind: str
    lanes: int
    """Jobs that its devices can run at once."""
    devices: tuple[str, ...]
    """Their keys in the history."""


class FunctionCall(NamedTuple):
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


class KernelCall(NamedTuple):
    source: Source
    kernel: str
    sizes: tuple[Any, Any]
    args: Sequence[Any]
    options: dict[str, Any]


class Outcome:
    """Not a tuple, which Dask would look into."""

    packed = False
    """It came with others, so Dask holds no copy of it alone."""

    def __init__(self, value: Any, job: JobFuture, lesson: Shape, held: float) -> None:
        from dask.sizeof import sizeof

        assert job.device is not None
        self.value, self.device, self.seconds = value, job.device.id, job.seconds
        self.lesson, self.held = lesson, held
        self.nbytes: int = value.nbytes if isinstance(value, np.ndarray) else sizeof(value)

    def __sizeof__(self) -> int:
        return self.nbytes


def describe(worker: Any) -> Description:
    holder = worker.plugins[PLUGIN]
    with holder.lock:
        holder.runtime = holder.runtime or Runtime()
    devices, taken, lanes = holder.runtime.devices, set[str](), 0
    for device in devices:
        lanes += not taken & device.resources
        taken |= device.resources
    hardware = " + ".join(sorted(f"{d.name}, {d.driver}, {len(d.cores)} cores" for d in devices))
    kind = "gpu" if any(device.kind != "cpu" for device in devices) else "cpu"
    return Description(hardware, kind, lanes, tuple(device.key for device in devices))


async def recall(kernel: str, dask_worker: Any) -> list[Shape]:
    """What this machine's history holds of a kernel or function."""
    runtime: Runtime = dask_worker.plugins[PLUGIN].runtime
    return await asyncio.to_thread(runtime._engine.broker.recorder.shapes, [kernel], 256)


def run(order: bytes, *inputs: Any) -> Outcome | list[bytes]:
    """Dask may run a task twice, so this changes none of its inputs."""
    runtime, ((payload, work),) = _received(order)
    try:
        return _run(runtime, payload, work, inputs)
    except BaseException as error:
        return [_packed_error(error)]


def run_all(order: bytes) -> list[bytes]:
    """Each outcome or error is pickled by itself, so that one job's failure is only its own."""
    import cloudpickle

    runtime, jobs = _received(order)
    results = []
    for payload, work in jobs:
        try:
            (outcome := _run(runtime, payload, work, ())).packed = True
            results.append(cloudpickle.dumps(outcome))
        except BaseException as error:
            results.append(_packed_error(error))
    return results


def _packed_error(error: BaseException) -> bytes:
    """A job's error travels as a value, since Dask acts on some, such as `SystemExit`."""
    import cloudpickle

    error.add_note(f"On the worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
    try:
        return bytes(cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))


def opened(result: Outcome | list[bytes]) -> list[Outcome | BaseException]:
    def one(packed: bytes) -> Any:
        try:
            return pickle.loads(packed)
        except Exception as error:
            return error

    return [result] if isinstance(result, Outcome) else list(map(one, result))


def _received(order: bytes) -> tuple[Runtime, list[tuple[bytes, Work]]]:
    from distributed import get_worker

    runtime: Runtime = get_worker().plugins[PLUGIN].runtime
    (jobs, lessons), engine = pickle.loads(order), runtime._engine
    if lessons:
        own = engine.broker.read_history({lesson.work.kernel for lesson in lessons})
        with engine.lock:
            engine.broker.restore([*own, *lessons])
    return runtime, jobs


def _run(runtime: Runtime, payload: bytes, work: Work, inputs: Sequence[Any]) -> Outcome:
    began = time.perf_counter()
    values = [value.value if isinstance(value, Outcome) else value for value in inputs]
    # The runtime snapshots plain arrays. Anything else could be changed for later jobs.
    values = [value if _is_plain(value) else copy.deepcopy(value) for value in values]
    call = unpacked(payload, values)
    submitted = time.perf_counter()
    if isinstance(call, KernelCall):
        job, value = _launch(runtime, call)
    else:
        job = _submit(runtime, call, work, values)
        value = job.result()
    assert job.device is not None and job.started is not None and job._task.placed is not None
    costs = job._task.placed.costs
    variant = costs[job.device.id].option.variant if costs else ""
    lesson = Shape(work, variant, job.device.key, 1, [job.kernel_seconds or 0.0], time.time())
    return Outcome(value, job, lesson, submitted - began + time.perf_counter() - job.started)


def _is_plain(value: object) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _submit(runtime: Runtime, call: FunctionCall, work: Work, shared: Sequence[Any]) -> JobFuture:
    arrays = [value for value in shared if _is_plain(value)]
    task = Call(runtime._engine, call.function, None, tuple(call.args), call.kwargs, arrays, 0)
    task.work = work
    return runtime._submit_call(task, runtime._placement.select(None))


def _launch(runtime: Runtime, call: KernelCall) -> tuple[JobFuture, Any]:
    kernel = runtime.program(call.source)[call.kernel]
    pairs = zip(kernel._info.params, call.args, strict=True)
    written = {
        id(arg): arg for param, arg in pairs if param.written and isinstance(arg, np.ndarray)
    }
    copies = {key: aligned_copy(array) for key, array in written.items()}
    job = kernel(*call.sizes, *(copies.get(id(arg), arg) for arg in call.args), **call.options)
    job.result()
    return job, next(iter(copies.values())) if len(copies) == 1 else tuple(copies.values())
