"""Proving that a device works. Some list themselves and then fail every build, or crash.

The proof runs in a child process, and is cached.
"""

import contextlib
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pyopencl as cl

from hetsched.child import Child, ChildEnded
from hetsched.errors import HetschedWarning
from hetsched.home import write_atomically
from hetsched.opencl import icd, preludes
from hetsched.opencl.identity import Facts, name_devices, read_facts
from hetsched.opencl.raw import CompileFailure, build_program, may_pass
from hetsched.opencl.sharing import Sharing, sharing_of
from hetsched.opencl.timers import timer_scale

TIMEOUT_SECONDS = 120
RETRY_FAILURE_SECONDS = 3600
_FILE = "probes.json"
_SOURCE = "kernel void add_one(global int *a) { a[get_global_id(0)] += 1; }"


class Verdict(msgspec.Struct, frozen=True):
    problem: str = ""
    """Why the device is unusable; empty if it works."""
    in_place: bool = False
    """Whether it works directly on aligned host memory, keeping no copy of its own."""
    time: float = 0.0
    timer_scale: float = 0.0
    """See `timers.timer_scale`."""
    errors: dict[str, float] = {}
    """Of the `native_` and `half_` functions."""
    max_group: int = 0
    """The largest work-group of a trivial kernel, which may be far below the device's figure."""
    passing: bool = False
    """The problem is a lack of memory or a device in use, which may be gone in a moment."""
    sharing: Sharing = Sharing()

    @property
    def stands(self) -> bool:
        is_fresh = not self.passing and time.time() - self.time < RETRY_FAILURE_SECONDS
        return is_fresh or not self.problem


def list_devices() -> tuple[list[tuple[cl.Device, Facts]], list[str]]:
    """Every device that the loader offers, and notes on platforms that offer none."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return [], []
    found, notes = [], []
    for number, platform in enumerate(platforms):
        if "emulation" in platform.name.lower():
            continue
        try:
            devices = platform.get_devices()
        except cl.Error:
            devices = []
        if not devices:
            notes.append(f"The platform {platform.name} offers no device.")
        for device in devices:
            try:
                found.append((device, read_facts(device, number)))
            except cl.Error as error:
                notes.append(f"A device of {platform.name} does not describe itself: {error}.")
                warnings.warn(notes[-1], HetschedWarning, stacklevel=2)
    return found, notes


def verdicts(keys: Sequence[str], folder: Path, again: bool = False) -> dict[str, Verdict]:
    """The verdict on each device key, from the cache in `folder` unless `again`."""
    known = _stored(folder)
    due = [key for key in keys if again or key not in known or not known[key].stands]
    if due:
        with ThreadPoolExecutor(len(due)) as pool:
            known.update(zip(due, pool.map(_verdict, due), strict=True))
        _store(known, folder)
    return {key: known[key] for key in keys}


def forget(keys: Sequence[str], folder: Path) -> None:
    _store({key: verdict for key, verdict in _stored(folder).items() if key not in keys}, folder)


def _stored(folder: Path) -> dict[str, Verdict]:
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=dict[str, Verdict])
    except (OSError, msgspec.DecodeError):
        return {}


def _store(known: dict[str, Verdict], folder: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only home only means testing again
        write_atomically(folder / _FILE, msgspec.json.encode(known))


def _verdict(key: str) -> Verdict:
    try:
        with Child() as child:
            verdict = child.call(_find_and_try, key, timeout=TIMEOUT_SECONDS)
    except ChildEnded as ended:
        verdict = Verdict(f"its test kernel {str(ended).removeprefix('it ')}")
    return msgspec.structs.replace(verdict, time=time.time())


def _try(device: cl.Device, facts: Facts) -> Verdict:
    # The least aligned memory that we will ever hand over, of an awkward length.
    count, alignment = 67, max(facts.alignment, 128)
    room = np.zeros(4 * alignment + 4 * count, np.uint8)
    start = -room.ctypes.data % (2 * alignment) + alignment
    host = room[start : start + 4 * count].view(np.int32)
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        kernel = cl.Kernel(build_program(context, _SOURCE, b""), "add_one")
        buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (count,), None).wait()
        in_place = facts.kind == "cpu" and bool((host == 1).all())
        result = np.empty_like(host)
        cl.enqueue_copy(queue, result, buffer)
        if not (result == 1).all():
            return Verdict("its test kernel gave a wrong answer")
        host[:] = 10
        cl.enqueue_nd_range_kernel(queue, kernel, (count,), None).wait()
        in_place = in_place and bool((host == 11).all())
        scale = timer_scale(lambda: cl.enqueue_nd_range_kernel(queue, kernel, (count,), None))
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        errors = _errors(context, queue)
        sharing = sharing_of(context, queue, kernel if in_place else None)
        return Verdict("", in_place, 0.0, scale, errors, most, sharing=sharing)
    except (cl.Error, CompileFailure) as error:
        problem = "its test kernel failed: " + " ".join(str(error).split())[:400]
        return Verdict(problem, passing=may_pass(error))


def _errors(context: cl.Context, queue: cl.CommandQueue) -> dict[str, float]:
    results = np.empty(len(preludes.APPROXIMATE) * len(preludes.SAMPLES), np.float32)
    kernel = cl.Kernel(build_program(context, preludes.ACCURACY_SOURCE, b""), "accuracy")
    flags = cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(context, flags, hostbuf=array) for array in (results, preludes.SAMPLES)]
    for position, buffer in enumerate(buffers):
        kernel.set_arg(position, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, preludes.SAMPLES.shape, None)
    cl.enqueue_copy(queue, results, buffers[0])
    return preludes.errors_of(results)


def find(key: str) -> tuple[cl.Device, Facts] | None:
    """In a child process: the device that its parent knows by this key."""
    with icd.offered(*icd.driver_libraries()):
        found, _ = list_devices()
    named = name_devices([facts for _, facts in found])
    return next(
        (pair for pair, device in zip(found, named, strict=True) if device.key == key), None
    )


def _find_and_try(key: str) -> Verdict:
    return _try(*found) if (found := find(key)) else Verdict("a fresh process does not see it")
