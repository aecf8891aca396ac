"""Proving that a device works. Some list themselves and then fail every build, or crash.

The proof runs in a child process, `python -m hetsched.opencl.probe`, and is cached.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyopencl as cl

from hetsched.home import write_atomically
from hetsched.opencl import icd
from hetsched.opencl.identity import Facts, name_devices, read_facts
from hetsched.opencl.raw import CompileFailure, build_program

TIMEOUT_SECONDS = 120
RETRY_FAILURE_SECONDS = 3600
_SOURCE = "kernel void add_one(global int *a) { a[get_global_id(0)] += 1; }"


class Verdict(msgspec.Struct, frozen=True):
    problem: str = ""
    """Why the device is unusable; empty if it works."""
    in_place: bool = False
    """Whether it works directly on aligned host memory, keeping no copy of its own."""
    time: float = 0.0


def list_devices() -> tuple[list[tuple[cl.Device, Facts]], list[str]]:
    """Every device that the loader offers, and notes on platforms that offer none."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return [], []
    found, notes = [], []
    for platform in platforms:
        if "emulation" in platform.name.lower():
            continue
        try:
            devices = [(device, read_facts(device)) for device in platform.get_devices()]
        except cl.Error:
            devices = []
        found += devices
        if not devices:
            notes.append(f"The platform {platform.name} offers no device.")
    return found, notes


def verdicts(keys: Sequence[str], folder: Path, again: bool = False) -> dict[str, Verdict]:
    """The verdict on each device key, from the cache in `folder` unless `again`."""
    path = folder / "smoke-tests.json"
    try:
        known = msgspec.json.decode(path.read_bytes(), type=dict[str, Verdict])
    except (OSError, msgspec.DecodeError):
        known = {}
    stale = time.time() - RETRY_FAILURE_SECONDS
    due = [
        k for k in keys if again or k not in known or (known[k].problem and known[k].time < stale)
    ]
    if due:
        children = {key: _start(key) for key in due}
        known.update((key, _collect(child)) for key, child in children.items())
        with contextlib.suppress(OSError):
            write_atomically(path, msgspec.json.encode(known))
    return {key: known[key] for key in keys}


def _start(key: str) -> subprocess.Popen[str]:
    search_path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, key],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env={**os.environ, "PYTHONPATH": search_path},
    )


def _collect(child: subprocess.Popen[str]) -> Verdict:
    try:
        output, _ = child.communicate(timeout=TIMEOUT_SECONDS)
        problem, in_place = json.loads(output.splitlines()[-1])
    except subprocess.TimeoutExpired:
        problem, in_place = f"its test kernel did not end within {TIMEOUT_SECONDS} s", False
    except (IndexError, ValueError):
        problem, in_place = f"its test kernel ended the process (status {child.returncode})", False
    finally:
        child.kill()
        child.wait()
    return Verdict(problem, in_place, time.time())


def _try(device: cl.Device, facts: Facts) -> tuple[str, bool]:
    # The least aligned memory that we will ever hand over, of an awkward length.
    count, alignment = 67, max(facts.alignment, 128)
    room = np.zeros(4 * alignment + 4 * count, np.uint8)
    start = -room.ctypes.data % (2 * alignment) + alignment
    host = room[start : start + 4 * count].view(np.int32)
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        kernel = cl.Kernel(build_program(context, _SOURCE, b""), "add_one")
        buffer = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (count,), None).wait()
        in_place = facts.kind == "cpu" and bool((host == 1).all())
        result = np.empty_like(host)
        cl.enqueue_copy(queue, result, buffer)
        if not (result == 1).all():
            return "its test kernel gave a wrong answer", False
        host[:] = 10
        cl.enqueue_nd_range_kernel(queue, kernel, (count,), None).wait()
        return "", in_place and bool((host == 11).all())
    except (cl.Error, CompileFailure) as error:
        return "its test kernel failed: " + " ".join(str(error).split())[:400], False


def _main(key: str) -> None:
    with icd.offered(*icd.driver_libraries()):
        found, _ = list_devices()
    verdict = ("a fresh process does not see it", False)
    for (device, facts), named in zip(found, name_devices([f for _, f in found]), strict=True):
        if named.key == key:
            verdict = _try(device, facts)
    print("\n" + json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _main(sys.argv[1])
